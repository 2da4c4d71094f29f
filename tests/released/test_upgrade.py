"""A container that a release started takes `exec` and `delete` once this build has replaced it.

It runs as root in the guest. Arguments: the folder of the built programs, and the one that
build_releases.py has filled.
"""

import contextlib
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from container import Container
from programs import FILES, PATIENCE_SECONDS, Programs
from releases import all_releases, commit_of

CURRENT, RELEASED = (Path(sys.argv.pop(1)) for _ in range(2))
POLICY = Path("/etc/rdmashim/policies/before-upgrade.toml")
STATE = Path("/run/rdmashim")
PINGPONG = "/usr/bin/ibv_rc_pingpong"
# It prints a line once it has its QP, and then waits for a client.
SERVER = ["stdbuf", "-oL", PINGPONG, "-g", "1"]


def install(source, folder):
    """As a package manager does: each file is replaced, not written into."""
    for name in FILES:
        shutil.copy(source / name, folder / "new")
        (folder / "new").replace(folder / name)


class Upgrade(unittest.TestCase):
    def setUp(self):
        POLICY.parent.mkdir(parents=True, exist_ok=True)
        POLICY.write_text("rdma.limits.qps = 1\n")
        self.addCleanup(POLICY.unlink)

    def await_readable(self, fd, what):
        self.assertTrue(select.select([fd], [], [], PATIENCE_SECONDS)[0], f"no sign of {what}")

    def sandbox(self):
        report = json.loads(self.released.output("rdmashim", "status", "--json"))
        ours = [one for one in report["sandboxes"] if one["policy_file"] == str(POLICY)]
        self.assertEqual(len(ours), 1, report)
        return ours[0]

    @contextlib.contextmanager
    def upgraded(self, release, runtime):
        """Yields a running container of the release, whose files are now this build's."""
        with contextlib.ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            install(RELEASED / commit_of(release) / "programs", folder)
            self.programs = Programs(folder)
            self.released = Programs(RELEASED / commit_of(release) / "programs")
            container = Container(folder, self.programs, runtime, SERVER, POLICY.stem)
            cleanup.callback(container.remove)
            others = set(STATE.glob("*"))
            stdout = cleanup.enter_context(container.start())
            self.await_readable(stdout, "the server")
            self.assertIn("local address", stdout.readline())
            self.state_folder, = set(STATE.glob("*")) - others
            self.broker = os.pidfd_open(self.sandbox()["broker_pid"])
            cleanup.callback(os.close, self.broker)
            install(CURRENT, folder)
            yield container

    def assert_deletes(self, container):
        status, output = container.call("delete", "--force", container.id)
        self.assertEqual(status, 0, output)
        self.assertFalse(container.exists())
        self.assertFalse(self.state_folder.exists())
        self.await_readable(self.broker, "the broker's end")

    def test_exec_joins_the_same_sandbox_and_delete_leaves_nothing(self):
        for release, runtime in itertools.product(all_releases(), ("runc", "crun")):
            with self.subTest(release=release.name, runtime=runtime), \
                    self.upgraded(release, runtime) as container:
                status, output = container.exec_by_file("ibv_devinfo")
                self.assertEqual(status, 0, output)
                self.assertIn("rxe0", output)

                # The server holds the sandbox's only QP.
                status, output = container.call("exec", container.id, PINGPONG, "-p", "1")
                self.assertEqual(status, 1, output)
                self.assertIn("rdma.limits.qps", output)
                sandbox = self.sandbox()
                self.assertEqual(sandbox["limits"]["qps"]["used"], 1)
                self.assertEqual(sandbox["refusals"], {"rdma.limits.qps": 1})

                # This build cannot ask that broker, and says so.
                done = subprocess.run([CURRENT / "rdmashim", "apply", "--all"], text=True,
                                      capture_output=True, check=False)
                self.assertEqual(done.returncode, 125)
                self.assertIn(f"{sandbox['sandbox']} is unchanged: another release", done.stderr)
                self.assert_deletes(container)

    def test_delete_clears_up_after_a_killed_broker(self):
        # A live broker removes its own folder. Here this build has to find it.
        for release in all_releases():
            with self.subTest(release=release.name), self.upgraded(release, "crun") as container:
                signal.pidfd_send_signal(self.broker, signal.SIGKILL)
                self.await_readable(self.broker, "the broker's end")
                self.assertTrue(self.state_folder.exists())
                self.assert_deletes(container)


unittest.main()
