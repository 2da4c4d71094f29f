// The stand-in NIC's driver. It binds to QEMU's "edu" function, only to have a place on PCI.
#include "nic.h"

#include <linux/delay.h>
#include <linux/kthread.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/vmalloc.h>
#if __has_include(<rdma/iter.h>)
#include <rdma/iter.h>
#endif
#include <rdma/mlx5-abi.h>

#define GUID 0x0200000000000001ULL
#define MOST_ENTRIES 16384

static bool roce;
module_param(roce, bool, 0444);
MODULE_PARM_DESC(roce, "the port says that it is Ethernet");
static ulong rereg_length;
module_param(rereg_length, ulong, 0444);
MODULE_PARM_DESC(rereg_length, "what the last rereg_mr was given");
static uint buffers;
module_param(buffers, uint, 0444);
MODULE_PARM_DESC(buffers, "how many CQs were given a buffer's descriptor");
static uint later_inputs;
module_param(later_inputs, uint, 0444);
MODULE_PARM_DESC(later_inputs, "how many commands had an input that rdmashim's tables lack");
static atomic_t leaked_pins;
module_param_named(leaked_pins, leaked_pins.counter, int, 0444);
MODULE_PARM_DESC(leaked_pins, "how many regions of a live process were released by another");
static uint command_delay_us;
module_param(command_delay_us, uint, 0644);
MODULE_PARM_DESC(command_delay_us, "how long each command sleeps that would go to firmware");
static atomic_t sleepers;
module_param_named(sleepers, sleepers.counter, int, 0444);
MODULE_PARM_DESC(sleepers, "how many commands are in that sleep");

static uint port_queries;
module_param(port_queries, uint, 0444);
MODULE_PARM_DESC(port_queries, "how often the port has been queried");

static struct ib_device *registered; // under the lock of the module's parameters
static uint lid = 7;

static int set_lid(const char *text, const struct kernel_param *parameter)
{
	struct ib_event event = {
		.device = registered, .element.port_num = 1, .event = IB_EVENT_LID_CHANGE};
	int error = param_set_uint(text, parameter);

	if (!error && registered)
		ib_dispatch_event(&event);
	return error;
}
static const struct kernel_param_ops lid_operations = {.set = set_lid, .get = param_get_uint};
module_param_cb(lid, &lid_operations, &lid, 0644);
MODULE_PARM_DESC(lid, "the port's, which a write changes as a subnet manager would");

static void note_registered(struct ib_device *device)
{
	kernel_param_lock(THIS_MODULE);
	registered = device;
	kernel_param_unlock(THIS_MODULE);
}

void nic_await_firmware(void)
{
	uint delay = READ_ONCE(command_delay_us);

	if (!delay)
		return;
	atomic_inc(&sleepers);
	usleep_range(delay, delay);
	atomic_dec(&sleepers);
}

// Takes `umem`, which may be an error. The guest has no IOMMU, so bus addresses are physical.
static int map_memory(struct nic_memory *memory, struct ib_umem *umem)
{
	struct ib_block_iter block;
	struct page **pages;
	size_t count = 0;

	if (IS_ERR(umem))
		return PTR_ERR(umem);
	pages = kvcalloc(ib_umem_num_pages(umem), sizeof(*pages), GFP_KERNEL);
	if (pages) {
		rdma_umem_for_each_dma_block (umem, &block, PAGE_SIZE)
			pages[count++] = pfn_to_page(PHYS_PFN(rdma_block_iter_dma_address(&block)));
		memory->mapping = vmap(pages, count, VM_MAP, PAGE_KERNEL);
		kvfree(pages);
	}
	if (!memory->mapping) {
		ib_umem_release(umem);
		return -ENOMEM;
	}
	memory->umem = umem;
	memory->bytes = memory->mapping + ib_umem_offset(umem);
	return 0;
}

// From the address space of whoever made the system call.
static int pin(struct ib_device *device, struct nic_memory *memory, u64 address, size_t size)
{
	return map_memory(memory, ib_umem_get_va(device, address, size, IB_ACCESS_LOCAL_WRITE));
}

static void unpin(struct nic_memory *memory)
{
	vunmap(memory->mapping);
	ib_umem_release(memory->umem);
}

