"""A container with the guest's first RDMA device, driven as an engine drives one."""

import json
import os
import subprocess
import tempfile

from programs import PATIENCE_SECONDS

NODE = "/dev/infiniband/uverbs0"


def spec(command, policy):
    number = os.stat(NODE).st_rdev
    device = {"type": "c", "major": os.major(number), "minor": os.minor(number)}
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs", "readonly": True},
        "annotations": {"rdmashim.policy": policy},
        "process": {"args": command, "cwd": "/", "user": {"uid": 0, "gid": 0},
                    "env": ["PATH=/usr/sbin:/usr/bin"], "capabilities": {}},
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]},
            {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]},
            *({"destination": path, "type": "bind", "source": path, "options": ["bind", "ro"]}
              for path in ("/usr", "/etc"))],
        "linux": {"namespaces": [{"type": "pid"}, {"type": "mount"}],
                  "devices": [{**device, "path": NODE, "fileMode": 0o666, "uid": 0, "gid": 0}],
                  "resources": {"devices": [{"allow": False, "access": "rwm"},
                                            {**device, "allow": True, "access": "rwm"}]}}}


class Container:
    def __init__(self, folder, programs, runtime, command, policy):
        self.folder, self.runtime, self.id = folder, runtime, folder.name
        self.environment = {**programs.environment, "RDMASHIM_RUNTIME": runtime}
        self.spec = spec(command, policy)
        (folder / "config.json").write_text(json.dumps(self.spec))
        for name in ("usr", "etc", "proc", "sys", "dev"):
            (folder / "rootfs" / name).mkdir(parents=True)
        for name in ("bin", "sbin", "lib", "lib64"):
            (folder / "rootfs" / name).symlink_to(f"usr/{name}")

    def call(self, *words, wrapped=True, stdout=None):
        """Returns the status and the output, by a file, as a container would hold a pipe open."""
        with tempfile.TemporaryFile("w+") as output:
            status = subprocess.call(
                ["rdmashim-runtime" if wrapped else self.runtime, "--root", self.folder / "state",
                 *words], env=self.environment, stdin=subprocess.DEVNULL, stdout=stdout or output,
                stderr=output, timeout=PATIENCE_SECONDS)
            output.seek(0)
            return status, output.read()

    def start(self):
        """Returns the container's stdout."""
        reading, writing = os.pipe()
        with open(writing, "w") as stdout:
            for words in (["create", "--bundle", self.folder], ["start"]):
                status, output = self.call(*words, self.id, stdout=stdout)
                if status != 0:
                    raise AssertionError(f"{words[0]} exited {status}:\n{output}")
        return open(reading)

    def exec_by_file(self, *command):
        file = self.folder / "process.json"
        file.write_text(json.dumps({**self.spec["process"], "args": command}))
        return self.call("exec", "--process", file, self.id)

    def exists(self):
        return self.call("state", self.id, wrapped=False)[0] == 0

    def remove(self):
        if (self.folder / "state" / self.id).exists():
            self.call("delete", "--force", self.id, wrapped=False)
