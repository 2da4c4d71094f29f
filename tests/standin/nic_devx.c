// The stand-in NIC's firmware, as DEVX reaches it. It takes any command, tunnelled ones too, and
// keeps what it is given. It reads each field by the kernel's own mlx5_ifc.h.
#include "nic.h"

#include <linux/mlx5/qp.h>
#include <linux/module.h>
#include <linux/seq_file.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/uverbs_std_types.h>
#include <rdma/uverbs_types.h>
#define UVERBS_MODULE_NAME nic
#include <rdma/uverbs_named_ioctl.h>

static uint commands;
module_param(commands, uint, 0444);
MODULE_PARM_DESC(commands, "how many have reached firmware, but for QUERY_HCA_CAP");
static ulong lids;
module_param(lids, ulong, 0444);
MODULE_PARM_DESC(lids, "a bit for each LID below 64 that a command has named");
static uint ready_qps;
module_param(ready_qps, uint, 0444);
MODULE_PARM_DESC(ready_qps, "how many QPs DEVX has left ready to send");

#define ATTR(index) (UVERBS_ID_DRIVER_NS + (index))
#define BOX_BYTES MLX5_ST_SZ_BYTES(create_qp_in)

static u8 last_inbox[BOX_BYTES];
module_param_array(last_inbox, byte, NULL, 0444);
MODULE_PARM_DESC(last_inbox, "of the last of those commands");

struct object {
	u32 number;
	u32 qpc[MLX5_ST_SZ_DW(qpc)];
};

// The fields by which tests write their inboxes.
#define FIELD(type, field)                                                                         \
	{                                                                                          \
		#type "." #field, __mlx5_bit_off(type, field), __mlx5_bit_sz(type, field)          \
	}
#define PATH(field)                                                                                \
	FIELD(create_qp_in, qpc.primary_address_path.field),                                       \
		FIELD(create_qp_in, qpc.secondary_address_path.field)
#define DCT(field) FIELD(create_dct_in, dct_context_entry.field)
#define MKEY(field) FIELD(create_mkey_in, memory_key_mkey_entry.field)
#define OPCODE(name)                                                                               \
	{                                                                                          \
		#name, MLX5_CMD_OP_##name, 0                                                       \
	}
static const struct {
	const char *name;
	unsigned int value, bits;
} layout[] = {
	FIELD(general_obj_in_cmd_hdr, opcode),
	FIELD(general_obj_in_cmd_hdr, vhca_tunnel_id),
	FIELD(general_obj_in_cmd_hdr, obj_type),
	FIELD(init2rtr_qp_in, qpn),
	FIELD(init2rtr_qp_in, opt_param_mask),
	FIELD(create_qp_out, qpn),
	FIELD(query_roce_address_in, roce_address_index),
	FIELD(query_roce_address_out, roce_address.source_l3_address),
	FIELD(create_qp_in, qpc.st),
	FIELD(create_qp_in, qpc.remote_qpn),
	FIELD(create_qp_in, qpc.rre),
	FIELD(create_qp_in, qpc.rwe),
	FIELD(create_qp_in, qpc.rae),
	PATH(pkey_index),
	PATH(fl),
	PATH(grh),
	PATH(rlid),
	PATH(src_addr_index),
	PATH(tclass),
	PATH(rgid_rip),
	PATH(dscp),
	PATH(eth_prio),
	PATH(sl),
	PATH(vhca_port_num),
	DCT(rre),
	DCT(rwe),
	DCT(rae),
	DCT(tclass),
	DCT(pkey_index),
	DCT(my_addr_index),
	DCT(dscp),
	DCT(eth_prio),
	MKEY(umr_en),
	MKEY(a),
	MKEY(rw),
	MKEY(rr),
	MKEY(access_mode_1_0),
	MKEY(access_mode_4_2),
	OPCODE(QUERY_HCA_CAP),
	OPCODE(QUERY_ROCE_ADDRESS),
	OPCODE(QUERY_LAG),
	OPCODE(QUERY_HCA_VPORT_CONTEXT),
	OPCODE(CREATE_MKEY),
	OPCODE(CREATE_CQ),
	OPCODE(CREATE_QP),
	OPCODE(CREATE_DCT),
	OPCODE(CREATE_XRQ),
	OPCODE(CREATE_RMP),
	OPCODE(ALLOC_PD),
	OPCODE(CREATE_GENERAL_OBJECT),
	OPCODE(CREATE_SQ),
	OPCODE(RST2INIT_QP),
	OPCODE(INIT2INIT_QP),
	OPCODE(INIT2RTR_QP),
	OPCODE(RTR2RTS_QP),
	OPCODE(RTS2RTS_QP),
	OPCODE(2ERR_QP),
	OPCODE(2RST_QP),
	OPCODE(QUERY_QP),
	OPCODE(QUERY_CQ),
	OPCODE(QUERY_MKEY),
	OPCODE(QUERY_DCT),
	{"ALT_ADDR_PATH", MLX5_QP_OPTPAR_ALT_ADDR_PATH},
	{"PKEY_INDEX", MLX5_QP_OPTPAR_PKEY_INDEX},
	{"PRIMARY_ADDR_PATH", MLX5_QP_OPTPAR_PRIMARY_ADDR_PATH},
};

