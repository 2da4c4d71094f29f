"""Fetches the engines, without installing them, and makes images from this machine's own files."""

import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import archive
from local import cached, call

PROGRAMS = ("ib_write_bw", "ibv_devinfo", "ibv_rc_pingpong", "rping")


def debian_layer(packages):
    """A tree with these packages, and all that they need and this machine lacks."""
    plan = call("apt-get", "-s", "install", "--no-install-recommends", *packages).decode()
    missing = [f"{name}={version}"
               for name, version in re.findall(r"^Inst (\S+) \((\S+)", plan, re.MULTILINE)]

    def unpack(tree):
        print(f"Downloading {len(missing)} of Debian's packages...", file=sys.stderr)
        # The host's /lib is a link, which a folder in the layer would hide.
        links = [tree / name for name in ("bin", "sbin", "lib")]
        for link in links:
            (tree / "usr" / link.name).mkdir(parents=True)
            link.symlink_to(f"usr/{link.name}")
        with tempfile.TemporaryDirectory() as work:
            if missing:
                call("apt-get", "download", *missing, cwd=Path(work))
            for package in Path(work).glob("*.deb"):
                call("tar", "-xC", tree, "--keep-directory-symlink", "--exclude=./var/run",
                     feed=call("dpkg-deb", "--fsys-tarfile", package))

    return cached("debian", missing, unpack)


def debian_non_free(packages):
    """A tree with only these packages. This machine's own lists of packages are left alone."""
    def unpack(tree):
        print(f"Downloading {' '.join(packages)} from Debian's non-free...", file=sys.stderr)
        known = call("apt-get", "indextargets", "--format", "$(REPO_URI) $(RELEASE)",
                     "Identifier: Packages", "Origin: Debian").decode().splitlines()
        with archive.of_sources(f"{one} non-free" for one in set(known)) as options:
            archive.unpack(options, packages, tree)

    return cached("non-free", packages, unpack)


def copy_in(root, source, target=None):
    place = root / str(target or source).lstrip("/")
    place.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, place)


def make_busybox_root(root):
    copy_in(root, shutil.which("busybox"), "/bin/busybox")
    for name in set(call("busybox", "--list").decode().split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)


def make_perftest_root(root, build):
    make_busybox_root(root)
    programs = [*map(shutil.which, PROGRAMS), build / "escapee"]
    for program in (*programs, build / "escapee_static"):
        copy_in(root, program, f"/usr/bin/{Path(program).name}")
    # Not in /usr, over which a pod may mount the host's, with Open MPI.
    for name in "qp_puppet", "mpi_allreduce":
        copy_in(root, build / name, f"/bin/{name}")
    provider, = Path("/usr/lib").glob("*/libibverbs/librxe-*.so")
    libraries = re.findall(r"\s(/\S+) \(", call("ldd", provider, *programs).decode())
    for file in {*libraries, provider, "/etc/libibverbs.d/rxe.driver"}:
        copy_in(root, file)


def save_image(root, name, target):
    """Writes what `docker save` would, which containerd reads too."""
    layer = subprocess.check_output(["tar", "-cC", root, "--owner=0", "--group=0", "."])
    config = {"architecture": "amd64", "os": "linux",
              "config": {"Env": ["PATH=/usr/bin:/bin"], "Cmd": ["sleep", "100000"]},
              "rootfs": {"type": "layers",
                         "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}}
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    with tarfile.open(target, "w") as tar:
        for file, data in (("layer.tar", layer), ("config.json", json.dumps(config).encode()),
                           ("manifest.json", json.dumps(manifest).encode())):
            entry = tarfile.TarInfo(file)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
