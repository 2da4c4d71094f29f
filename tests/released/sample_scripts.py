"""Lines of shell that use the flags, the environment variables and the exit statuses.

record.py stores each with its status and its output, and tests run the stored ones. So a line
prints nothing that is prose, or that depends on the machine. Each runs beside a release's
`policies` and `audit.jsonl`.
"""

NAMES = """| grep -o '"name":"[^"]*"'"""
TOPO = "rdmashim topo --json --sysfs-root capture"

# These start no sandbox, and have made_up_host.py's `capture`.
HOST_SCRIPTS = [
    "rdmashim --version | grep -c '^rdmashim [0-9]'",
    "rdmashim -h >/dev/null",
    "rdmashim",
    "rdmashim check --no-such-flag policies/empty.toml",
    "rdmashim check policies/every-key.toml >/dev/null",
    "rdmashim check absent.toml",
    "echo 'no_such_key = 1' | rdmashim check /dev/stdin",
    "echo 'version = 999' | rdmashim check /dev/stdin",
    "rdmashim check policies/every-key.toml --against audit.jsonl >/dev/null",
    "rdmashim check policies/audited-job.toml --against=audit.jsonl >/dev/null",
    "rdmashim check policies/empty.toml --against absent.jsonl",
    "rdmashim status --json --prometheus",
    "rdmashim topo --sysfs-root capture >/dev/null",
    "rdmashim topo --sysfs-root absent",
    f"{TOPO} --device 'mlx5_*' --gpu 1 --gpu 81:00.0 {NAMES}",
    f"{TOPO} --device 0000:06:00.0 --device rxe0 --gpu 0 {NAMES}",
    f"{TOPO} --policy policies/every-key.toml {NAMES}",
    f"RDMASHIM_POLICY=policies/every-key.toml {TOPO} {NAMES}",
    f"RDMASHIM_POLICY=absent.toml {TOPO} --policy policies/empty.toml {NAMES}",
    *(f"RDMASHIM_LOG={level} rdmashim check policies/empty.toml >/dev/null"
      for level in ("error", "warn", "info", "trace", "no-such-level")),
    "RDMASHIM_RUNTIME=echo rdmashim-runtime --root state list",
    "RDMASHIM_RUNTIME=false rdmashim-runtime list",
    "RDMASHIM_RUNTIME=echo rdmashim-runtime create --bundle absent name",
]

# These have the guest's Soft-RoCE devices.
GUEST_SCRIPTS = [
    "rdmashim doctor >/dev/null",
    "rdmashim run -- sh -c 'exit 3'",
    "rdmashim run --policy absent.toml -- echo ran",
    "rdmashim run -- ./audit.jsonl",
    "rdmashim run -- ./absent",
    "rdmashim run --device rxe1 -- sh -c 'echo /sys/class/infiniband/*'",
    "RDMASHIM_POLICY=policies/every-key.toml LD_PRELOAD=$SHIM sh -c 'echo /sys/class/infiniband/*'",
    "RDMASHIM_POLICY=absent.toml LD_PRELOAD=$SHIM /bin/echo ran",
    "RDMASHIM_LOG=trace rdmashim run -- ibv_devinfo -d rxe0 2>&1 | grep -q '^rdmashim: '",
    "rdmashim learn -o short.toml -- sh -c 'exit 3'; echo $?; ls short.toml",
    "rdmashim learn --output absent/long.toml -- echo ran",
]

# These have the stand-ins too, with an NVIDIA driver that no release knows.
STAND_IN_SCRIPTS = [
    "rdmashim doctor >/dev/null",
    "rdmashim run -- echo ran",
    "rdmashim run --policy policies/every-key.toml --gpu 1 -- sh -c 'echo /dev/nvidia?'",
    "rdmashim run --policy policies/every-key-respelt.toml -- sh -c ': </dev/infiniband/uverbs2'"
    " && grep -o '\"verdict\":\"[a-z_]*\"' respelt.jsonl",
    "rdmashim learn --accept 999 --output long.toml -- true && grep '^accept' long.toml",
]