int nic_show_layout(struct seq_file *file, void *unused)
{
	for (int i = 0; i < ARRAY_SIZE(layout); i++)
		seq_printf(file, "%s %u %u\n", layout[i].name, layout[i].value, layout[i].bits);
	return 0;
}

// One command: its inbox, with zeros for what is missing, and its outbox.
struct boxes {
	u32 in[BOX_BYTES / 4];
	u32 *out;
	u16 opcode;
};

static int receive(struct uverbs_attr_bundle *attrs, u16 inbox, struct boxes *boxes)
{
	struct ib_ucontext *context = ib_uverbs_get_ucontext(attrs);
	size_t size = uverbs_attr_get_len(attrs, inbox);

	memset(boxes->in, 0, BOX_BYTES);
	memcpy(boxes->in, uverbs_attr_get_alloced_ptr(attrs, inbox), min(size, BOX_BYTES));
	boxes->opcode = MLX5_GET(general_obj_in_cmd_hdr, boxes->in, opcode);
	boxes->out = uverbs_zalloc(attrs, BOX_BYTES + uverbs_attr_get_len(attrs, inbox + 1));
	if (IS_ERR(context) || IS_ERR(boxes->out))
		return -EINVAL;
	nic_await_firmware();
	if (boxes->opcode == MLX5_CMD_OP_QUERY_HCA_CAP)
		return 0;
	commands++;
	memcpy(last_inbox, boxes->in, BOX_BYTES);
	return container_of(context, struct nic_context, ib)->devx ? 0 : -EINVAL;
}

static int answer(struct uverbs_attr_bundle *attrs, u16 outbox, struct boxes *boxes)
{
	return uverbs_copy_to(attrs, outbox, boxes->out, uverbs_attr_get_len(attrs, outbox));
}

static void set_state(u32 *qpc, u8 state)
{
	ready_qps +=
		(state == MLX5_QPC_STATE_RTS) - (MLX5_GET(qpc, qpc, state) == MLX5_QPC_STATE_RTS);
	MLX5_SET(qpc, qpc, state, state);
}

static int UVERBS_HANDLER(MLX5_IB_METHOD_DEVX_OTHER)(struct uverbs_attr_bundle *attrs)
{
	struct boxes boxes;
	int error = receive(attrs, ATTR(0), &boxes);

	if (!error && boxes.opcode == MLX5_CMD_OP_QUERY_ROCE_ADDRESS) {
		struct ib_device *device = ib_uverbs_get_ucontext(attrs)->device;

		device->ops.query_gid(
			device, 1, 0,
			MLX5_ADDR_OF(query_roce_address_out, boxes.out, roce_address));
	}
	return error ?: answer(attrs, ATTR(1), &boxes);
}

static int UVERBS_HANDLER(MLX5_IB_METHOD_DEVX_QUERY_EQN)(struct uverbs_attr_bundle *attrs)
{
	u32 number = 1;

	return uverbs_copy_to(attrs, ATTR(1), &number, sizeof(number));
}

static int UVERBS_HANDLER(MLX5_IB_METHOD_DEVX_OBJ_CREATE)(struct uverbs_attr_bundle *attrs)
{
	static atomic_t last = ATOMIC_INIT(0x20000); // past the numbers of verbs' QPs
	struct object *object;
	struct boxes boxes;
	int error = receive(attrs, ATTR(1), &boxes);

	if (error)
		return error;
	object = kzalloc(sizeof(*object), GFP_KERNEL);
	if (!object)
		return -ENOMEM;
	object->number = atomic_inc_return(&last);
	MLX5_SET(qpc, object->qpc, st, MLX5_GET(create_qp_in, boxes.in, qpc.st));
	MLX5_SET(create_qp_out, boxes.out, qpn, object->number);
	uverbs_attr_get_uobject(attrs, ATTR(0))->object = object;
	uverbs_finalize_uobj_create(attrs, ATTR(0));
	return answer(attrs, ATTR(2), &boxes);
}

