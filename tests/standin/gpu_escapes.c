// The stand-in's nvidiactl and nvidiaN.
#include "gpu.h"

#include <linux/file.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

DEFINE_MUTEX(gpu_lock);
atomic_long_t gpu_bytes_allocated, gpu_requests_served;

// NVOS54.
static u32 control(struct file *file, u32 *word)
{
	struct gpu_client *client = gpu_find_client(word[0], file);

	if (!client)
		return NV_ERR_INVALID_CLIENT;
	return gpu_control(client, word[1], word[2], u64_to_user_ptr(*(u64 *)&word[4]), word[6]);
}

// NVOS32. Only ALLOC_OS_DESCRIPTOR does anything.
static u32 heap_control(struct file *file, u32 *word)
{
	u32 made[4] = {word[0], word[1], word[12] & 0x4000 ? word[10] : 0, 0x71};
	u32 status;

	if (word[2] != 27)
		return NV_OK;
	status = gpu_allocate(file, made, u64_to_user_ptr(*(u64 *)&word[16]));
	word[10] = made[2];
	return status;
}

// An entry of 72 bytes for each GPU.
static void card_info(u32 *word, u32 size)
{
	memset(word, 0, size);
	for (int gpu = 0; gpu < GPUS && gpu < size / 72; gpu++, word += 18) {
		word[0] = true;
		word[2] = gpu_id(gpu) >> 8;
		word[3] = 0x20b010de; // an A100
		word[4] = gpu_id(gpu);
		word[14] = gpu_minor(gpu);
	}
}

// NVOS33, with an fd. Each open file can carry one mapping.
static u32 map_memory(struct file *file, u32 *word)
{
	struct gpu_client *client = gpu_find_client(word[0], file);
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
	u32 subcommand = 0, status = NV_OK;
	int error = minor == CONTROL_MINOR ? 0 : -EINVAL;

	guard(mutex)(&gpu_lock);
	atomic_long_inc(&gpu_requests_served);
	if (number == 0xd9)
		return minor == CONTROL_MINOR ? -EINVAL : gpu_export(minor, (u8 *)word, size);
	// These two take lists.
	switch (ESCAPE(number, number == 0xc8 || number == 0xd4 ? 0 : size)) {
	case ESCAPE(0x29, 16):
		word[3] = status = gpu_free(file, word[0], word[2]);
		break;
	case ESCAPE(0x2a, 32):
		subcommand = word[2];
		word[7] = status = control(file, word);
		break;
	case ESCAPE(0x2b, 32):
	case ESCAPE(0x2b, 48):
		subcommand = word[3];
		status = gpu_allocate(file, word, u64_to_user_ptr(*(u64 *)&word[4]));
		word[size == 32 ? 7 : 10] = status;
		break;
	case ESCAPE(0x4a, 184):
		subcommand = word[2];
		word[5] = status = heap_control(file, word);
		break;
	case ESCAPE(0x4e, 56):
		word[10] = status = map_memory(file, word);
		break;
	case ESCAPE(0xc8, 0):
		card_info(word, size);
		break;
	case ESCAPE(0xd2, 72):
		word[1] = true;
		strscpy((char *)&word[2], gpu_version, 64);
		break;
	case ESCAPE(0x27, 56): // these succeed and do nothing
	case ESCAPE(0x28, 20):
	case ESCAPE(0x39, 32):
	case ESCAPE(0x41, 56):
	case ESCAPE(0x4d, 72):
	case ESCAPE(0x4f, 32):
	case ESCAPE(0xc9, 4):
	case ESCAPE(0xce, 16):
	case ESCAPE(0xcf, 16):
	case ESCAPE(0xd4, 0):
	case ESCAPE(0xd6, 8):
		error = 0;
		break;
	case ESCAPE(0xd7, 560):
		word[0] = -1; // it has no NUMA node
		error = 0;
		break;
	default:
		error = -EINVAL;
	}
	gpu_log_call(number, subcommand, error ?: status);
	return error;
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
	guard(mutex)(&gpu_lock);
	gpu_put_memory(file->private_data);
	gpu_free_clients(file);
	return 0;
}

const struct file_operations gpu_operations = {.owner = THIS_MODULE,
					       .unlocked_ioctl = gpu_ioctl,
					       .mmap = gpu_mmap,
					       .release = gpu_release};
