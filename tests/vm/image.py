"""Makes the guest's kernel and initramfs from a Debian kernel package, without installing it."""

import hashlib
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
USUAL_PACKAGE = "linux-image-6.12-amd64"
PACKAGE = os.environ.get("RDMASHIM_VM_KERNEL", USUAL_PACKAGE)
MODULES = ("virtio_pci", "virtio_console", "9p", "9pnet_virtio", "overlay", "crc32_generic",
           "rdma_rxe", "rdma_ucm", "ib_umad", "dummy", "veth", "macvlan", "autofs4",
           "libcrc32c", "virtio_net", "bridge")
TOOL_PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"


class ImageError(Exception):
    pass


class Boot(NamedTuple):
    kernel: Path
    initrd: Path
    release: str


def call(*command: str | Path, cwd: Path | None = None, feed: bytes | None = None) -> bytes:
    try:
        done = subprocess.run(command, cwd=cwd, input=feed, capture_output=True, check=False,
                              env={**os.environ, "PATH": TOOL_PATH, "LC_ALL": "C"})
    except FileNotFoundError as error:
        raise ImageError(f"{command[0]} is missing; `./dev test` names what to install") from error
    if done.returncode != 0:
        raise ImageError(f"{command[0]} failed: {done.stderr.decode(errors='replace')}")
    return done.stdout


def fetch_package(work: Path) -> Path:
    if given := os.environ.get("RDMASHIM_VM_KERNEL_DEB"):
        return Path(given).resolve()
    if shutil.which("apt-get") is None:
        raise ImageError(f"fetch Debian 12's {PACKAGE} and name it in RDMASHIM_VM_KERNEL_DEB")
    words = call("apt-cache", "depends", PACKAGE).decode().split()
    if "Depends:" not in words:
        raise ImageError(f"apt does not know {PACKAGE}; enable Debian 12's security updates and "
                         "run `apt-get update`, or name a kernel in RDMASHIM_VM_KERNEL_DEB")
    name = words[words.index("Depends:") + 1]
    print(f"Downloading {name} for the guest (about 100 MB)...", file=sys.stderr)
    call("apt-get", "download", name, cwd=work)
    return next(work.glob("*.deb"))


def build(work: Path, target: Path) -> None:
    tree, root = work / "kernel", work / "initrd"
    call("dpkg-deb", "-x", fetch_package(work), tree)
    print("Building the guest's initramfs...", file=sys.stderr)
    if not (tree / "lib").exists():
        (tree / "lib").symlink_to("usr/lib")
    release = next((tree / "lib/modules").iterdir()).name
    call("depmod", "-b", tree, release)

    (root / "bin").mkdir(parents=True)
    (root / "modules").mkdir()
    busybox = shutil.which("busybox", path=TOOL_PATH)
    if busybox is None:
        raise ImageError("busybox is missing; install a static one (busybox-static)")
    shutil.copy(busybox, root / "bin")
    shutil.copy(HERE / "init.sh", root / "init")
    steps = call("modprobe", "-d", tree, "-S", release, "--show-depends", "-a", *MODULES).decode()
    files = [line.split()[1] for line in steps.splitlines() if line.startswith("insmod ")]
    for number, file in enumerate(dict.fromkeys(files)):
        packed = Path(file).read_bytes()
        module = lzma.decompress(packed) if file.endswith(".xz") else packed
        (root / f"modules/{number:03}.ko").write_bytes(module)

    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    target.mkdir()
    (target / "initrd").write_bytes(call("cpio", "-o", "-H", "newc", cwd=root, feed=names.encode()))
    shutil.copy(tree / f"boot/vmlinuz-{release}", target / "kernel")
    (target / "release").write_text(release)


def prepare() -> Boot:
    """Builds the files once for each version of this script, and keeps them in the user's cache."""
    recipe = b"".join((HERE / name).read_bytes() for name in ("image.py", "init.sh"))
    recipe += (PACKAGE + os.environ.get("RDMASHIM_VM_KERNEL_DEB", "")).encode()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rdmashim"
    folder = cache / f"guest-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as work:
            build(Path(work), Path(work) / "done")
            if not folder.exists():
                (Path(work) / "done").rename(folder)
    return Boot(folder / "kernel", folder / "initrd", (folder / "release").read_text())