static int query_device(struct ib_device *device, struct ib_device_attr *attr,
			struct ib_udata *udata)
{
	*attr = (struct ib_device_attr){
		.vendor_id = 0x15b3,
		.max_mr_size = ~0ULL,
		.page_size_cap = PAGE_SIZE,
		.max_qp = 65536,
		.max_qp_wr = MOST_ENTRIES,
		.max_send_sge = 1,
		.max_recv_sge = 1,
		.max_cq = 65536,
		.max_cqe = 4 * MOST_ENTRIES,
		.max_mr = 1 << 20,
		.max_pd = 65536,
		.max_qp_rd_atom = 16,
		.max_qp_init_rd_atom = 16,
		.max_pkeys = 1,
	};
	return 0;
}

static int query_port(struct ib_device *device, u32 port, struct ib_port_attr *attr)
{
	port_queries++;
	nic_await_firmware();
	*attr = (struct ib_port_attr){
		.state = IB_PORT_ACTIVE,
		.phys_state = IB_PORT_PHYS_STATE_LINK_UP,
		.lid = READ_ONCE(lid),
		.max_mtu = IB_MTU_4096,
		.active_mtu = IB_MTU_4096,
		.gid_tbl_len = 1,
		.pkey_tbl_len = 1,
		.max_msg_sz = 1 << 30,
		.active_width = IB_WIDTH_4X,
		.active_speed = IB_SPEED_EDR,
	};
	return 0;
}

static int get_port_immutable(struct ib_device *device, u32 port, struct ib_port_immutable *facts)
{
	facts->gid_tbl_len = facts->pkey_tbl_len = 1;
	facts->core_cap_flags = RDMA_CORE_CAP_PROT_IB;
	return 0;
}

static enum rdma_link_layer get_link_layer(struct ib_device *device, u32 port)
{
	return roce ? IB_LINK_LAYER_ETHERNET : IB_LINK_LAYER_INFINIBAND;
}

static int query_gid(struct ib_device *device, u32 port, int index, union ib_gid *gid)
{
	gid->global.subnet_prefix = cpu_to_be64(0xfe80ULL << 48);
	gid->global.interface_id = device->node_guid;
	return 0;
}

static int query_pkey(struct ib_device *device, u32 port, u16 index, u16 *pkey)
{
	nic_await_firmware();
	*pkey = 0xffff;
	return 0;
}

static void count_later_input(struct ib_udata *udata)
{
	later_inputs += udata && uverbs_attr_is_valid(rdma_udata_to_uverbs_attr_bundle(udata),
						      NIC_ATTR_LATER_INPUT);
}

static int alloc_ucontext(struct ib_ucontext *ib, struct ib_udata *udata)
{
	struct nic_context *context = container_of(ib, struct nic_context, ib);
	struct mlx5_ib_alloc_ucontext_req_v2 request = {};
	struct mlx5_ib_alloc_ucontext_resp response = {
		.qp_tab_size = 1 << 24,
		.bf_reg_size = 512,
		.tot_bfregs = 2,
		.cache_line_size = 64,
		.max_sq_desc_sz = 512,
		.max_rq_desc_sz = 512,
		.max_send_wqebb = 8 * MOST_ENTRIES,
		.max_recv_wr = MOST_ENTRIES,
		.num_ports = 1,
		.log_uar_size = PAGE_SHIFT,
		.num_uars_per_page = 1,
		.response_length = sizeof(response),
	};

	count_later_input(udata);
	if (read_payload(&request, udata) || write_payload(udata, &response))
		return -EFAULT;
	nic_await_firmware();
	context->devx = request.flags & MLX5_IB_ALLOC_UCTX_DEVX;
	context->doorbell = alloc_page(GFP_KERNEL | __GFP_ZERO);
	return context->doorbell ? 0 : -ENOMEM;
}

static void dealloc_ucontext(struct ib_ucontext *ib)
{
	struct nic_context *context = container_of(ib, struct nic_context, ib);

	scoped_guard(mutex, &to_nic(ib->device)->lock) hlist_del_init(&context->link);
	nic_await_firmware();
	put_page(context->doorbell);
}

