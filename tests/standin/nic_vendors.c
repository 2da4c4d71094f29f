// The stand-in NIC under another vendor's driver id. It answers as much as that vendor's stock
// library needs to make its objects, takes any payload, and moves no data.
#include "nic.h"

#include <linux/module.h>
#include <rdma/efa-abi.h>
#include <rdma/hns-abi.h>
#include <rdma/mlx4-abi.h>
#include <rdma/qedr-abi.h>

static uint driver_id = RDMA_DRIVER_MLX5;
module_param(driver_id, uint, 0444);
static u8 last_payload[24];
module_param_array(last_payload, byte, NULL, 0444);
MODULE_PARM_DESC(last_payload, "its start, as the last create_qp was given it");

static const struct mlx4_ib_alloc_ucontext_resp mlx4_context = {.qp_tab_size = 1 << 17};
static const struct hns_roce_ib_alloc_ucontext_resp hns_context = {.qp_tab_size = 1 << 17,
								   .srq_tab_size = 1 << 17};
static const struct qedr_alloc_ucontext_resp qedr_context = {.db_size = PAGE_SIZE,
							     .max_send_wr = 4096,
							     .max_recv_wr = 4096,
							     .max_cqes = 65536,
							     .sges_per_send_wr = 4,
							     .sges_per_recv_wr = 4};
static const struct efa_ibv_alloc_ucontext_resp efa_context = {.sub_cqs_per_cq = 1};

static const struct vendor {
	u32 abi;
	const void *context;
	size_t context_size;
} vendors[32] = {
	[RDMA_DRIVER_MLX4] = {MLX4_IB_UVERBS_ABI_VERSION, &mlx4_context, sizeof(mlx4_context)},
	[RDMA_DRIVER_HNS] = {1, &hns_context, sizeof(hns_context)},
	[RDMA_DRIVER_QEDR] = {QEDR_ABI_VERSION, &qedr_context, sizeof(qedr_context)},
	[RDMA_DRIVER_EFA] = {EFA_UVERBS_ABI_VERSION, &efa_context, sizeof(efa_context)},
};

static const struct vendor *vendor(void)
{
	return &vendors[driver_id % ARRAY_SIZE(vendors)];
}

// Some libraries do not clear a response before they ask for it.
static int respond(struct ib_udata *udata, const void *response, size_t size)
{
	return ib_copy_to_udata(udata, page_address(ZERO_PAGE(0)), min(udata->outlen, PAGE_SIZE))
		       ?: ib_copy_to_udata(udata, (void *)response, min(size, udata->outlen));
}

static int alloc_ucontext(struct ib_ucontext *ib, struct ib_udata *udata)
{
	struct nic_context *context = container_of(ib, struct nic_context, ib);

	if (respond(udata, vendor()->context, vendor()->context_size))
		return -EFAULT;
	context->doorbell = alloc_page(GFP_KERNEL | __GFP_ZERO);
	return context->doorbell ? 0 : -ENOMEM;
}

static int create_cq(struct ib_cq *cq, const struct ib_cq_init_attr *attr,
		     struct uverbs_attr_bundle *attrs)
{
	cq->cqe = attr->cqe;
	return respond(&attrs->driver_udata, NULL, 0);
}

static int create_qp(struct ib_qp *qp, struct ib_qp_init_attr *attr, struct ib_udata *udata)
{
	static atomic_t last = ATOMIC_INIT(16);

	memset(last_payload, 0, sizeof(last_payload));
	if (ib_copy_from_udata(last_payload, udata, min(udata->inlen, sizeof(last_payload))))
		return -EFAULT;
	qp->qp_num = atomic_inc_return(&last);
	return respond(udata, NULL, 0);
}

// Its destroys are mlx5's, which find nothing pinned.
void nic_pose_as_vendor(struct ib_device *device)
{
	if (driver_id == RDMA_DRIVER_MLX5)
		return;
	device->driver_def = NULL;
	device->ops.driver_id = driver_id;
	device->ops.uverbs_abi_ver = vendor()->abi ?: 1;
	device->ops.alloc_ucontext = alloc_ucontext;
	device->ops.create_cq = create_cq;
	device->ops.create_qp = create_qp;
}
