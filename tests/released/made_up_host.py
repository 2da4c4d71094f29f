"""A small capture of /sys for `topo`, with every distance between a GPU and a NIC."""

import os
from pathlib import Path

BRIDGE = ("0x060400", "0x1000")
GPU = ("0x030200", "0x10de")
NIC = ("0x020700", "0x15b3")
# The NUMA node, and the functions from the root port down.
NICS = [(0, "00:01.0 01:00.0 02:00.0 03:00.0 04:01.0 06:00.0")]
GPUS = [(0, "00:01.0 01:00.0 02:00.0 03:00.0 04:00.0 05:00.0"),
        (0, "00:01.0 01:00.0 02:01.0 07:00.0 08:00.0 09:00.0"),
        (0, "00:02.0 0a:00.0"), (0, "40:01.0 41:00.0"), (1, "80:01.0 81:00.0")]


def put(file, line):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"{line}\n")


def link(name, target):
    name.parent.mkdir(parents=True, exist_ok=True)
    name.symlink_to(os.path.relpath(target, name.parent))


def add_function(sys, numa_node, chain, ids):
    steps = chain.split()
    folder = sys / f"devices/pci0000:{chain[:2]}"
    for step in steps:
        folder /= f"0000:{step}"
        if not folder.exists():
            for name, line in zip(("class", "vendor"), ids if step == steps[-1] else BRIDGE):
                put(folder / name, line)
            put(folder / "numa_node", numa_node)
            link(sys / "bus/pci/devices" / folder.name, folder)
    return folder


def add_rdma_device(sys, parent, name, number):
    device, node = parent / "infiniband" / name, parent / f"infiniband_verbs/uverbs{number}"
    put(device / "ports/1/link_layer", "InfiniBand")
    put(node / "ibdev", name)
    put(node / "dev", f"231:{192 + number}")
    for folder in (device, node):
        link(folder / "device", parent)
        link(sys / "class" / folder.parent.name / folder.name, folder)


def write_capture(top):
    sys = Path(top) / "sys"
    for place in GPUS:
        add_function(sys, *place, GPU)
    for number, place in enumerate(NICS):
        add_rdma_device(sys, add_function(sys, *place, NIC), f"mlx5_{number}", number)
    add_rdma_device(sys, sys / "devices/virtual", "rxe0", len(NICS))