static int map_doorbell(struct ib_ucontext *ib, struct vm_area_struct *area)
{
	vm_flags_set(area, VM_DONTCOPY);
	return vm_insert_page(area, area->vm_start,
			      container_of(ib, struct nic_context, ib)->doorbell);
}

static int alloc_pd(struct ib_pd *pd, struct ib_udata *udata)
{
	count_later_input(udata);
	nic_await_firmware();
	return 0;
}

static struct ib_mr *make_mr(struct ib_pd *pd, struct ib_umem *umem, u64 iova, u64 length,
			     int access)
{
	struct nic_memory memory = {};
	struct nic_mr *mr;
	int error = map_memory(&memory, umem);
	u32 index;

	if (error)
		return ERR_PTR(error);
	nic_await_firmware();
	guard(mutex)(&to_nic(pd->device)->lock);
	mr = kzalloc(sizeof(*mr), GFP_KERNEL);
	if (!mr ||
	    xa_alloc(&to_nic(pd->device)->mrs, &index, mr, XA_LIMIT(1, 1 << 20), GFP_KERNEL)) {
		kfree(mr);
		unpin(&memory);
		return ERR_PTR(-ENOMEM);
	}
	mr->memory = memory;
	mr->owner = get_task_struct(current->group_leader);
	mr->iova = iova;
	mr->length = length;
	mr->access = access;
	mr->ib.lkey = mr->ib.rkey = index << 8 | 0x42;
	return &mr->ib;
}

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova, int access,
				 DMA_HANDLE_PARAMETER struct ib_udata *udata)
{
	return make_mr(pd, ib_umem_get_va(pd->device, start, length, access), iova, length, access);
}

static struct ib_mr *reg_user_mr_dmabuf(struct ib_pd *pd, u64 offset, u64 length, u64 iova, int fd,
					int access,
					DMA_HANDLE_PARAMETER struct uverbs_attr_bundle *attrs)
{
	struct ib_umem_dmabuf *umem =
		ib_umem_dmabuf_get_pinned(pd->device, offset, length, fd, access);

	return IS_ERR(umem) ? ERR_CAST(umem) : make_mr(pd, &umem->umem, iova, length, access);
}

// As mlx5's once did, it does not check that the pages were pinned for writing.
static struct ib_mr *rereg_user_mr(struct ib_mr *ib, int flags, u64 start, u64 length, u64 iova,
				   int access, struct ib_pd *pd, struct ib_udata *udata)
{
	if (flags != IB_MR_REREG_ACCESS)
		return ERR_PTR(-EOPNOTSUPP);
	nic_await_firmware();
	rereg_length = length;
	container_of(ib, struct nic_mr, ib)->access = access;
	return NULL;
}

static int dereg_mr(struct ib_mr *ib, struct ib_udata *udata)
{
	struct nic_mr *mr = container_of(ib, struct nic_mr, ib);

	scoped_guard(mutex, &to_nic(ib->device)->lock)
		xa_erase(&to_nic(ib->device)->mrs, ib->lkey >> 8);
	nic_await_firmware();
	// NVIDIA's driver looks for a pin among the calling process's, and keeps one that it does
	// not find. A process that has exited has none left. Only regions can have such pins.
	if (!same_thread_group(mr->owner, current) && !(mr->owner->flags & PF_EXITING))
		atomic_inc(&leaked_pins);
	put_task_struct(mr->owner);
	unpin(&mr->memory);
	kfree(mr);
	return 0;
}

static int destroy_cq(struct ib_cq *ib, struct ib_udata *udata)
{
	struct nic_cq *cq = container_of(ib, struct nic_cq, ib);

	nic_await_firmware();
	unpin(&cq->queue);
	unpin(&cq->record);
	return 0;
}

static int create_cq(struct ib_cq *ib, const struct ib_cq_init_attr *attr,
		     struct uverbs_attr_bundle *attrs)
{
	struct nic_cq *cq = container_of(ib, struct nic_cq, ib);
	struct mlx5_ib_create_cq request = {};
	int error;

	if (read_payload(&request, &attrs->driver_udata) || request.cqe_size != 64)
		return -EINVAL;
	nic_await_firmware();
	buffers += uverbs_attr_is_valid(attrs, NIC_ATTR_CQ_BUFFER);
	ib->cqe = roundup_pow_of_two(attr->cqe + 1) - 1;
	error = pin(ib->device, &cq->queue, request.buf_addr, (ib->cqe + 1) * 64UL)
			?: pin(ib->device, &cq->record, request.db_addr, 8);
	if (error)
		destroy_cq(ib, NULL);
	return error;
}

