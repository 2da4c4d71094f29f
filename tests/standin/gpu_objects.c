// The stand-in's clients, and their objects.
#include "gpu.h"

#include <linux/cgroup.h>
#include <linux/fdtable.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

LIST_HEAD(gpu_clients);
pid_t gpu_last_closer;

struct gpu_client *gpu_find_client(u32 handle, struct file *file)
{
	struct gpu_client *client;

	list_for_each_entry (client, &gpu_clients, link)
		if (client->handle == handle && (!file || client->file == file))
			return client;
	return NULL;
}

struct gpu_object *gpu_find_object(struct gpu_client *client, u32 handle)
{
	struct gpu_object *object;

	list_for_each_entry (object, &client->objects, link)
		if (object->handle == handle)
			return object;
	return NULL;
}

struct gpu_memory *gpu_find_memory(u32 client_handle, u32 handle)
{
	struct gpu_client *client = gpu_find_client(client_handle, NULL);
	struct gpu_object *object = client ? gpu_find_object(client, handle) : NULL;

	if (!object || !object->memory)
		return NULL;
	kref_get(&object->memory->users);
	return object->memory;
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

static u32 allocate_memory(struct gpu_object *object, u32 minor, u64 size)
{
	void *bytes;

	if (!size || !PAGE_ALIGNED(size))
		return NV_ERR_INVALID_ARGUMENT;
	bytes = vmalloc_user(size);
	if (!bytes)
		return NV_ERR_NO_MEMORY;
	object->memory = kzalloc(sizeof(*object->memory), GFP_KERNEL | __GFP_NOFAIL);
	*object->memory = (struct gpu_memory){.gpu = minor, .size = size, .bytes = bytes};
	kref_init(&object->memory->users);
	atomic_long_add(size, &gpu_bytes_allocated);
	return NV_OK;
}

// The handle is the caller's choice, if it makes one.
static u32 allocate_client(struct file *file, u32 *word)
{
	static u32 next = 0xc1d00000;
	u32 handle = word[0] ?: ++next;
	struct gpu_client *client;

	if (gpu_find_client(handle, NULL))
		return NV_ERR_INSERT_DUPLICATE_NAME;
	client = kzalloc(sizeof(*client), GFP_KERNEL | __GFP_NOFAIL);
	*client = (struct gpu_client){.file = file, .creator = current->tgid, .handle = handle};
	INIT_LIST_HEAD(&client->objects);
	list_add(&client->link, &gpu_clients);
	word[2] = handle;
	return NV_OK;
}

static int is_node_of(const void *gpu, struct file *file, unsigned int fd)
{
	return file->f_op == &gpu_operations &&
	       iminor(file_inode(file)) == gpu_minor(*(const unsigned int *)gpu);
}

// `word` is the client, the parent, the handle and the class. Video memory's parent is its GPU's
// minor, and its parameter is its size. Host memory's parameter is that memory.
u32 gpu_allocate(struct file *file, u32 *word, void __user *params)
{
	static u32 next = 0xcaf00000;
	struct gpu_client *client = gpu_find_client(word[0], file);
	struct gpu_object made = {.handle = word[2] ?: ++next, .class = word[3]}, *parent;
	u32 status = NV_OK;
	u64 first = 0;

	if (made.class <= 1 || made.class == 0x41) {
		status = allocate_client(file, word);
		return status ?: params && put_user(word[2], (u32 __user *)params);
	}
	if (!client)
		return NV_ERR_INVALID_CLIENT;
	if (gpu_find_object(client, made.handle))
		return NV_ERR_INSERT_DUPLICATE_NAME;
	if (params && copy_from_user(&first, params, made.class == 0x40 ? 8 : 4))
		return NV_ERR_INVALID_ADDRESS;
	parent = gpu_find_object(client, word[1]);
	made.gpu = made.class == 0x80 ? first : parent ? parent->gpu : 0;
	if (made.class == 0x80 && !iterate_fd(current->files, 0, is_node_of, &made.gpu))
		status = NV_ERR_INSUFFICIENT_PERMISSIONS;
	if (made.class == 0xb2cc && !capable(CAP_PERFMON))
		status = NV_ERR_INSUFFICIENT_PERMISSIONS;
	// An event may have its class in its parameters.
	if (made.class == 0x05 &&
	    (get_user(made.class, (u32 __user *)params + 2) || made.class != 0x79))
		status = NV_ERR_INVALID_CLASS;
	if (made.class == 0x40)
		status = allocate_memory(&made, word[1], first);
	if (made.class == DOORBELL_CLASS)
		status = allocate_memory(&made, gpu_minor(made.gpu), SZ_64K);
	if (status)
		return status;
	made.maker = current->tgid;
	scoped_guard(rcu) cgroup_path(task_dfl_cgroup(current), made.cgroup, sizeof(made.cgroup));
	parent = kmemdup(&made, sizeof(made), GFP_KERNEL | __GFP_NOFAIL);
	list_add(&parent->link, &client->objects);
	word[2] = made.handle;
	return NV_OK;
}

static void free_object(struct gpu_object *object)
{
	gpu_put_memory(object->memory);
	list_del(&object->link);
	kfree(object);
}

static void free_client(struct gpu_client *client)
{
	struct gpu_object *object, *next;

	list_for_each_entry_safe (object, next, &client->objects, link)
		free_object(object);
	list_del(&client->link);
	kfree(client);
}

u32 gpu_free(struct file *file, u32 client_handle, u32 handle)
{
	struct gpu_client *client = gpu_find_client(client_handle, file);
	struct gpu_object *object = client ? gpu_find_object(client, handle) : NULL;

	if (object)
		free_object(object);
	else if (client && handle == client_handle)
		free_client(client);
	else
		return client ? NV_ERR_OBJECT_NOT_FOUND : NV_ERR_INVALID_CLIENT;
	return NV_OK;
}

void gpu_free_clients(struct file *file)
{
	struct gpu_client *client, *next;

	list_for_each_entry_safe (client, next, &gpu_clients, link)
		if (client->file == file) {
			gpu_last_closer = current->tgid;
			free_client(client);
		}
}

int gpu_show_objects(struct seq_file *file, void *unused)
{
	struct gpu_client *client;
	struct gpu_object *one;

	guard(mutex)(&gpu_lock);
	list_for_each_entry (client, &gpu_clients, link)
		list_for_each_entry (one, &client->objects, link)
			seq_printf(file, "%u %d %s %llu\n", one->handle, one->maker, one->cgroup,
				   one->registered_in == current->tgid ? one->registered_at : 0);
	return 0;
}
