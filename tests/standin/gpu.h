// A stand-in for the NVIDIA driver, for tests only.
//
// It has the driver's nodes and /proc files, decodes ioctls as the driver does, ties clients to
// files and mappings to processes, and exports real dma-bufs. Its "video memory" is plain pages.
// Like the driver, it exports any client's memory for anyone. libcuda does not run on it.
#pragma once

#include <linux/fs.h>
#include <linux/kref.h>
#include <linux/list.h>

#define GPU_MAJOR 195
#define CONTROL_MINOR 255

#define NV_OK 0
#define NV_ERR_IN_USE 0x17
#define NV_ERR_INVALID_ARGUMENT 0x1f
#define NV_ERR_INVALID_CLIENT 0x23
#define NV_ERR_INVALID_OBJECT 0x31
#define NV_ERR_OTHER_GPU 0x36
#define NV_ERR_NO_MEMORY 0x51
#define NV_ERR_OPERATING_SYSTEM 0x59

struct gpu_memory {
	struct list_head link; // in its client, which holds one reference
	struct kref users;
	u32 handle, gpu;
	size_t size;
	void *bytes;
};

extern struct mutex gpu_lock; // of the clients
extern atomic_long_t gpu_bytes_allocated, gpu_requests_served;
extern const struct file_operations gpu_operations;

// Needs the lock. Takes a reference.
struct gpu_memory *gpu_find_memory(u32 client, u32 handle);
void gpu_put_memory(struct gpu_memory *memory);

// Needs the lock. Returns 0, or an errno.
int gpu_export(unsigned int gpu, u8 *argument, size_t size);

// The major number of the driver's version.
unsigned int gpu_branch(void);
