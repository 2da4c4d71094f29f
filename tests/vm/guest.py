#!/usr/bin/env python3
"""Runs commands in a QEMU guest that has two Soft-RoCE devices and no outside network.

The guest boots the distribution's kernel, which is downloaded and unpacked but never installed. It
sees this machine's files, and what it writes stays in its memory. rxe0 is on rd0 (192.0.2.1) and
rxe1 on rd1 (198.51.100.1); both links are dummies inside the guest. The modules of tests/standin
are in /run/standin, not loaded, and `modprobe -d /run/kernel` loads any of the kernel's own.

`start` boots a pool for many commands to share: guests with one core, which run side by side, and
one with two, for races. Two-core guests that share a host's cores slow each other severalfold, as
one core spins while the other is descheduled.
"""

import argparse
import base64
import contextlib
import fcntl
import json
import os
import random
import re
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import image
import local
import standin

HERE = Path(__file__).resolve().parent
# On a busy machine, this stretches each wait. No bound that a test asserts depends on it.
PATIENCE = int(os.environ.get("RDMASHIM_TEST_PATIENCE", "1"))
BOOT_SECONDS = 180 * PATIENCE
# A guest that a killed test run has left behind powers off after this long without a command.
IDLE_SECONDS = 7200
FAILURE = 125
# Debian turns the x32 entry point off, and the tests must show that the filter is what refuses it.
# With fixed addresses QEMU reuses its translations, and programs start twice as fast.
# The kernel patches its own code as it boots, so boot.sh starts the other cores afterwards.
KERNEL_OPTIONS = ("console=ttyS0 quiet panic=-1 oops=panic mitigations=off syscall.x32=y "
                  "norandmaps maxcpus=1 noreplace-smp")
# These only save emulated time. A machine that $RDMASHIM_VM_CPU describes is left as Debian has it.
QUICK_OPTIONS = "init_on_alloc=0 randomize_kstack_offset=off nowatchdog tsc=reliable"
# A guest's clock goes on while QEMU is stopped or starved, which systemd would take for a hang.
SYSTEMD_OPTIONS = ("has_disk=1 net.ifnames=0 systemd.getty_auto=no systemd.service_watchdogs=no "
                   f"systemd.default_timeout_start_sec={BOOT_SECONDS}")
QUICK_CPU = "Nehalem"  # QEMU is slow at AVX, and at the byte copies that newer CPUs invite
# Its clock advances a nanosecond for each instruction, whatever the host's load.
COUNTING_CPU = "-accel tcg -smp 1 -icount shift=0,sleep=off"
MOST_GUESTS = 4
# Emulated cores can run a stale translation of code that another core is patching, and meet a
# breakpoint that is no longer there. No program in the guest is to blame for that panic.
EMULATOR_FAULT = b"Oops: int3"
# Places for the stand-ins: a NIC and a GPU behind one switch, and a GPU on a root port of its own.
PCI_DEVICES = (
    "pcie-root-port,id=near,chassis=1,addr=0x10", "x3130-upstream,id=switch,bus=near",
    "xio3130-downstream,id=port0,bus=switch,chassis=2", "edu,bus=port0",
    "xio3130-downstream,id=port1,bus=switch,chassis=3", "pci-testdev,bus=port1",
    "pcie-root-port,id=far,chassis=4,addr=0x11", "pci-testdev,bus=far",
)
PASSED_VARIABLES = ("RDMASHIM_", "GTEST_", "TERM")


class GuestError(Exception):
    pass


class Extras(NamedTuple):
    """What a guest may have beyond the usual."""
    layer: Path | None = None  # a tree that is laid over this machine's files
    node: int = 0  # from 1: it is nodeN, and its links have addresses that end in N
    cable: socket.socket | None = None  # rd0 is then a NIC, and this leads to another guest's
    cpu: str = ""  # as $RDMASHIM_VM_CPU, which it overrides
    disk: Path | None = None  # systemd boots from it on the newest kernel, and it is left unchanged

    def boot(self) -> image.Boot:
        return image.prepare(image.NEWEST if self.disk else image.PACKAGE)

    def qemu_options(self) -> list[str]:
        options = ["-virtfs", share(self.layer, "extra")] if self.layer else []
        if self.disk:
            options += ["-drive", f"file={escaped(self.disk)},format=raw,if=virtio,snapshot=on"]
        if self.cable:
            options += ["-netdev", f"socket,id=cable,fd={self.cable.fileno()}", "-device",
                        f"virtio-net-pci,netdev=cable,romfile=,mac=52:54:00:00:00:{self.node:02x}"]
        return options


