// The stand-in's controls. Each that has no answer here succeeds, and changes nothing.
#include "gpu_controls.h"

#include <linux/cgroup.h>
#include <linux/delay.h>
#include <linux/file.h>
#include <linux/mm.h>
#include <linux/pci.h>

#define NO_ID 0xffffffff

static int index_of(u32 id)
{
	for (int gpu = 0; gpu < GPUS; gpu++)
		if (gpu_id(gpu) == id)
			return gpu;
	return -1;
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

static u32 address_space(struct question *ask)
{
	enum { SYSMEM = 1, VIDMEM, REGMEM };
	struct gpu_object *object = gpu_find_object(ask->client, ask->word[0]);

	if (!object)
		return NV_ERR_OBJECT_NOT_FOUND;
	ask->word[2] = object->class == DOORBELL_CLASS ? REGMEM : object->memory ? VIDMEM : SYSMEM;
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

// The cgroup is an fd of the calling process, or with -1 its own. It answers with its level.
static u32 memory_limits(struct question *ask)
{
	struct cgroup *named;

	if (ask->word[0] == -1) {
		guard(rcu)();
		ask->word[1] = task_dfl_cgroup(current)->level;
		return NV_OK;
	}
	named = cgroup_get_from_fd(ask->word[0]);
	if (IS_ERR(named))
		return NV_ERR_INVALID_ARGUMENT;
	ask->word[1] = named->level;
	cgroup_put(named);
	return NV_OK;
}

// The makers of the clients that have an object of a class, as far as the caller can see them.
static u32 list_pids(struct question *ask)
{
	struct gpu_client *client;
	struct gpu_object *object;

	if (ask->word[0] > 1)
		return NV_ERR_INVALID_ARGUMENT;
	ask->word[2] = 0;
	guard(rcu)();
	list_for_each_entry (client, &gpu_clients, link) {
		pid_t seen = pid_vnr(find_pid_ns(client->creator, &init_pid_ns));
		bool has_one = false;

		list_for_each_entry (object, &client->objects, link)
			has_one |= object->class == ask->word[1];
		if (seen && has_one && ask->word[2] < 950)
			ask->word[3 + ask->word[2]++] = seen;
	}
	return NV_OK;
}

// It is for the process that made the control's object, whoever calls.
static u32 register_memory(struct question *ask)
{
	struct gpu_object *memory = gpu_find_object(ask->client, ask->word[0]);

	if (!memory || !ask->object || ask->object->class != 0x503c)
		return NV_ERR_OBJECT_NOT_FOUND;
	memory->registered_at = *(u64 *)&ask->word[2];
	memory->registered_in = ask->object->maker;
	return NV_OK;
}

static u32 unregister_memory(struct question *ask)
{
	struct gpu_object *memory = gpu_find_object(ask->client, ask->word[0]);

	if (!memory || !memory->registered_in)
		return NV_ERR_OBJECT_NOT_FOUND;
	memory->registered_in = 0;
	return NV_OK;
}

static u32 linger(struct question *ask)
{
	msleep(700);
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

static const struct answer answers[] = {
	{0x101, 40, build_version},
	{0x201, 128, list_ids},
	{0x202, 40, id_info},
	{0x205, 32, id_info_v2},
	{0x214, 256, probed_ids},
	{0x21b, 12, pci_address},
	{0xd01, 12, address_space},
	{0xd02, 16, handle_info},
	{0x3d08, 8, exported_object_info},
	{0x3d0e, 8, memory_limits},
	{0x2080018d, 3812, list_pids},
	{0x503c0104, 32, register_memory},
	{0x503c0105, 4, unregister_memory},
	// Made up, among the firmware's unpublished ones.
	{0x20808f01, 0, scribble},
	{0x20808f03, 0, linger},
	{0x2080cf02, 0, privileged},
	{},
};

static const struct answer *find(const struct answer *row, u32 command)
{
	while (row->answer && row->command != command)
		row++;
	return row->answer ? row : NULL;
}

u32 gpu_control(struct gpu_client *client, u32 handle, u32 command, void __user *params, u32 size)
{
	struct gpu_object *object = gpu_find_object(client, handle);
	struct question ask = {client, object, object ? object->gpu : 0};
	const struct answer *row = find(answers, command) ?: find(gpu_hardware_answers, command);
	u32 status = NV_OK;

	if (size > SZ_1M)
		return NV_ERR_INVALID_ARGUMENT;
	ask.word = vmemdup_user(params, size);
	if (IS_ERR(ask.word))
		return NV_ERR_INVALID_ADDRESS;
	if (row && size >= row->least_bytes)
		status = row->answer(&ask);
	if (status == NV_OK && copy_to_user(params, ask.word, size))
		status = NV_ERR_INVALID_ADDRESS;
	kvfree(ask.word);
	return status;
}
