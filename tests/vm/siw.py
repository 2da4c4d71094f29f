#!/usr/bin/env python3
"""siw.py FILE: builds siw, the kernel's software iWARP driver, for the guest.

Debian's kernels leave it out, so it comes from Debian's package of their source.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import image
import standin


def prepare(boot: image.Boot) -> Path:
    module = boot.kernel.parent / "siw.ko"
    if module.exists():
        return module
    package = "linux-source-" + ".".join(boot.release.split(".")[:2])
    with tempfile.TemporaryDirectory(dir=module.parent) as folder:
        work = Path(folder)
        image.call("apt-get", "download", package, cwd=work)
        image.call("dpkg-deb", "-x", next(work.glob("*.deb")), work)
        source = f"{package}/drivers/infiniband/sw/siw"
        image.call("tar", "-xf", f"usr/src/{package}.tar.xz", "--occurrence", source, cwd=work)
        standin.make_modules(boot, work / source, "CONFIG_RDMA_SIW=m")
        (work / source / "siw.ko").rename(module)
    return module


if __name__ == "__main__":
    try:
        shutil.copy(prepare(image.prepare()), sys.argv[1])
    except image.ImageError as failure:
        sys.exit(f"siw: {failure}")