static int destroy_qp(struct ib_qp *ib, struct ib_udata *udata)
{
	scoped_guard(mutex, &to_nic(ib->device)->lock)
		xa_erase(&to_nic(ib->device)->qps, ib->qp_num);
	nic_await_firmware();
	unpin(&to_qp(ib)->queues);
	unpin(&to_qp(ib)->record);
	return 0;
}

static int create_qp(struct ib_qp *ib, struct ib_qp_init_attr *attr, struct ib_udata *udata)
{
	struct nic *nic = to_nic(ib->device);
	struct nic_qp *qp = to_qp(ib);
	struct mlx5_ib_create_qp request = {};
	struct mlx5_ib_create_qp_resp response = {};
	int error;

	if (attr->qp_type == IB_QPT_DRIVER && udata) {
		qp->context = rdma_udata_to_drv_context(udata, struct nic_context, ib);
		guard(mutex)(&nic->lock);
		return xa_alloc(&nic->qps, &ib->qp_num, qp, XA_LIMIT(16, 65551), GFP_KERNEL);
	}
	if (attr->qp_type != IB_QPT_RC || attr->srq || !udata)
		return -EOPNOTSUPP;
	if (read_payload(&request, udata) || write_payload(udata, &response) ||
	    request.sq_wqe_count - 1 >= 8 * MOST_ENTRIES || request.rq_wqe_count > MOST_ENTRIES ||
	    request.rq_wqe_shift > 9)
		return -EINVAL;
	nic_await_firmware();
	qp->context = rdma_udata_to_drv_context(udata, struct nic_context, ib);
	qp->sq_blocks = request.sq_wqe_count;
	qp->rq_entries = request.rq_wqe_count;
	qp->rq_shift = request.rq_wqe_shift;
	qp->signal_all = attr->sq_sig_type == IB_SIGNAL_ALL_WR;
	error = pin(ib->device, &qp->queues, request.buf_addr,
		    (qp->rq_entries << qp->rq_shift) + qp->sq_blocks * 64)
			?: pin(ib->device, &qp->record, request.db_addr, 8);
	mutex_lock(&nic->lock);
	if (hlist_unhashed(&qp->context->link))
		hlist_add_head(&qp->context->link, &nic->contexts);
	error = error ?: xa_alloc(&nic->qps, &ib->qp_num, qp, XA_LIMIT(16, 65551), GFP_KERNEL);
	mutex_unlock(&nic->lock);
	if (error)
		destroy_qp(ib, NULL);
	return error;
}

static int modify_qp(struct ib_qp *ib, struct ib_qp_attr *attr, int mask, struct ib_udata *udata)
{
	// Each QP of the driver's own type stands for a DC target, which mlx5 only makes ready.
	if (ib->qp_type == IB_QPT_DRIVER && attr->qp_state != IB_QPS_INIT &&
	    attr->qp_state != IB_QPS_RTR)
		return -EINVAL;
	nic_await_firmware();
	guard(mutex)(&to_nic(ib->device)->lock);
	if (mask & IB_QP_DEST_QPN)
		to_qp(ib)->peer = attr->dest_qp_num;
	if (mask & IB_QP_AV)
		to_qp(ib)->service_level = attr->ah_attr.sl;
	if (mask & IB_QP_SQ_PSN)
		to_qp(ib)->send_psn = attr->sq_psn;
	if (mask & IB_QP_RQ_PSN)
		to_qp(ib)->receive_psn = attr->rq_psn;
	if (mask & IB_QP_STATE)
		to_qp(ib)->state = attr->qp_state;
	return 0;
}

static int query_qp(struct ib_qp *ib, struct ib_qp_attr *attr, int mask,
		    struct ib_qp_init_attr *init)
{
	if (ib->qp_type == IB_QPT_DRIVER && (mask & (IB_QP_SQ_PSN | IB_QP_RQ_PSN)))
		return -EINVAL;
	nic_await_firmware();
	attr->qp_state = attr->cur_qp_state = to_qp(ib)->state;
	attr->dest_qp_num = to_qp(ib)->peer;
	attr->sq_psn = to_qp(ib)->send_psn + to_qp(ib)->retries;
	attr->rq_psn = to_qp(ib)->receive_psn;
	attr->ah_attr.sl = to_qp(ib)->service_level;
	return 0;
}

