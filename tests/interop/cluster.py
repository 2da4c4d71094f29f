"""Guests that stand for a cluster's nodes, and the base of each engine's checks."""

import io
import json
import re
import socket
import statistics
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import conda
import debian13
import guest
import local
import software
import standin

HERE = Path(__file__).resolve().parent
SYSTEMS = ("debian-12", "debian-13")
EXAMPLES = "/usr/share/doc/rdmashim/examples"
MOST_ADDED_TO_A_START = 0.10
TRANSFER = "ib_write_bw -x 1 -F -s 8192 -t 1 -Q 1 --run_infinitely -D 1000"
UCX = ("OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any OMPI_MCA_btl=self "
       "OMPI_MCA_oob_tcp_if_include=rd0 UCX_TLS=rc_verbs,ud_verbs,self UCX_NET_DEVICES=rxe0:1 "
       "UCX_IB_GID_INDEX=1 UCX_UD_VERBS_ETH_DGID_CHECK=n")
# What escapee prints.
ESCAPES = "open: works, sent fd: works"
# A live broker refuses the command with EACCES. seccomp gives ENOSYS if nobody listens, which is
# right only for a process that is meant to have no broker.
IS_STOPPED = r"open: (EPERM|EACCES|ENOENT), sent fd: EACCES"
IS_STOPPED_WITHOUT_A_BROKER = r"open: (EPERM|EACCES|ENOENT), sent fd: ENOSYS"


class Result(NamedTuple):
    status: int
    text: str  # stdout and stderr together


class Node:
    def __init__(self, state, number):
        self.state = state
        self.name = f"node{number}"
        self.address = f"192.0.2.{number}"

    def attempt(self, script, seconds=180):
        output = io.BytesIO()
        status = guest.run(self.state, ["timeout", "-k", "5", str(seconds * guest.PATIENCE), "bash",
                                        "-ec", f". /run/vm-shell; {script}"], output, "/")
        return Result(status, output.getvalue().decode(errors="replace"))

    def run(self, script, seconds=180):
        status, text = self.attempt(script, seconds)
        if status != 0:
            raise AssertionError(f"on {self.name}, status {status} from: {script}\n{text}")
        return text.strip()

    def wait_for(self, script, seconds=120):
        return self.run(f"until {{ {script}\n}} >/run/waited 2>&1; do sleep 0.5; "
                        f"[ $SECONDS -lt {seconds * guest.PATIENCE} ] || "
                        "{ cat /run/waited; show_logs; exit 1; }; done; "
                        "cat /run/waited", seconds + 60)

    def write(self, path, text):
        self.run(f"mkdir -p {Path(path).parent}; cat >{path} <<'END-OF-FILE'\n{text}\nEND-OF-FILE")

    def status(self):
        return json.loads(self.run("rdmashim status --json"))

    def sandbox(self, **owner):
        found, = [one for one in self.status()["sandboxes"] if owner.items() <= one.items()]
        return found

    def kill_broker(self, **owner):
        """Checks that `status` then reports the sandbox as dead, and exits with 1."""
        sandbox = self.sandbox(**owner)
        self.run(f"kill -9 {sandbox['broker_pid']}")
        self.wait_for("rdmashim status --prometheus | "
                      f"grep 'broker_dead.*sandbox=\"{sandbox['sandbox']}\"'")
        status, text = self.attempt("rdmashim status --json 2>/dev/null")
        assert status == 1, f"status {status} from `rdmashim status`, with a dead broker:\n{text}"
        dead = {one["sandbox"] for one in json.loads(text)["dead_sandboxes"]}
        assert dead == {sandbox["sandbox"]}, text

    def selected(self, selector):
        """The ids of the sandboxes that a SANDBOX argument names."""
        report = json.loads(self.run(f"rdmashim cut {selector} --dry-run --json"))
        return [one["sandbox"] for one in report["sandboxes"]]

    def doctor(self):
        checks = json.loads(self.attempt("rdmashim doctor --json").text)["checks"]
        return {check["name"]: check for check in checks}

    def received_packets(self):
        return int(self.run("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts"))

    def snapshot(self):
        """Its files, cgroups, BPF programs, processes, mounts and units. See node_state.py."""
        return set(self.run("python3 -IS $here/node_state.py", 300).splitlines())

    def await_no_traces(self):
        self.wait_for("! { ps -eo stat=,comm= | grep '^[^Z].* rdmashim' | "
                      "grep -v rdmashim-guard; "
                      "find /run/rdmashim -mindepth 1 ! -path /run/rdmashim/sandboxes "
                      "! -path '/run/rdmashim/ended*'; "
                      "find /sys/fs/cgroup -name 'rdmashim-[j0-9]*'; } 2>/dev/null | grep .")