// Null unless the command names the QP that its handle means.
static u32 *find_qp(struct uverbs_attr_bundle *attrs, struct boxes *boxes)
{
	struct ib_uobject *handle = uverbs_attr_get_uobject(attrs, ATTR(0));
	u32 number = MLX5_GET(query_qp_in, boxes->in, qpn);
	struct object *object = handle->object;
	struct ib_qp *qp = handle->object;

	if (uobj_get_object_id(handle) == UVERBS_OBJECT_QP)
		return qp->qp_num == number ? to_qp(qp)->firmware : NULL;
	if (uobj_get_object_id(handle) == MLX5_IB_OBJECT_DEVX_OBJ)
		return object->number == number ? object->qpc : NULL;
	return NULL;
}

#define take(qpc_, boxes, field)                                                                   \
	memcpy(MLX5_ADDR_OF(qpc, qpc_, field), MLX5_ADDR_OF(create_qp_in, (boxes).in, qpc.field),  \
	       MLX5_FLD_SZ_BYTES(qpc, field))

static int UVERBS_HANDLER(MLX5_IB_METHOD_DEVX_OBJ_MODIFY)(struct uverbs_attr_bundle *attrs)
{
	static const u8 states[] = {
		[MLX5_CMD_OP_RST2INIT_QP & 0xf] = MLX5_QPC_STATE_INIT,
		[MLX5_CMD_OP_INIT2INIT_QP & 0xf] = MLX5_QPC_STATE_INIT,
		[MLX5_CMD_OP_INIT2RTR_QP & 0xf] = MLX5_QPC_STATE_RTR,
		[MLX5_CMD_OP_RTR2RTS_QP & 0xf] = MLX5_QPC_STATE_RTS,
		[MLX5_CMD_OP_RTS2RTS_QP & 0xf] = MLX5_QPC_STATE_RTS,
		[MLX5_CMD_OP_2ERR_QP & 0xf] = MLX5_QPC_STATE_ERR,
		[0xf] = MLX5_QPC_STATE_RST,
	};
	struct boxes boxes;
	int error = receive(attrs, ATTR(1), &boxes);
	u32 *qpc = error ? NULL : find_qp(attrs, &boxes);

	if (!qpc)
		return error ?: -EINVAL;
	guard(mutex)(&to_nic(attrs->context->device)->lock);
	lids |= BIT(MLX5_GET(create_qp_in, boxes.in, qpc.primary_address_path.rlid) % 64) |
		BIT(MLX5_GET(create_qp_in, boxes.in, qpc.secondary_address_path.rlid) % 64);
	if (boxes.opcode == MLX5_CMD_OP_RTR2RTS_QP &&
	    MLX5_GET(qpc, qpc, state) != MLX5_QPC_STATE_RTR) {
		MLX5_SET(query_qp_out, boxes.out, status, MLX5_CMD_STAT_BAD_QP_STATE_ERR);
		return answer(attrs, ATTR(2), &boxes) ?: -EREMOTEIO;
	}
	// Only here, whatever a later command's mask says.
	if (boxes.opcode == MLX5_CMD_OP_INIT2RTR_QP) {
		take(qpc, boxes, primary_address_path);
		take(qpc, boxes, remote_qpn);
	}
	if (MLX5_GET(init2rtr_qp_in, boxes.in, opt_param_mask) & MLX5_QP_OPTPAR_ALT_ADDR_PATH)
		take(qpc, boxes, secondary_address_path);
	set_state(qpc, states[boxes.opcode & 0xf]);
	return answer(attrs, ATTR(2), &boxes);
}

static int UVERBS_HANDLER(MLX5_IB_METHOD_DEVX_OBJ_QUERY)(struct uverbs_attr_bundle *attrs)
{
	struct boxes boxes;
	int error = receive(attrs, ATTR(1), &boxes);
	u32 *qpc = error ? NULL : find_qp(attrs, &boxes);

	if (!qpc)
		return error ?: -EINVAL;
	memcpy(MLX5_ADDR_OF(query_qp_out, boxes.out, qpc), qpc, MLX5_ST_SZ_BYTES(qpc));
	return answer(attrs, ATTR(2), &boxes);
}

static int free_object(struct ib_uobject *handle, enum rdma_remove_reason why,
		       struct uverbs_attr_bundle *attrs)
{
	nic_await_firmware();
	set_state(((struct object *)handle->object)->qpc, MLX5_QPC_STATE_RST);
	kfree(handle->object);
	return 0;
}

