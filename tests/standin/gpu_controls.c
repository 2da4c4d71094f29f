// The stand-in's controls. Each that has no answer here succeeds, and changes nothing.
#include "gpu.h"

#include <linux/file.h>
#include <linux/mm.h>
#include <linux/pci.h>
#include <linux/uaccess.h>

#define NO_ID 0xffffffff

// The driver's structures are arrays of words here, in the layouts of driver 535.
struct question {
	struct gpu_client *client;
	unsigned int gpu; // that the object belongs to
	u32 *word;
};

static int index_of(u32 id)
{
	for (int gpu = 0; gpu < GPUS; gpu++)
		if (gpu_id(gpu) == id)
			return gpu;
	return -1;
}

static u32 put_list(u32 *pointer, const void *list, size_t size)
{
	void __user *to = u64_to_user_ptr(*(u64 *)pointer);

	return to && copy_to_user(to, list, size) ? NV_ERR_INVALID_ADDRESS : NV_OK;
}

static u32 build_version(struct question *ask)
{
	bool has_room = ask->word[0] > strlen(gpu_version);
	u32 status = NV_OK;

	for (int i = 2; i <= 6 && has_room; i += 2)
		status |= put_list(&ask->word[i], gpu_version, strlen(gpu_version) + 1);
	ask->word[0] = has_room ? ask->word[0] : 64;
	return status;
}

static u32 list_ids(struct question *ask)
{
	for (int i = 0; i < 32; i++)
		ask->word[i] = i < GPUS ? gpu_id(i) : NO_ID;
	return NV_OK;
}

static u32 probed_ids(struct question *ask)
{
	memset32(&ask->word[32], NO_ID, 32); // the excluded ones
	return list_ids(ask);
}

static u32 id_info_at(struct question *ask, int instance)
{
	int gpu = index_of(ask->word[0]);

	ask->word[2] = ask->word[instance] = gpu;
	ask->word[instance - 1] = ask->word[0];
	ask->word[instance + 1] = NO_ID; // its NUMA node
	return gpu < 0 ? NV_ERR_INVALID_ARGUMENT : NV_OK;
}

static u32 id_info(struct question *ask)
{
	return id_info_at(ask, 8);
}

static u32 id_info_v2(struct question *ask)
{
	return id_info_at(ask, 6);
}

static u32 pci_address(struct question *ask)
{
	ask->word[1] = 0;
	ask->word[2] = ask->word[0] >> 8;
	return NV_OK;
}

static u32 handle_info(struct question *ask)
{
	struct gpu_object *object = gpu_find_object(ask->client, ask->word[0]);

	if (!object && ask->word[0] != ask->client->handle)
		return NV_ERR_OBJECT_NOT_FOUND;
	ask->word[2] = object ? object->class : 0x41;
	return NV_OK;
}

// The fd is looked up in the calling process. It answers with the node's minor.
static u32 exported_object_info(struct question *ask)
{
	struct file *named __free(fput) = fget(ask->word[0]);

	if (!named || named->f_op != &gpu_operations)
		return NV_ERR_INVALID_ARGUMENT;
	ask->word[1] = iminor(file_inode(named));
	return NV_OK;
}

static const u32 classes[] = {0x3e,   0x40,   0x70,   0x71,   0x79,   0x80,   0x2080,
			      0x2081, 0x503b, 0x503c, 0x50a0, 0x9067, 0x90f1, 0xa06c,
			      0xc361, 0xc461, 0xc56f, 0xc6b5, 0xc6c0};

static u32 class_list(struct question *ask)
{
	ask->word[0] = ARRAY_SIZE(classes);
	return put_list(&ask->word[2], classes, sizeof(classes));
}

static u32 class_list_v2(struct question *ask)
{
	ask->word[0] = ARRAY_SIZE(classes);
	memcpy(&ask->word[1], classes, sizeof(classes));
	return NV_OK;
}