static const struct ib_device_ops operations = {
	.owner = THIS_MODULE,
	.driver_id = RDMA_DRIVER_MLX5,
	.uverbs_abi_ver = MLX5_IB_UVERBS_ABI_VERSION,
	.query_device = query_device,
	.query_port = query_port,
	.get_port_immutable = get_port_immutable,
	.get_link_layer = get_link_layer,
	.query_gid = query_gid,
	.query_pkey = query_pkey,
	.alloc_ucontext = alloc_ucontext,
	.dealloc_ucontext = dealloc_ucontext,
	.mmap = map_doorbell,
	.alloc_pd = alloc_pd,
	.dealloc_pd = alloc_pd, // neither has anything else to do
	.reg_user_mr = reg_user_mr,
	.reg_user_mr_dmabuf = reg_user_mr_dmabuf,
	.rereg_user_mr = rereg_user_mr,
	.dereg_mr = dereg_mr,
	.create_cq = create_cq,
	.destroy_cq = destroy_cq,
	.create_qp = create_qp,
	.modify_qp = modify_qp,
	.query_qp = query_qp,
	.destroy_qp = destroy_qp,
	INIT_RDMA_OBJ_SIZE(ib_ucontext, nic_context, ib),
	INIT_RDMA_OBJ_SIZE(ib_pd, nic_pd, ib),
	INIT_RDMA_OBJ_SIZE(ib_cq, nic_cq, ib),
	INIT_RDMA_OBJ_SIZE(ib_qp, nic_qp, ib),
};

static int probe(struct pci_dev *function, const struct pci_device_id *id)
{
	struct nic *nic = ib_alloc_device(nic, ib);
	int error;

	if (!nic)
		return -ENOMEM;
	dma_set_mask_and_coherent(&function->dev, DMA_BIT_MASK(64));
	dma_set_max_seg_size(&function->dev, UINT_MAX);
	mutex_init(&nic->lock);
	xa_init_flags(&nic->mrs, XA_FLAGS_ALLOC);
	xa_init_flags(&nic->qps, XA_FLAGS_ALLOC);
	nic->ib.node_type = RDMA_NODE_IB_CA;
	nic->ib.node_guid = cpu_to_be64(GUID);
	nic->ib.phys_port_cnt = nic->ib.num_comp_vectors = 1;
	nic->ib.dev.parent = &function->dev;
	ib_set_device_ops(&nic->ib, &operations);
	nic->ib.driver_def = nic_devx_methods;
	nic_pose_as_vendor(&nic->ib);
	nic_add_counters(&nic->ib);
	pci_set_drvdata(function, nic);
	nic->engine = kthread_run(nic_engine, nic, "standin_nic");
	error = PTR_ERR_OR_ZERO(nic->engine)
			?: ib_register_device(&nic->ib, "standin%d", &function->dev);
	if (error && !IS_ERR(nic->engine))
		kthread_stop(nic->engine);
	if (error) {
		ib_dealloc_device(&nic->ib);
		return error;
	}
	note_registered(&nic->ib);
	proc_create_single("standin_nic_layout", 0444, NULL, nic_show_layout);
	return 0;
}

static void remove(struct pci_dev *function)
{
	struct nic *nic = pci_get_drvdata(function);

	remove_proc_entry("standin_nic_layout", NULL);
	note_registered(NULL);
	ib_unregister_device(&nic->ib);
	kthread_stop(nic->engine);
	ib_dealloc_device(&nic->ib);
}

static const struct pci_device_id functions[] = {{PCI_DEVICE(0x1234, 0x11e8)}, {}};
static struct pci_driver nic_driver = {
	.name = "standin_nic", .id_table = functions, .probe = probe, .remove = remove};
module_pci_driver(nic_driver);

MODULE_DESCRIPTION("rdmashim's stand-in for a NIC");
MODULE_LICENSE("Dual MIT/GPL");
