"""Runs confined jobs in the guest, and collects what a build writes about them.

The recorder and the tests share this, so that their outputs can be compared. The current folder
holds a release's `policies`.
"""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
WORKLOAD = ["/usr/bin/python3", "-I", "-S", "workload.py"]


def confined(policy):
    return ["rdmashim", "run", "--policy", f"policies/{policy}.toml", "--"]


def prepare():
    shutil.copy(Path(__file__).with_name("workload.py"), ".")
    # Brokers outlive their programs for a moment. As our children they can be awaited.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def await_brokers():
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


@contextlib.contextmanager
def stand_ins():
    """The driver is one that no release knows, which shows whether `accept` was read."""
    with contextlib.ExitStack() as loaded:
        for name, *options in (["standin_nic"], ["standin_gpu", "version=999.1.2"]):
            subprocess.run(["insmod", f"/run/standin/{name}.ko", *options], check=True)
            loaded.callback(subprocess.run, ["rmmod", name], check=True)
        loaded.callback(await_brokers)
        yield


@contextlib.contextmanager
def held_job(programs, policy, part, **variables):
    """Yields the workload's line while the workload waits."""
    await_brokers()
    with tempfile.TemporaryFile("w+") as errors, subprocess.Popen(
            [*confined(policy), *WORKLOAD, part], env={**programs.environment, **variables},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True) as job:
        line = job.stdout.readline()
        if not line:
            errors.seek(0)
            raise AssertionError(f"the workload failed:\n{errors.read()}")
        yield line
    await_brokers()


def log_of_full_disk(programs):
    """It ends with an opening under each variable that gives a rank."""
    Path("small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16k", "tmpfs", "small"], check=True)
    try:
        Path("small/filler").write_bytes(bytes(16384))
        script = ": </dev/nvidia0; : >small/filler"
        for rank, variable in enumerate(RANK_VARIABLES):
            script += f"; {variable}={rank} sh -c ': </dev/nvidia0'"
        programs.output(*confined("to-full-disk"), "sh", "-ec", script)
        await_brokers()
        return Path("small/job.jsonl").read_text()
    finally:
        subprocess.run(["umount", "--lazy", "small"], check=True)


def log_of_syslog(programs):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as daemon:
        daemon.bind("/dev/log")
        try:
            programs.output(*confined("to-syslog"), "ibv_rc_pingpong", "-d", "rxe0", statuses=(1,))
            await_brokers()
            return daemon.recv(65536, socket.MSG_DONTWAIT).decode() + "\n"
        finally:
            os.unlink("/dev/log")


def process_names(programs):
    """Only the first process of a PID namespace has a subreaper."""
    names = programs.output("unshare", "--pid", "--fork", "--mount-proc", *confined("no-writes"),
                            "sh", "-c", "cat /proc/[0-9]*/comm")
    return "".join(f"{name}\n" for name in sorted(set(names.split())) if "rdmashim" in name)


def observe(programs):
    """Returns each output under the name of its stored file. It needs the stand-ins."""
    found = {}
    with held_job(programs, "audited-job", "every-need", RANK="7",
                  OMPI_COMM_WORLD_RANK="7") as mpi_defaults:
        found["status.json"] = programs.output("rdmashim", "status", "--json")
        found["metrics.txt"] = programs.output("rdmashim", "status", "--prometheus")
    found["audit.jsonl"] = (Path("job.jsonl").read_text() + log_of_full_disk(programs) +
                            log_of_syslog(programs))
    # With the shim's own check off, the broker counts each repeat at once.
    with held_job(programs, "no-writes", "repeats", RDMASHIM_EARLY_CHECK="0"):
        sandbox, = json.loads(programs.output("rdmashim", "status", "--json"))["sandboxes"]
    found["environment.txt"] = mpi_defaults.replace(" ", "\n") + "".join(
        f"RDMASHIM_EARLY_CHECK=0 counts {count} under {rule}\n"
        for rule, count in sandbox["refusals"].items())
    found["check.json"] = programs.output("rdmashim", "check", "policies/no-writes.toml", "--json")
    found["doctor.json"] = programs.output("rdmashim", "doctor", "--json", statuses=(0, 1))
    found["process-names.txt"] = process_names(programs)
    return found
