"""Programs from conda-forge, which are kept in the cache and never installed."""

import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from local import cached, call

NCCL = "nccl=2.32"


def conda_prefix(packages: Sequence[str]) -> Path:
    def create(prefix: Path) -> None:
        if shutil.which("micromamba") is None:
            sys.exit(f"{' '.join(packages)} come from conda-forge; install micromamba")
        print(f"Downloading {' '.join(packages)}...", file=sys.stderr)
        call("micromamba", "create", "-qy", "-p", prefix, "--override-channels", "-c",
             "conda-forge", *packages)

    return cached("conda", packages, create)


def nccl_transport(prefix: Path) -> list[str]:
    """The arguments of LoadTransport in tests/programs/nccl_transport.h."""
    library = prefix / "lib/libnccl.so.2"
    return [str(library), *re.findall(r"(?m)^([0-9a-f]+) . ncclNetIb$",
                                      call("nm", library).decode())]
