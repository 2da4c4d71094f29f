// The controls that describe a GPU: an Ampere with two SMs, which is enough for cuInit.
#include "gpu_controls.h"

#include <linux/sizes.h>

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

// The list is pairs of an NV0080_CTRL_GR_INFO_INDEX and its answer.
static u32 graphics_info(struct question *ask)
{
	static const u32 values[] = {
		[0x07] = 1,	// SHADER_PIPE_COUNT
		[0x08] = 1,	// THREAD_STACK_SCALING_FACTOR
		[0x09] = 1,	// SHADER_PIPE_SUB_COUNT
		[0x0c] = 0x802, // SM_VERSION
		[0x0d] = 64,	// MAX_WARPS_PER_SM
		[0x0e] = 32,	// MAX_THREADS_PER_WARP
		[0x14] = 1,	// LITTER_NUM_GPCS
		[0x15] = 1,	// LITTER_NUM_FBPS
		[0x17] = 1,	// LITTER_NUM_TPC_PER_GPC
		[0x20] = 2,	// LITTER_NUM_SM_PER_TPC
		[0x2c] = 64,	// MAX_SUBCONTEXT_COUNT
	};
	u32 __user *pair = u64_to_user_ptr(*(u64 *)&ask->word[2]);

	for (u32 i = 0, index; i < ask->word[0]; i++, pair += 2)
		if (get_user(index, pair) ||
		    put_user(index < ARRAY_SIZE(values) ? values[index] : 0, pair + 1))
			return NV_ERR_INVALID_ADDRESS;
	return NV_OK;
}

// There is room for 512 SMs of six numbers each, and the counts come after them.
static u32 sm_order(struct question *ask)
{
	u16(*sm)[6] = (void *)ask->word;

	sm[1][2] = 1;	// localSmId
	sm[512][0] = 2; // numSm
	sm[512][1] = 1; // numTpc
	return NV_OK;
}

static u32 engines(struct question *ask)
{
	static const u32 counted[] = {4, 1, 9, 10, 11}; // graphics, and three that copy

	memcpy(ask->word, counted, sizeof(counted));
	return NV_OK;
}

// Two bytes of NV2080_CTRL_CE_CAPS for each, and a mask of those present.
static u32 copy_engines(struct question *ask)
{
	ask->word[0] = 0x00630063;
	ask->word[1] = 0x6c;
	ask->word[16] = 7;
	return NV_OK;
}

// A count, and then pairs of an NV2080_CTRL_FB_INFO_INDEX and its answer.
static u32 memory_info(struct question *ask)
{
	static const u32 values[] = {
		[0x08] = SZ_4M, // TOTAL_RAM_SIZE, in KiB
		[0x09] = SZ_4M, // HEAP_SIZE
		[0x16] = SZ_4M, // HEAP_FREE
		[0x1b] = SZ_4M, // L2CACHE_SIZE, in bytes
	};
	u32 *pair = &ask->word[1];

	for (u32 i = 0; i < min(ask->word[0], 54); i++, pair += 2)
		pair[1] = pair[0] < ARRAY_SIZE(values) ? values[pair[0]] : 0;
	return NV_OK;
}

const struct answer gpu_hardware_answers[] = {
	{0x800201, 16, class_list},
	{0x800280, 4, one_subdevice},
	{0x800292, 4 + sizeof(classes), class_list_v2},
	{0x20800102, 12, gpu_info},
	{0x20800110, 68, name},
	{0x20800142, 4, own_id},
	{0x2080014a, 268, uuid},
	{0x20800170, 20, engines},
	{0x20801201, 32, graphics_info},
	{0x2080121b, 6168, sm_order},
	{0x20801303, 436, memory_info},
	{0x20801701, 12, architecture},
	{0x20802a0a, 68, copy_engines},
	{},
};
