"""`--all-nodes` reaches a sandbox that a release started on another node.

It runs as root in the guest, and takes the arguments of test_upgrade.py.
"""

import json
import sys
import unittest
from pathlib import Path

from releases import CUTTING_COMMIT

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "agent"))

from namespace_cluster import Cluster  # noqa: E402

CURRENT, RELEASED = (Path(sys.argv.pop(1)) for _ in range(2))


class AllNodes(unittest.TestCase):
    def test_it_takes_the_callers_file_and_a_cut(self):
        programs = RELEASED / CUTTING_COMMIT / "programs"
        cluster = self.enterContext(Cluster(CURRENT))
        cluster.boot(1)
        node, = cluster.nodes
        node.hold(programs / "rdmashim", "run", "--", CURRENT / "connected", 2)

        def ask(*words, status=0):
            done = cluster.login.run(CURRENT / "rdmashim", *words, "--all-nodes", "--json")
            self.assertEqual(done.returncode, status, done.stderr)
            return json.loads(done.stdout)

        self.assertIn("another release", ask("status", status=1)["missed"][0]["error"])
        node.run("sh", "-c", f"mkdir -p /run/rdmashim; ln -s {programs} /run/rdmashim/build-of-a")
        sandbox, = ask("status")["sandboxes"]
        self.assertEqual([one["node"] for one in ask("connections")["connections"]], 2 * ["node1"])
        # The other node has another file at the same path.
        for place, qps in ((cluster.login, 7), (node, 9)):
            place.run("sh", "-c", f"echo 'rdma.limits.qps = {qps}' >/run/next.toml")
        ask("apply", sandbox["sandbox"], "/run/next.toml")
        self.assertEqual(ask("status")["sandboxes"][0]["limits"]["qps"]["limit"], 7)
        self.assertEqual(len(ask("cut", sandbox["sandbox"])["cut"]), 2)


unittest.main()