static u32 one_subdevice(struct question *ask)
{
	ask->word[0] = 1;
	return NV_OK;
}

// A count, and then pairs of a question and its answer. It can export a dma-buf.
static u32 gpu_info(struct question *ask)
{
	ask->word[2] = (ask->word[1] & 0xffffff) == 0x3d;
	return NV_OK;
}

static u32 name(struct question *ask)
{
	strcpy((char *)&ask->word[1], "Stand-in");
	return NV_OK;
}

static u32 own_id(struct question *ask)
{
	ask->word[0] = gpu_id(ask->gpu);
	return NV_OK;
}

static u32 uuid(struct question *ask)
{
	char *data = (char *)&ask->word[3];
	bool binary = ask->word[1] & 2;

	memset(data, 0, 16);
	data[15] = ask->gpu;
	ask->word[2] = binary ? 16 : sprintf(data, GPU_UUID, ask->gpu);
	return NV_OK;
}

static u32 architecture(struct question *ask)
{
	ask->word[0] = 0x170; // GA100
	ask->word[1] = 0;
	ask->word[2] = 0xa1;
	return NV_OK;
}

// It stands for a pointer that no table declares: it overwrites all the calling process's memory.
static u32 scribble(struct question *ask)
{
	for (unsigned long at = 0, end;; at = end) {
		struct vm_area_struct *area;
		bool writable;

		mmap_read_lock(current->mm);
		area = find_vma(current->mm, at);
		if (area) {
			at = area->vm_start;
			end = area->vm_end;
			writable = area->vm_flags & VM_WRITE;
		}
		mmap_read_unlock(current->mm);
		if (!area)
			return NV_OK;
		if (writable && clear_user((void __user *)at, end - at))
			return NV_ERR_INVALID_ADDRESS;
	}
}

// Like the driver's privileged controls, it goes by the calling thread's capabilities.
static u32 privileged(struct question *ask)
{
	return capable(CAP_SYS_ADMIN) || capable(CAP_SYS_NICE) || capable(CAP_PERFMON)
		       ? NV_OK
		       : NV_ERR_INSUFFICIENT_PERMISSIONS;
}

static const struct {
	u32 command, least_bytes;
	u32 (*answer)(struct question *ask);
} answers[] = {
	{0x101, 40, build_version},
	{0x201, 128, list_ids},
	{0x202, 40, id_info},
	{0x205, 32, id_info_v2},
	{0x214, 256, probed_ids},
	{0x21b, 12, pci_address},
	{0xd02, 16, handle_info},
	{0x3d08, 8, exported_object_info},
	{0x800201, 16, class_list},
	{0x800280, 4, one_subdevice},
	{0x800292, 4 + sizeof(classes), class_list_v2},
	{0x20800102, 12, gpu_info},
	{0x20800110, 68, name},
	{0x20800142, 4, own_id},
	{0x2080014a, 268, uuid},
	{0x20801701, 12, architecture},
	// Made up, among the firmware's unpublished ones.
	{0x20808f01, 0, scribble},
	{0x2080cf02, 0, privileged},
};

u32 gpu_control(struct gpu_client *client, u32 handle, u32 command, void __user *params, u32 size)
{
	struct gpu_object *object = gpu_find_object(client, handle);
	struct question ask = {client, object ? object->gpu : 0};
	u32 status = NV_OK;

	if (size > SZ_1M)
		return NV_ERR_INVALID_ARGUMENT;
	ask.word = vmemdup_user(params, size);
	if (IS_ERR(ask.word))
		return NV_ERR_INVALID_ADDRESS;
	for (int i = 0; i < ARRAY_SIZE(answers); i++)
		if (answers[i].command == command && size >= answers[i].least_bytes)
			status = answers[i].answer(&ask);
	if (status == NV_OK && copy_to_user(params, ask.word, size))
		status = NV_ERR_INVALID_ADDRESS;
	kvfree(ask.word);
	return status;
}
