"""Builds the stand-in kernel modules of tests/standin for the guest's kernel."""

import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import image

SOURCE = Path(__file__).resolve().parent.parent / "standin"


def fetch_headers(boot: image.Boot) -> Path:
    """Unpacks the kernel's headers beside it, and returns the folder for its architecture."""
    top = boot.kernel.parent / "headers"
    if not top.exists():
        version = boot.release.removesuffix("-amd64")
        names = [f"linux-headers-{boot.release}", f"linux-headers-{version}-common",
                 f"linux-kbuild-{version}"]
        print("Downloading the guest kernel's headers...", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=top.parent) as work:
            try:
                image.call("apt-get", "download", *names, cwd=Path(work))
            except image.ImageError as error:
                raise image.ImageError(f"{error}If apt now has a newer kernel, remove "
                                       f"{top.parent} and try again") from error
            for package in Path(work).glob("*.deb"):
                image.call("dpkg-deb", "-x", package, Path(work) / "tree")
            (Path(work) / "tree").rename(top)
    return top / f"usr/src/linux-headers-{boot.release}"


def make_modules(boot: image.Boot, source: Path, *settings: str) -> None:
    headers = fetch_headers(boot)
    # The folder's own makefile names the common one by where it would be installed.
    common = next(headers.parent.glob("*-common")) / "Makefile"
    image.call("make", "-C", headers, "-f", common, f"-j{os.cpu_count()}", f"M={source}",
               "CONFIG_DEBUG_INFO_BTF_MODULES=", *settings, "modules")


def copy_from_initrd(boot: image.Boot, name: str, folder: Path) -> None:
    """Takes one of the kernel's own modules, for a test that unloads it and loads it again."""
    with tempfile.TemporaryDirectory() as work:
        image.call("cpio", "-id", "modules/*", cwd=Path(work), feed=boot.initrd.read_bytes())
        module, = (path for path in Path(work).glob("modules/*")
                   if f"\0name={name}\0".encode() in path.read_bytes())
        shutil.copy(module, folder / f"{name}.ko")


def prepare(boot: image.Boot) -> Path:
    """Returns a folder with the modules, which are built once for each version of their source."""
    sources = sorted(SOURCE.glob("[!.]*"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    folder = boot.kernel.parent / f"standin-{digest[:12]}"
    if image.PACKAGE != image.USUAL_PACKAGE:  # they are written for that kernel alone
        folder.mkdir(exist_ok=True)
    if folder.exists():
        return folder
    print("Building the stand-in modules...", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        for path in sources:
            shutil.copy(path, work)
        make_modules(boot, Path(work))
        (Path(work) / "done").mkdir()
        for module in Path(work).glob("*.ko"):
            shutil.copy(module, Path(work) / "done")
        copy_from_initrd(boot, "rdma_ucm", Path(work) / "done")
        (Path(work) / "done").rename(folder)
    return folder
