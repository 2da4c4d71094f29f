// The stand-in's nvidiactl and nvidiaN.
#include "gpu.h"

#include <linux/file.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

struct client {
	struct list_head link, memories;
	struct file *file;
	pid_t creator;
	u32 handle;
};

DEFINE_MUTEX(gpu_lock);
atomic_long_t gpu_bytes_allocated, gpu_requests_served;
static LIST_HEAD(clients);

// On any file, if `file` is null.
static struct client *find_client(u32 handle, struct file *file)
{
	struct client *client;

	list_for_each_entry (client, &clients, link)
		if (client->handle == handle && (!file || client->file == file))
			return client;
	return NULL;
}

struct gpu_memory *gpu_find_memory(u32 client_handle, u32 handle)
{
	struct client *client = find_client(client_handle, NULL);
	struct gpu_memory *memory;

	if (!client)
		return NULL;
	list_for_each_entry (memory, &client->memories, link) {
		if (memory->handle == handle) {
			kref_get(&memory->users);
			return memory;
		}
	}
	return NULL;
}

static void free_memory(struct kref *users)
{
	struct gpu_memory *memory = container_of(users, struct gpu_memory, users);

	atomic_long_sub(memory->size, &gpu_bytes_allocated);
	vfree(memory->bytes);
	kfree(memory);
}

void gpu_put_memory(struct gpu_memory *memory)
{
	if (memory)
		kref_put(&memory->users, free_memory);
}

// NVOS21 or NVOS64. Video memory's parent is its GPU's minor, and its parameter is its size.
static u32 allocate(struct file *file, u32 *word)
{
	static u32 next_client = 0xc1d00000;
	struct client *client = find_client(word[0], file);
	struct gpu_memory *memory;
	u64 size;

	if (word[3] == 0x41) {
		client = kzalloc(sizeof(*client), GFP_KERNEL | __GFP_NOFAIL);
		*client = (struct client){
			.file = file, .creator = current->tgid, .handle = ++next_client};
		INIT_LIST_HEAD(&client->memories);
		list_add(&client->link, &clients);
		word[2] = client->handle;
		return NV_OK;
	}
	if (!client || word[3] != 0x40)
		return client ? NV_OK : NV_ERR_INVALID_CLIENT;
	if (get_user(size, (u64 __user *)*(u64 *)&word[4]) || !size || !PAGE_ALIGNED(size))
		return NV_ERR_INVALID_ARGUMENT;
	memory = kzalloc(sizeof(*memory), GFP_KERNEL | __GFP_NOFAIL);
	*memory = (struct gpu_memory){.handle = word[2], .gpu = word[1], .size = size};
	memory->bytes = vmalloc_user(size);
	if (!memory->bytes) {
		kfree(memory);
		return NV_ERR_NO_MEMORY;
	}
	kref_init(&memory->users);
	atomic_long_add(size, &gpu_bytes_allocated);
	list_add(&memory->link, &client->memories);
	return NV_OK;
}

// NVOS54. Every control succeeds, and one answers: GET_INFO_V2 says 1 to its first question.
static u32 control(struct file *file, u32 *word)
{
	if (!find_client(word[0], file))
		return NV_ERR_INVALID_CLIENT;
	if (word[2] == 0x20800102 && put_user(1, (u32 __user *)*(u64 *)&word[4] + 2))
		return NV_ERR_INVALID_ARGUMENT;
	return NV_OK;
}

// NVOS33, with an fd. Each open file can carry one mapping.
static u32 map_memory(struct file *file, u32 *word)
{
	struct client *client = find_client(word[0], file);
	struct file *target __free(fput) = fget(word[12]);

	if (!client || client->creator != current->tgid)
		return NV_ERR_INVALID_CLIENT;
	if (!target || target->f_op != &gpu_operations || target->private_data)
		return NV_ERR_INVALID_ARGUMENT;
	target->private_data = gpu_find_memory(word[0], word[2]);
	return target->private_data ? NV_OK : NV_ERR_INVALID_OBJECT;
}

#define ESCAPE(number, size) ((u64)(size) << 32 | (number))

static int dispatch(struct file *file, u32 number, u32 *word, u32 size)
{
	unsigned int minor = iminor(file_inode(file));

	guard(mutex)(&gpu_lock);
	atomic_long_inc(&gpu_requests_served);
	if (number == 0xd9)
		return minor == CONTROL_MINOR ? -EINVAL : gpu_export(minor, (u8 *)word, size);
	switch (ESCAPE(number, size)) {
	case ESCAPE(0x2a, 32):
		word[7] = control(file, word);
		break;
	case ESCAPE(0x2b, 32):
	case ESCAPE(0x2b, 48):
		word[size == 32 ? 7 : 10] = allocate(file, word);
		break;
	case ESCAPE(0x4e, 56):
		word[10] = map_memory(file, word);
		break;
	case ESCAPE(0x27, 56): // these succeed and do nothing
	case ESCAPE(0x28, 20):
	case ESCAPE(0x39, 32):
	case ESCAPE(0x41, 56):
	case ESCAPE(0x4a, 184):
	case ESCAPE(0x4d, 72):
		return 0;
	default:
		return -EINVAL;
	}
	return minor == CONTROL_MINOR ? 0 : -EINVAL;
}

// By number and size alone.
static long gpu_ioctl(struct file *file, unsigned int request, unsigned long address)
{
	struct {
		u32 number, size;
		u64 address;
	} call = {_IOC_NR(request), _IOC_SIZE(request), address};
	void *argument;
	int error;

	if (call.number == 0xd3 &&
	    (call.size != sizeof(call) ||
	     copy_from_user(&call, (void __user *)address, sizeof(call)) || call.size > 16384))
		return -EINVAL;
	argument = memdup_user((void __user *)call.address, call.size);
	if (IS_ERR(argument))
		return PTR_ERR(argument);
	error = dispatch(file, call.number, argument, call.size);
	if (copy_to_user((void __user *)call.address, argument, call.size))
		error = -EFAULT;
	kfree(argument);
	return error;
}

static int gpu_mmap(struct file *file, struct vm_area_struct *area)
{
	struct gpu_memory *memory = file->private_data;

	return memory ? remap_vmalloc_range(area, memory->bytes, 0) : -EINVAL;
}

// A client goes with the last close of its file.
static int gpu_release(struct inode *inode, struct file *file)
{
	struct client *client, *next_client;
	struct gpu_memory *memory, *next;

	guard(mutex)(&gpu_lock);
	gpu_put_memory(file->private_data);
	list_for_each_entry_safe (client, next_client, &clients, link) {
		if (client->file != file)
			continue;
		list_for_each_entry_safe (memory, next, &client->memories, link)
			gpu_put_memory(memory);
		list_del(&client->link);
		kfree(client);
	}
	return 0;
}

const struct file_operations gpu_operations = {.owner = THIS_MODULE,
					       .unlocked_ioctl = gpu_ioctl,
					       .mmap = gpu_mmap,
					       .release = gpu_release};