static int UVERBS_HANDLER(MLX5_IB_METHOD_DEVX_UMEM_REG)(struct uverbs_attr_bundle *attrs)
{
	struct ib_uobject *handle = uverbs_attr_get_uobject(attrs, ATTR(0));
	struct ib_device *device = attrs->context->device;
	struct ib_umem_dmabuf *dmabuf;
	struct ib_umem *umem;
	u64 address, size;
	u32 access;
	int fd;

	if (uverbs_copy_from(&address, attrs, ATTR(1)) || uverbs_copy_from(&size, attrs, ATTR(2)) ||
	    uverbs_get_flags32(&access, attrs, ATTR(3), IB_ACCESS_SUPPORTED))
		return -EINVAL;
	if (uverbs_attr_is_valid(attrs, ATTR(6))) {
		if (uverbs_get_raw_fd(&fd, attrs, ATTR(6)))
			return -EINVAL;
		dmabuf = ib_umem_dmabuf_get_pinned(device, address, size, fd, access);
		umem = IS_ERR(dmabuf) ? ERR_CAST(dmabuf) : &dmabuf->umem;
	} else {
		umem = ib_umem_get_va(device, address, size, access);
	}
	if (IS_ERR(umem))
		return PTR_ERR(umem);
	nic_await_firmware();
	handle->object = umem;
	uverbs_finalize_uobj_create(attrs, ATTR(0));
	return uverbs_copy_to(attrs, ATTR(4), &handle->id, sizeof(u32));
}

static int free_umem(struct ib_uobject *handle, enum rdma_remove_reason why,
		     struct uverbs_attr_bundle *attrs)
{
	nic_await_firmware();
	ib_umem_release(handle->object);
	return 0;
}

// No event ever comes.
static int
UVERBS_HANDLER(MLX5_IB_METHOD_DEVX_ASYNC_EVENT_FD_ALLOC)(struct uverbs_attr_bundle *attrs)
{
	return 0;
}

static void free_events(struct ib_uobject *handle, enum rdma_remove_reason why)
{
}

static __poll_t poll_events(struct file *file, struct poll_table_struct *table)
{
	return 0;
}

static const struct file_operations event_operations = {
	.owner = THIS_MODULE, .poll = poll_events, .release = uverbs_uobject_fd_release};