def escaped(path: Path) -> str:
    return str(path).replace(",", ",,")


def share(folder: Path, tag: str) -> str:
    return (f"local,security_model=none,readonly=on,multidevs=remap,path={escaped(folder)},"
            f"mount_tag={tag}")


def clock_option() -> str:
    """An emulated TSC is the host's. A guest that measured its rate on a busy host could be wrong
    severalfold. On x86, a host's BogoMIPS are twice that rate in MHz."""
    sources = Path("/sys/devices/system/clocksource/clocksource0/available_clocksource")
    if not sources.exists() or "tsc" not in sources.read_text().split():
        return ""
    found = re.search(r"^bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"tsc_early_khz={float(found[1]) * 500:.0f}" if found else ""


def qemu_command(state: Path, boot: image.Boot, extras: Extras) -> list[str]:
    given = extras.cpu or os.environ.get("RDMASHIM_VM_CPU")
    cores = 1 if state.name.startswith("one-core") else 2
    cpu = f"{given} -cpu max" if given else f"-accel tcg,thread=multi -smp {cores} -cpu {QUICK_CPU}"
    options = [KERNEL_OPTIONS, f"idle_seconds={IDLE_SECONDS} node_number={extras.node}",
               *([] if given else [QUICK_OPTIONS, clock_option()]),
               SYSTEMD_OPTIONS if extras.disk else "" if given else "audit=0"]
    return [
        "qemu-system-x86_64", *shlex.split(cpu), "-m", "4G", "-M", "q35",
        "-nodefaults", "-display", "none", "-nic", "none", "-no-reboot",
        "-serial", "file:console", "-pidfile", str(state / "pid"),
        "-kernel", str(boot.kernel), "-initrd", str(boot.initrd),
        "-append", " ".join(options),
        "-virtfs", share(Path("/"), "root"),
        "-virtfs", share(HERE, "vm"),
        "-virtfs", share(standin.prepare(boot), "standin"),
        "-virtfs", share(boot.modules, "modules"),
        *extras.qemu_options(),
        *(word for device in PCI_DEVICES for word in ("-device", device)),
        "-device", "virtio-serial",
        "-chardev", "socket,id=agent,path=socket,server=on,wait=off",
        "-device", "virtserialport,chardev=agent,name=agent",
    ]


def connect(state: Path) -> socket.socket:
    # Through an fd, because a socket's path may have only 107 bytes.
    folder = os.open(state, os.O_PATH)
    link = socket.socket(socket.AF_UNIX)
    try:
        link.connect(f"/proc/self/fd/{folder}/socket")
    except OSError:
        link.close()
        raise
    finally:
        os.close(folder)
    return link


def last_words(state: Path) -> str:
    logs = [state / name for name in ("qemu.log", "console") if (state / name).exists()]
    return "\n".join(log.read_text(errors="replace")[-4000:] for log in logs)


def run(state: Path, command: list[str], output: BinaryIO | None = None, cwd: str = "") -> int:
    """Runs one command as root, relays what it prints or puts that in `output`, and returns its
    status."""
    job = time.time_ns()
    request = {
        "job": job,
        "argv": command,
        "cwd": cwd or os.getcwd(),
        "visible": [str(HERE), *filter(os.path.isabs, command[:1])],
        "env": {k: v for k, v in os.environ.items() if k.startswith(PASSED_VARIABLES)},
    }
    try:
        with connect(state) as link, link.makefile("rb") as replies:
            link.sendall(b"\n" + json.dumps(request).encode() + b"\n")
            for line in replies:
                # The port may still hold the end of an abandoned command's output.
                if not line.startswith(b'{"job": %d,' % job):
                    continue
                reply = json.loads(line)
                if "status" in reply:
                    return int(reply["status"])
                stream = output or (sys.stdout if reply["fd"] == 1 else sys.stderr).buffer
                stream.write(base64.b64decode(reply["data"]))
                stream.flush()
    except (FileNotFoundError, ConnectionError) as error:
        raise GuestError(f"no guest runs in {state}: {error}\n{last_words(state)}") from error
    raise GuestError(f"the guest died:\n{last_words(state)}")


def stop(state: Path) -> None:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        pid = int((state / "pid").read_text())
        pidfd = os.pidfd_open(pid)
        # The number may since have gone to another process.
        if str(state / "pid").encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            select.select([pidfd], [], [], 10)
        os.close(pidfd)
        (state / "pid").unlink()


def start(state: Path, extras: Extras = Extras()) -> None:
    boot = extras.boot()
    stop(state)
    state.mkdir(parents=True, exist_ok=True, mode=0o700)
    console = state / "console"
    console.write_text("")
    print("Booting the guest...", file=sys.stderr)
    with (state / "qemu.log").open("w") as log:
        qemu = subprocess.Popen(qemu_command(state, boot, extras), cwd=state,
                                stdin=subprocess.DEVNULL, stdout=log, stderr=log,
                                pass_fds=[extras.cable.fileno()] if extras.cable else [],
                                start_new_session=True)
    deadline = time.monotonic() + BOOT_SECONDS
    while b"agent: ready" not in console.read_bytes():
        if qemu.poll() is not None or time.monotonic() > deadline:
            qemu.kill()
            raise GuestError(f"the guest did not start:\n{last_words(state)}")
        time.sleep(0.1)


def run_and_recover(state: Path, command: list[str]) -> int:
    """Replaces a guest that dies, so that the commands after this one still run."""
    try:
        return run(state, command)
    except GuestError:
        console = state / "console"
        words = console.read_bytes() if console.exists() else b""
        if b"Kernel panic" not in words:
            raise
        start(state)
        if EMULATOR_FAULT not in words:
            raise
    print("guest: the emulator crashed the kernel; running the command again", file=sys.stderr)
    return run(state, command)


def start_pool(pool: Path) -> None:
    standin.prepare(image.prepare())
    stop_pool(pool)
    count = min(len(os.sched_getaffinity(0)), MOST_GUESTS)
    names = ["two-cores", *(f"one-core-{number}" for number in range(count))]
    with ThreadPoolExecutor() as threads:
        list(threads.map(start, [pool / name for name in names]))


def running_in(pool: Path, kind: str = "") -> list[Path]:
    return sorted(file.parent for file in pool.glob(f"{kind}*/pid"))


def stop_pool(pool: Path) -> None:
    for state in running_in(pool):
        stop(state)


@contextlib.contextmanager
def free_guest(pool: Path, cores: int) -> Iterator[Path]:
    """Keeps a guest to itself: tests change its devices and settings."""
    states = running_in(pool, "one-core" if cores == 1 else "two-cores")
    if not states:
        raise GuestError(f"no guest runs in {pool}; see why it did not start")
    # If all are busy, it queues for one.
    for state, flags in [*((one, fcntl.LOCK_NB) for one in states), (random.choice(states), 0)]:
        with (state / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | flags)
            except BlockingIOError:
                continue
            yield state
            return


@contextlib.contextmanager
def temporary_guest() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="rdmashim-vm-") as folder:
        try:
            start(Path(folder))
            yield Path(folder)
        finally:
            stop(Path(folder))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--state", type=Path, help="the folder of a pool that outlives this call")
    parser.add_argument("--cores", type=int, choices=[1, 2], help="which guest of the pool",
                        default=os.environ.get("RDMASHIM_VM_CORES", "2"))
    parser.add_argument("action", choices=["prepare", "start", "run", "stop"])
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.action == "prepare":
        standin.prepare(image.prepare())
    elif args.action != "run":
        if args.state is None:
            parser.error(f"{args.action} needs --state")
        (start_pool if args.action == "start" else stop_pool)(args.state.resolve())
    elif not args.command:
        parser.error("run needs a command")
    elif "--gtest_list_tests" in args.command:
        return subprocess.call(args.command)  # CTest lists tests before any guest has started
    else:
        guest = free_guest(args.state.resolve(), args.cores) if args.state else temporary_guest()
        with guest as state:
            return run_and_recover(state, args.command)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (GuestError, local.ImageError, FileNotFoundError) as failure:
        print(f"guest: {failure}", file=sys.stderr)
        sys.exit(FAILURE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
