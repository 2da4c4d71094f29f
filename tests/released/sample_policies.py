"""The policies that record.py stores besides the examples. Tests read the stored copies."""

EVERY_KEY = """\
version = 1
mode = "enforce"
accept = ["hidden_nodes", "netlink_view", "nvidia_driver"]

[rdma]
devices = ["rxe0", "stand*", "mlx5_[01]", "0000:17:00.0"]
qp_types = ["rc", "uc", "ud", "xrc", "driver", "raw_packet"]
remote_access = ["read", "write", "atomic"]
peers = ["self", "198.51.100.0/24", "203.0.113.7", "fd00::/8", "fe80::1", "lid:60", "lid:1-48"]
sources = ["192.0.2.0/24", "fe80::/64"]
pkeys = [0x8001, 0xffff, 2]
traffic_classes = [0, 106, 255]
service_levels = [0, 3, 15]
rdma_cm = true
devx = true
flow_steering = true

[rdma.limits]
contexts = 11
pds = 12
mrs = 13
cqs = 14
qps = 4_096
srqs = 16
ahs = 0x11
pinned_memory = "64GiB"

[gpu]
devices = [0, "GPU-00000000-0000-0000-0000-000000000001", "0000:65:00.0"]
capabilities = ["compute", "utility", "graphics", "video", "profiling"]
dmabuf = true
peermem = true
storage = true
gdrcopy = true
imex_channels = [0, 1]

[audit]
file = "every-key.jsonl"
record = "refusals"
"""

# Dotted keys, any letter case, one value for a list, quoted numbers, a BOM and CRLF.
EVERY_KEY_RESPELT = "\ufeff" + """\
version = "1"
mode = "AUDIT"
accept = "999.1.2"
rdma.devices = "03:00.0"
rdma.qp_types = "RC"
rdma.remote_access = " Read "
rdma.peers = ["SELF", "LID:0x7", "FD00::/8", "::FFFF:198.51.100.1"]
rdma.sources = "::/0"
rdma.pkeys = "0XFFFF"
rdma.traffic_classes = "0x6a"
rdma.service_levels = 3
rdma.rdma_cm = "False"
rdma.devx = "TRUE"
rdma.flow_steering = "true"
rdma.limits = {contexts = "1", pds = "0x2", mrs = 0o3, cqs = 0b100, qps = +5, srqs = 6, ahs = 7, \
pinned_memory = "64 GB"}
gpu.devices = ["0x9", "04:00.0", "00000000:0A:00.0", "gpu-00000000-0000-0000-0000-00000000000A"]
gpu.capabilities = 'Utility'
gpu.dmabuf = "false"
gpu.peermem = false
gpu.storage = false
gpu.gdrcopy = false
gpu.imex_channels = "1"
audit = {file = "respelt.jsonl", record = "ALL"}
""".replace("\n", "\r\n")

# It allows next to nothing, so a replay under it lists nearly each need of a log. It keeps one
# source, without which no peer would be marked as "self".
AUDITED_JOB = """\
mode = "audit"
accept = ["999"]
audit = {file = "job.jsonl", record = "all"}

[rdma]
devices = ["rxe0"]
qp_types = []
remote_access = []
peers = []
sources = ["192.0.2.1"]
pkeys = []
traffic_classes = []
service_levels = []
rdma_cm = false
limits = {contexts = 0, pds = 0, mrs = 0, cqs = 0, qps = 0, srqs = 0, ahs = 0, pinned_memory = 0}

[gpu]
devices = [1]
capabilities = []
dmabuf = false
imex_channels = []
"""

SIZES = {"gi": '"64Gi"', "g": '"64g"', "fraction": '"1.5T"', "bytes": "4095"}

POLICIES = {
    "empty": "",
    "every-key": EVERY_KEY,
    "every-key-respelt": EVERY_KEY_RESPELT,
    "audited-job": AUDITED_JOB,
    "no-writes": 'accept = "999"\nrdma.remote_access = "read"\ngpu.storage = false\n',
    "no-sources": "rdma.sources = []\n",
    "to-syslog": 'accept = "999"\nrdma.qp_types = "ud"\naudit.file = "SysLog"\n',
    "to-full-disk": 'accept = "999"\naudit = {file = "small/job.jsonl", record = "all"}\n',
    **{f"size-{name}": f"rdma.limits.pinned_memory = {size}\n" for name, size in SIZES.items()},
}
