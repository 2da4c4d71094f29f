"""The confined program: asks for each kind of need that the guest's devices can raise.

A need is logged before the kernel answers, so most answers do not matter. Once done, it prints a
line and holds its objects until its input ends. It imports little, as imports are slow in a guest.
"""

import ctypes
import os
import struct
import sys

MPI_DEFAULTS = ("UCX_MODULES", "UCX_POSIX_USE_PROC_LINK", "OMPI_MCA_smsc", "FI_SHM_DISABLE_CMA",
                "OMPI_MCA_btl_vader_single_copy_mechanism", "MPIR_CVAR_CH4_CMA_ENABLE")
QP_TYPES = {"rc": 2, "uc": 3, "ud": 4, "raw_packet": 8, "xrc": 9, "driver": 0xff}
ALL_ACCESS = 0xf
SEALED_WINDOW = 0x10000
RXE0_ADDRESS, RXE1_ADDRESS = bytes([192, 0, 2, 1]), bytes([198, 51, 100, 1])

libc = ctypes.CDLL(None)
libibverbs = ctypes.CDLL("libibverbs.so.1")
page = ctypes.create_string_buffer(8192)
PAGE = (ctypes.addressof(page) + 4095) & ~4095


def verb(name, *arguments):
    function = getattr(libibverbs, f"ibv_{name}")
    function.restype = ctypes.c_void_p
    return function(*(ctypes.c_void_p(one) if isinstance(one, int) else one for one in arguments))


def packed(layout, *fields):
    return ctypes.create_string_buffer(struct.pack(layout, *fields))


def ioctl(fd, kind, number, argument, size):
    libc.ioctl(fd, ctypes.c_ulong(3 << 30 | size << 16 | kind << 8 | number), argument)


class Nic:
    def __init__(self, name):
        devices = ctypes.cast(verb("get_device_list", None), ctypes.POINTER(ctypes.c_void_p))
        index = 0
        while ctypes.string_at(verb("get_device_name", devices[index])) != name:
            index += 1
        self.context = verb("open_device", devices[index])
        self.fd = ctypes.c_int.from_address(self.context + 264).value  # cmd_fd
        self.pd = verb("alloc_pd", self.context)
        self.cq = verb("create_cq", self.context, 4, None, None, 0)

    def create_qp(self, kind):
        return verb("create_qp", self.pd,
                    packed("4P8I", 0, self.cq, self.cq, 0, 1, 1, 1, 1, 0, QP_TYPES[kind], 0, 0))

    def connect(self, qp, route):
        layout = "I4xI44x32s41xB14x"  # of ibv_qp_attr: the state, MTU, path and port
        state, access, pkey, port, address, mtu, peer = 1, 8, 16, 32, 128, 256, 1 << 20
        verb("modify_qp", qp, packed(layout, 1, 0, b"", 1), state | access | pkey | port)
        verb("modify_qp", qp, packed(layout, 2, 3, route, 0), state | address | mtu | peer)


def path(ipv4=b"", lid=0):
    """An ibv_ah_attr, in traffic class 106 and service level 3."""
    gid = bytes(10) + b"\xff\xff" + ipv4 if ipv4 else b""
    return struct.pack("16s4x3BxH5Bx", gid, 1, 1, 106, lid, 3, 0, 0, bool(ipv4), 1)


def use_soft_roce():
    nic = Nic(b"rxe0")
    verb("reg_mr", nic.pd, PAGE, 4096, ALL_ACCESS)
    for _ in range(3):  # the repeats become one record with a count
        verb("reg_mr", nic.pd, SEALED_WINDOW, 8, 0)
    verb("create_srq", nic.pd, packed("P4I", 0, 1, 1, 0, 0))
    verb("create_ah", nic.pd, path(RXE0_ADDRESS))
    qps = {kind: nic.create_qp(kind) for kind in QP_TYPES}
    nic.connect(qps["rc"], path(RXE1_ADDRESS))
    create_flow = 0x80000000 | 50
    libc.write(nic.fd, packed("IHHQ32x", create_flow, 3, 1, PAGE), 48)


def use_stand_in_nic():
    nic = Nic(b"standin0")
    nic.connect(nic.create_qp("rc"), path(lid=7))
    devx, mlx5 = 0x1000, 1
    request = packed("4H8xI4x3H2xQ", 40, devx, devx, 1, mlx5, devx, 16, 1, PAGE)
    ioctl(nic.fd, 0x1b, 1, request, 24)


def use_rdma_cm():
    channel = os.open("/dev/infiniband/rdma_cm", os.O_RDWR)
    create_id, bind, tcp, inet = 0, 20, 0x106, 2
    os.write(channel, struct.pack("IHH2QH6x", create_id, 24, 4, 0, PAGE, tcp))
    os.write(channel, struct.pack("IHH4sH2xH2x4s120x", bind, 136, 0, ctypes.string_at(PAGE, 4), 16,
                                  inet, RXE0_ADDRESS))


def use_gpu():
    control, gpu, *_ = [os.open(f"/dev/nvidia{name}", os.O_RDWR)
                        for name in ("ctl", "1", "-modeset", "-caps-imex-channels/channel1")]
    nvidia, allocate, export = ord("F"), 0x2b, 0xd9
    root_client, graphics_or_video, unknown = 0x41, 0x70, 0xdead
    request = packed("8I", 0, 0, 0, root_client, 0, 0, 0, 0)
    ioctl(control, nvidia, allocate, request, 32)
    client = struct.unpack_from("3I", request)[2]
    for kind in (graphics_or_video, unknown):
        ioctl(control, nvidia, allocate, packed("4I16x", client, 0, 1, kind), 32)
    ioctl(gpu, nvidia, export, packed("iII2596x", -1, client, 1), 2608)


def every_need():
    for use in (use_soft_roce, use_stand_in_nic, use_rdma_cm, use_gpu):
        use()
    libc.getenv.restype = ctypes.c_char_p
    return " ".join(f"{name}={(libc.getenv(name.encode()) or b'').decode()}"
                    for name in MPI_DEFAULTS)


def repeats():
    nic = Nic(b"rxe0")
    for _ in range(15):  # the shim passes the first ten on in any case
        verb("reg_mr", nic.pd, PAGE, 4096, ALL_ACCESS)
    return "done"


if __name__ == "__main__":
    print({"every-need": every_need, "repeats": repeats}[sys.argv[1]](), flush=True)
    sys.stdin.read()
