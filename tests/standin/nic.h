// A stand-in for a NIC with mapped queues, for tests only.
//
// It speaks as much of mlx5's ABI as stock libmlx5 needs for RC on one host. Memory is pinned by
// the kernel's real ib_umem code, and a kernel thread plays the hardware. It checks keys and
// rights, but is no model of a real device's errors, ordering or speed.
#pragma once

#include <linux/mlx5/device.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_verbs.h>
#include <rdma/uverbs_ioctl.h>

#include "kernels.h"

#define to_nic(device) container_of(device, struct nic, ib)
#define to_qp(ibqp) container_of(ibqp, struct nic_qp, ib)

#define read_payload(to, udata) ib_copy_from_udata(to, udata, min(sizeof(*(to)), (udata)->inlen))
#define write_payload(udata, from)                                                                 \
	ib_copy_to_udata(udata, from, min(sizeof(*(from)), (udata)->outlen))

// Pinned memory, reached through the addresses that a device would be given.
struct nic_memory {
	struct ib_umem *umem;
	void *mapping;
	u8 *bytes;
};

struct nic_context {
	struct ib_ucontext ib;
	struct page *doorbell;
	struct hlist_node link; // in the NIC's list, once it has made a QP
	bool devx;
};

struct nic_pd {
	struct ib_pd ib;
};

struct nic_mr {
	struct ib_mr ib;
	struct nic_memory memory;
	struct task_struct *owner;
	u64 iova;
	u64 length;
	int access;
};

struct nic_cq {
	struct ib_cq ib;
	struct nic_memory queue, record;
	u32 produced;
};

struct nic_qp {
	struct ib_qp ib;
	struct nic_context *context;
	struct nic_memory queues, record;
	u32 sq_blocks, rq_entries, rq_shift;
	u16 sent, received;
	u32 peer;
	u32 send_psn, receive_psn; // a request is one packet
	u8 service_level;
	u32 counter_set; // 0 is that of all which have none
	bool signal_all, rung, retries;
	enum ib_qp_state state;
	u32 firmware[MLX5_ST_SZ_DW(qpc)]; // what DEVX has given it
};

struct nic {
	struct ib_device ib;
	struct mutex lock; // of everything
	struct xarray mrs, qps;
	struct hlist_head contexts;
	struct task_struct *engine;
};

int nic_engine(void *nic);

// Sleeps for command_delay_us, where mlx5 would wait for its firmware. The lock must not be held.
void nic_await_firmware(void);

// Later kernels' MLX5_IB_ATTR_CREATE_CQ_DBR_BUF_UMEM, which this only counts.
#define NIC_ATTR_CQ_BUFFER (UVERBS_ID_DRIVER_NS + 3)

// An input of GET_CONTEXT and of INVOKE_WRITE, such as a later kernel may add.
#define NIC_ATTR_LATER_INPUT (UVERBS_ID_DRIVER_NS + 20)

// DEVX.
extern const struct uapi_definition nic_devx_methods[];
int nic_show_layout(struct seq_file *file, void *unused);

enum nic_counter { NIC_SENT_BYTES, NIC_RECEIVED_BYTES, NIC_RETRIES, NIC_NOT_READY, NIC_COUNTERS };
void nic_count(struct nic_qp *qp, enum nic_counter counter, u64 amount);
void nic_add_counters(struct ib_device *device);

// Takes on the driver id that the module was given, if that is not mlx5's.
void nic_pose_as_vendor(struct ib_device *device);
