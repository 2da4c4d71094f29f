// A stand-in for the NVIDIA driver, for tests only.
//
// It has the driver's nodes and /proc files, decodes ioctls as the driver does, and exports real
// dma-bufs. Like the driver, it ties clients to files, mappings to the process that made the
// client, devices to the caller's open nodes, and objects to the calling task's cgroup; and it
// exports any client's memory for anyone.
// Its "video memory" is plain pages, and it runs no kernel.
#pragma once

#include <linux/fs.h>
#include <linux/kref.h>
#include <linux/list.h>
#include <linux/seq_file.h>

#define GPU_MAJOR 195
#define CONTROL_MINOR 255
#define GPUS 2
#define DOORBELL_CLASS 0xc461 // TURING_USERMODE_A
#define GPU_UUID "GPU-00000000-0000-0000-0000-00000000000%d"

#define NV_OK 0
#define NV_ERR_IN_USE 0x17
#define NV_ERR_INSERT_DUPLICATE_NAME 0x19
#define NV_ERR_INSUFFICIENT_PERMISSIONS 0x1b
#define NV_ERR_INVALID_ADDRESS 0x1e
#define NV_ERR_INVALID_ARGUMENT 0x1f
#define NV_ERR_INVALID_CLASS 0x22
#define NV_ERR_INVALID_CLIENT 0x23
#define NV_ERR_INVALID_OBJECT 0x31
#define NV_ERR_OTHER_GPU 0x36
#define NV_ERR_NO_MEMORY 0x51
#define NV_ERR_OBJECT_NOT_FOUND 0x57
#define NV_ERR_OPERATING_SYSTEM 0x59

struct gpu_memory {
	struct kref users;
	u32 gpu; // its minor
	size_t size;
	void *bytes;
};

struct gpu_object {
	struct list_head link; // in its client
	u32 handle, class;
	unsigned int gpu; // by index
	struct gpu_memory *memory;
	// Of the task that made it.
	pid_t maker;
	char cgroup[128];
	// Where another driver could pin its memory, and in which process.
	u64 registered_at;
	pid_t registered_in;
};

struct gpu_client {
	struct list_head link, objects;
	struct file *file;
	pid_t creator;
	u32 handle;
};

extern char *gpu_version;
extern struct mutex gpu_lock; // of the clients
extern struct list_head gpu_clients;
extern pid_t gpu_last_closer; // of a file that had a client
extern atomic_long_t gpu_bytes_allocated, gpu_requests_served;
extern const struct file_operations gpu_operations;

// These need the lock. A client is looked for on any file if `file` is null.
struct gpu_client *gpu_find_client(u32 handle, struct file *file);
struct gpu_object *gpu_find_object(struct gpu_client *client, u32 handle);
u32 gpu_allocate(struct file *file, u32 *word, void __user *params);
u32 gpu_free(struct file *file, u32 client, u32 object);
void gpu_free_clients(struct file *file);
u32 gpu_control(struct gpu_client *client, u32 object, u32 command, void __user *params, u32 size);
void gpu_log_call(u32 number, u32 subcommand, u32 status);

// A line for each object: its handle, its maker's pid and cgroup, and the address at which
// nvidia_p2p_get_pages would find it for the reader, or 0.
int gpu_show_objects(struct seq_file *file, void *unused);

// Needs the lock. Takes a reference.
struct gpu_memory *gpu_find_memory(u32 client, u32 handle);
void gpu_put_memory(struct gpu_memory *memory);

// Needs the lock. Returns 0, or an errno.
int gpu_export(unsigned int gpu, u8 *argument, size_t size);

// Minors need not follow the order of the PCI addresses, and here do not.
static inline unsigned int gpu_minor(unsigned int gpu)
{
	return GPUS - 1 - gpu;
}

// Made of its PCI address.
u32 gpu_id(unsigned int gpu);

// The major number of the driver's version.
unsigned int gpu_branch(void);
