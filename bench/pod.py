"""Runs a command in a pod's container, with a spec as containerd writes it. It needs root."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Iterator


def spec(command: list[str], name: str, shared: list[Path]) -> dict[str, Any]:
    folder = Path("/dev/infiniband")
    nodes = [{"type": "c", "path": str(node), "major": os.major(node.stat().st_rdev),
              "minor": os.minor(node.stat().st_rdev)}
             for node in (*folder.glob("uverbs*"), folder / "rdma_cm")]
    cri = {"sandbox-id": "pause", "sandbox-namespace": "bench", "sandbox-name": "setup",
           "container-name": name}
    return {
        "ociVersion": "1.0.2", "root": {"path": "../rootfs"},
        "annotations": {f"io.kubernetes.cri.{key}": value for key, value in cri.items()},
        "process": {"args": command, "cwd": "/", "user": {"uid": 0, "gid": 0},
                    "env": ["PATH=/usr/bin"], "capabilities": {},
                    "rlimits": [{"type": "RLIMIT_MEMLOCK", "hard": 1 << 40, "soft": 1 << 40}]},
        "mounts": [*({"destination": path, "type": kind, "source": kind}
                     for path, kind in (("/proc", "proc"), ("/dev", "tmpfs"), ("/sys", "sysfs"))),
                   *({"destination": str(path), "type": "bind", "source": str(path),
                      "options": ["bind", "ro"]} for path in ("/usr", "/etc", *shared))],
        "linux": {"namespaces": [{"type": "pid"}, {"type": "mount"}],
                  "cgroupsPath": f"/bench-pod/{name or 'pause'}",
                  "devices": [{**node, "fileMode": 0o666} for node in nodes],
                  "resources": {"devices": [{"allow": False, "access": "rwm"},
                                            *({**node, "allow": True, "access": "rwm"}
                                              for node in nodes)]}}}


@contextlib.contextmanager
def in_pod(runtime: Path, command: list[str], shared: list[Path]) -> Iterator[list[str]]:
    """Starts the pause container, and gives the command line that runs `command` beside it."""
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        (top / "rootfs").mkdir()
        for link in ("bin", "lib", "lib64"):
            (top / "rootfs" / link).symlink_to(f"usr/{link}")
        for folder, described in (("pause", spec(["sleep", "infinity"], "", [])),
                                  ("main", spec(command, "main", shared))):
            (top / folder).mkdir()
            (top / folder / "config.json").write_text(json.dumps(described))
        engine = ["env", "RDMASHIM_RUNTIME=crun", str(runtime), "--root", f"{top}/k8s.io"]
        subprocess.run([*engine, "run", "--detach", "--bundle", f"{top}/pause", "pause"],
                       stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)
        try:
            yield [*engine, "run", "--bundle", f"{top}/main", "main"]
        finally:
            subprocess.run([*engine, "delete", "--force", "pause"], check=True)
