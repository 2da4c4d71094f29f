// What the stand-in's answers to controls have in common.
#pragma once

#include "gpu.h"

#include <linux/uaccess.h>

// The driver's structures are arrays of words here, in the layouts of driver 535.
struct question {
	struct gpu_client *client;
	struct gpu_object *object; // null if it is the client
	unsigned int gpu;	   // that the object belongs to
	u32 *word;
};

struct answer {
	u32 command, least_bytes;
	u32 (*answer)(struct question *ask);
};

// It ends with an empty row.
extern const struct answer gpu_hardware_answers[];

static inline u32 put_list(u32 *pointer, const void *list, size_t size)
{
	void __user *to = u64_to_user_ptr(*(u64 *)pointer);

	return to && copy_to_user(to, list, size) ? NV_ERR_INVALID_ADDRESS : NV_OK;
}