class EngineTest(unittest.TestCase):
    """Its tests share the guests, and run as they are written. Each must also pass alone."""

    systems = SYSTEMS  # on which it runs
    # Each is a tuple, or a dict with one for each system.
    debian_packages = ()
    conda_packages = ()
    targets = ()  # of the build, beyond those that run.py builds for every engine
    package_formats = ("DEB",)  # of the packages in $files, as CPack names them
    cores = (1, 1)  # of each node
    cpu = ""  # see guest.Extras
    # run.py sets these.
    system = has_systemd = build = files = None
    keep = reuse = False
    figures = []

    @classmethod
    def for_system(cls, choice):
        return choice[cls.system] if isinstance(choice, dict) else choice

    @classmethod
    def find_nodes(cls):
        return [Node(cls.files.parent / f"{'one-core' if cores == 1 else 'two-cores'}-"
                     f"{cls.__name__}{number}", number)
                for number, cores in enumerate(cls.cores, 1)]

    @classmethod
    def download(cls):
        """Fills the cache, which does not count towards an engine's time."""
        from_debian, from_conda = map(cls.for_system, (cls.debian_packages, cls.conda_packages))
        cls.conda = from_conda and conda.conda_prefix(from_conda)
        cls.extras = guest.Extras(
            cpu=cls.cpu, disk=debian13.disk(from_debian) if cls.has_systemd else None,
            layer=None if cls.has_systemd else software.debian_layer(from_debian))
        standin.prepare(cls.extras.boot())

    @classmethod
    def setUpClass(cls):
        cls.nodes = cls.find_nodes()
        cls.node = cls.nodes[0]
        if cls.reuse:
            # A guest keeps what it has seen of the host's files.
            cls.run_on_each("sync; echo 3 >/proc/sys/vm/drop_caches")
            cls.on_each(cls.give_shell)
            cls.resume_engine()
        else:
            cls.boot()
            cls.start_engine()

    @classmethod
    def boot(cls):
        ends = socket.socketpair()
        for node in cls.nodes:
            if not cls.keep:
                cls.addClassCleanup(guest.stop, node.state)

        def boot(node):
            number = cls.nodes.index(node) + 1
            guest.start(node.state, cls.extras._replace(node=number, cable=ends[number - 1]))
            cls.give_shell(node)
            node.run(f"prepare_node {HERE.parents[1]} {cls.build} {local.CACHE}")
            if cls.cpu == guest.COUNTING_CPU:
                node.run("never_idle")

        with ends[0], ends[1]:
            cls.on_each(boot)
        if cls.cpu == guest.COUNTING_CPU:
            cls.set_clocks_alike()

    @classmethod
    def set_clocks_alike(cls):
        """Counted clocks drift apart by minutes, and munge then refuses the other's messages."""
        latest = max(map(int, cls.run_on_each("date +%s")))
        cls.run_on_each(f"date -s @{latest}")

    @classmethod
    def give_shell(cls, node):
        variables = (f"files={cls.files} here={HERE} build={cls.build} conda={cls.conda or ''} "
                     f"examples={EXAMPLES} system={cls.system} patience={guest.PATIENCE} "
                     f"nodes={len(cls.nodes)}")
        guest.run(node.state, ["sh", "-c", 'printf "%s\\n" "$@" >/run/vm-shell', "sh",
                               (HERE / "shell.sh").read_text(), variables], cwd="/")

    @classmethod
    def resume_engine(cls):
        """Takes the place of `start_engine` in guests that an earlier run has kept."""
        cls.run_on_each("install_package")

    @classmethod
    def on_each(cls, work):
        with ThreadPoolExecutor() as threads:
            return list(threads.map(work, cls.nodes))

    @classmethod
    def run_on_each(cls, script, seconds=180):
        return cls.on_each(lambda node: node.run(script, seconds))

    @classmethod
    def start_transfer(cls, on_node1, on_node2):
        """From node1 to node2. Each argument is what that node's command begins with."""
        client, server = cls.nodes
        server.run(f"daemon server {on_node2} {TRANSFER}")
        server.wait_for("ss -ltn | grep :18515")
        client.run(f"daemon client {on_node1} {TRANSFER} {server.address}")
        client.wait_for("rdma resource show qp | grep 'type RC state RTS'")

    def assert_is_listed_and_cut(self, selector, **owner):
        """Of a transfer that `start_transfer` began."""
        client, server = self.nodes
        row, = json.loads(client.run(f"rdmashim connections {selector} --interval 2 --json"))[
            "connections"]
        expected = {**owner, "state": "rts", "source": client.address, "peer": server.address}
        self.assertEqual({key: row[key] for key in expected}, expected)
        self.assertGreater(row["sent_per_second"], 0)
        self.assertIn("1 connection cut",
                      client.run(f"rdmashim cut {selector} --peer {server.address}"))
        client.wait_for("grep -i 'completion with error' /run/log/client")
        received = server.received_packets()
        client.run("sleep 2")
        self.assertEqual(server.received_packets(), received)

    def assert_selects(self, node, expected):
        """`expected` has, for each SANDBOX argument, the sandboxes as `status` gives them."""
        for selector, sandboxes in expected.items():
            with self.subTest(selector):
                self.assertCountEqual(node.selected(selector),
                                      [one["sandbox"] for one in sandboxes])

    def site_file(self, name, text):
        for node in self.nodes:
            node.write(f"/etc/rdmashim/{name}", text)
            self.addCleanup(node.run, f"rm -f /etc/rdmashim/{name}")

    def assert_is_as_it_was(self, node, before, ignore=(), seconds=60):
        """`before` is a snapshot, and `ignore` has patterns for the lines that may differ."""
        deadline = time.monotonic() + seconds * guest.PATIENCE
        while True:
            is_late = time.monotonic() > deadline
            changes = sorted(f"{line} ({'gone' if line in before else 'new'})"
                             for line in before ^ node.snapshot()
                             if not any(re.search(pattern, line) for pattern in ignore))
            if not changes or is_late:
                break
            time.sleep(2)
        self.assertFalse(changes, "\n".join([f"{node.name} is not as it was:", *changes]))

    def assert_fails(self, result, message):
        self.assertNotEqual(result.status, 0, result.text)
        self.assertIn(message, result.text)

    def assert_transferred(self, text):
        self.assertRegex(text, re.compile(r"^ *65536 +\d+ ", re.MULTILINE))
        self.assertNotIn("rdmashim:", text)

    def assert_adds_little(self, what, native, confined, rounds):
        """Each is a function that starts one and returns the seconds that it took."""
        for warm_up in (native, confined):
            warm_up()
        pairs = []
        for number in range(rounds):
            order = (native, confined) if number % 2 else (confined, native)
            seconds = {start: start() for start in order}
            pairs.append((seconds[native], seconds[confined]))
        shares = [ours / theirs - 1 for theirs, ours in pairs]
        added = statistics.median(shares)
        usual = statistics.median(theirs for theirs, _ in pairs)
        self.figures.append(f"{what}: {usual:.2f} s natively, and {added:+.1%} under rdmashim "
                            f"(the median of {rounds} pairs, from {min(shares):+.1%} to "
                            f"{max(shares):+.1%})")
        self.assertLessEqual(added, MOST_ADDED_TO_A_START, pairs)


def timed(node, script):
    """By the guest's clock, which leaves out the trip there."""
    times = node.run(f"a=$EPOCHREALTIME; {script} >/dev/null; echo $a $EPOCHREALTIME")
    began, ended = times.split()
    return float(ended) - float(began)