#define HANDLE(type, access) UVERBS_ATTR_IDR(ATTR(0), type, UVERBS_ACCESS_##access, UA_MANDATORY)
#define IN(index, size, ...)                                                                       \
	UVERBS_ATTR_PTR_IN(ATTR(index), UVERBS_ATTR_MIN_SIZE(size), ##__VA_ARGS__)
#define OUT(index, size) UVERBS_ATTR_PTR_OUT(ATTR(index), UVERBS_ATTR_MIN_SIZE(size), UA_MANDATORY)
#define BOXES(index) IN(index, 16, UA_MANDATORY, UA_ALLOC_AND_COPY), OUT(index + 1, 16)

DECLARE_UVERBS_NAMED_METHOD(MLX5_IB_METHOD_DEVX_OTHER, BOXES(0));
DECLARE_UVERBS_NAMED_METHOD(MLX5_IB_METHOD_DEVX_QUERY_EQN, IN(0, 4, UA_MANDATORY), OUT(1, 4));
DECLARE_UVERBS_GLOBAL_METHODS(MLX5_IB_OBJECT_DEVX, &UVERBS_METHOD(MLX5_IB_METHOD_DEVX_OTHER),
			      &UVERBS_METHOD(MLX5_IB_METHOD_DEVX_QUERY_EQN));

DECLARE_UVERBS_NAMED_METHOD(MLX5_IB_METHOD_DEVX_OBJ_CREATE, HANDLE(MLX5_IB_OBJECT_DEVX_OBJ, NEW),
			    BOXES(1));
DECLARE_UVERBS_NAMED_METHOD_DESTROY(MLX5_IB_METHOD_DEVX_OBJ_DESTROY,
				    HANDLE(MLX5_IB_OBJECT_DEVX_OBJ, DESTROY));
DECLARE_UVERBS_NAMED_METHOD(MLX5_IB_METHOD_DEVX_OBJ_MODIFY, HANDLE(UVERBS_IDR_ANY_OBJECT, READ),
			    BOXES(1));
DECLARE_UVERBS_NAMED_METHOD(MLX5_IB_METHOD_DEVX_OBJ_QUERY, HANDLE(UVERBS_IDR_ANY_OBJECT, READ),
			    BOXES(1));
DECLARE_UVERBS_NAMED_OBJECT(MLX5_IB_OBJECT_DEVX_OBJ, UVERBS_TYPE_ALLOC_IDR(free_object),
			    &UVERBS_METHOD(MLX5_IB_METHOD_DEVX_OBJ_CREATE),
			    &UVERBS_METHOD(MLX5_IB_METHOD_DEVX_OBJ_DESTROY),
			    &UVERBS_METHOD(MLX5_IB_METHOD_DEVX_OBJ_MODIFY),
			    &UVERBS_METHOD(MLX5_IB_METHOD_DEVX_OBJ_QUERY));

DECLARE_UVERBS_NAMED_METHOD(MLX5_IB_METHOD_DEVX_UMEM_REG, HANDLE(MLX5_IB_OBJECT_DEVX_UMEM, NEW),
			    IN(1, 8, UA_MANDATORY), IN(2, 8, UA_MANDATORY), IN(3, 4, UA_OPTIONAL),
			    OUT(4, 4), IN(5, 8, UA_OPTIONAL),
			    UVERBS_ATTR_RAW_FD(ATTR(6), UA_OPTIONAL));
DECLARE_UVERBS_NAMED_METHOD_DESTROY(MLX5_IB_METHOD_DEVX_UMEM_DEREG,
				    HANDLE(MLX5_IB_OBJECT_DEVX_UMEM, DESTROY));
DECLARE_UVERBS_NAMED_OBJECT(MLX5_IB_OBJECT_DEVX_UMEM, UVERBS_TYPE_ALLOC_IDR(free_umem),
			    &UVERBS_METHOD(MLX5_IB_METHOD_DEVX_UMEM_REG),
			    &UVERBS_METHOD(MLX5_IB_METHOD_DEVX_UMEM_DEREG));

DECLARE_UVERBS_NAMED_METHOD(MLX5_IB_METHOD_DEVX_ASYNC_EVENT_FD_ALLOC,
			    UVERBS_ATTR_FD(ATTR(0), MLX5_IB_OBJECT_DEVX_ASYNC_EVENT_FD,
					   UVERBS_ACCESS_NEW, UA_MANDATORY),
			    IN(1, 4, UA_MANDATORY));
DECLARE_UVERBS_NAMED_OBJECT(MLX5_IB_OBJECT_DEVX_ASYNC_EVENT_FD,
			    UVERBS_TYPE_ALLOC_FD(sizeof(struct ib_uobject), free_events,
						 &event_operations, "[devx_async_event]", O_RDONLY),
			    &UVERBS_METHOD(MLX5_IB_METHOD_DEVX_ASYNC_EVENT_FD_ALLOC));

ADD_UVERBS_ATTRIBUTES_SIMPLE(cq_buffer, UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE,
			     UVERBS_ATTR_PTR_IN(NIC_ATTR_CQ_BUFFER, UVERBS_ATTR_MIN_SIZE(32),
						UA_OPTIONAL));

#define LATER_INPUT UVERBS_ATTR_PTR_IN(NIC_ATTR_LATER_INPUT, UVERBS_ATTR_TYPE(u64), UA_OPTIONAL)
ADD_UVERBS_ATTRIBUTES_SIMPLE(context_input, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT,
			     LATER_INPUT);
ADD_UVERBS_ATTRIBUTES_SIMPLE(legacy_input, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE,
			     LATER_INPUT);

const struct uapi_definition nic_devx_methods[] = {
	UAPI_DEF_CHAIN_OBJ_TREE_NAMED(MLX5_IB_OBJECT_DEVX),
	UAPI_DEF_CHAIN_OBJ_TREE_NAMED(MLX5_IB_OBJECT_DEVX_OBJ),
	UAPI_DEF_CHAIN_OBJ_TREE_NAMED(MLX5_IB_OBJECT_DEVX_UMEM),
	UAPI_DEF_CHAIN_OBJ_TREE_NAMED(MLX5_IB_OBJECT_DEVX_ASYNC_EVENT_FD),
	UAPI_DEF_CHAIN_OBJ_TREE(UVERBS_OBJECT_CQ, &cq_buffer),
	UAPI_DEF_CHAIN_OBJ_TREE(UVERBS_OBJECT_DEVICE, &context_input),
	UAPI_DEF_CHAIN_OBJ_TREE(UVERBS_OBJECT_DEVICE, &legacy_input),
	{},
};
