"""`rdmashim why` on stock programs under Slurm, with faults and victims that are drawn at random.

$WHY_SEED chooses another draw, and $WHY_RUNS how many runs there are. $WHY_ONLY lists the faults to
draw from, with commas, and has each answer printed. $WHY_WORK names the one program to run."""

import collections
import functools
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from cluster import HERE, UCX
from conda import NCCL, nccl_transport
from on_slurm_identity import SlurmIdentityTest
from slurm_cluster import SRUN_MPI

LOG = "/var/log/rdmashim.jsonl"
PAIRS = ("ib_write_bw", "ib_send_bw", "ib_read_bw", "pingpong")
GROUPS = ("mpi", "nccl")
ALL = (*PAIRS, "rping", *GROUPS)
RANKS = collections.defaultdict(lambda: 2, mpi=4, nccl=4)
OF_NETWORK = {"no_such_gid", "unreachable_gid", "no_route", "mtu_mismatch", "psn_mismatch",
              "wrong_peer_qp", "link_down", "packet_loss"}
DROP = "tc filter add dev {link} ingress protocol ip flower ip_proto udp dst_port 4791 action drop"
NO_DROP = "tc filter delete dev {link} ingress"


class Fault(NamedTuple):
    """The commands run on the victim's node. Without any, seeded_rank.sh brings it about."""

    cause: str
    works: tuple
    before: str = ""
    during: str = ""
    undo: str = ""
    is_of_rank: bool = True


FAULTS = {
    "no_such_gid": Fault("no_such_gid", (*PAIRS, "nccl")),
    "unreachable_gid": Fault("unreachable_gid", ("pingpong", "nccl")),
    "wrong_peer_qp": Fault("wrong_peer_qp", (*PAIRS, *GROUPS)),
    "psn_mismatch": Fault("psn_mismatch", (*PAIRS, *GROUPS)),
    "mtu_mismatch": Fault("mtu_mismatch", (*PAIRS, *GROUPS)),
    "peer_not_ready": Fault("peer_not_ready", ("pingpong", *GROUPS)),
    "memlock": Fault("memlock", (*PAIRS, *GROUPS)),
    "refused": Fault("refused", (*PAIRS, "nccl")),
    "no route": Fault("no_route", (*PAIRS, *GROUPS),
                      before="ip route add 10.{rail}.0.0/28 via 10.{rail}.0.77",
                      undo="ip route delete 10.{rail}.0.0/28", is_of_rank=False),
    "stopped": Fault("process_stopped", ALL, during="kill -STOP {pid}"),
    "killed": Fault("peer_gone", ALL, during="kill -KILL {pid}"),
    "link down": Fault("link_down", ALL, during="ip link set {link} down",
                       undo="ip link set {link} up; remake_rails", is_of_rank=False),
    "loss one way": Fault("packet_loss", ALL, during=DROP, undo=NO_DROP, is_of_rank=False),
    "small link MTU": Fault("mtu_mismatch", ("pingpong", "rping", *GROUPS),
                            during="ip link set {link} mtu 600", undo="ip link set {link} mtu 1500",
                            is_of_rank=False),
    "cut": Fault("cut", ALL, during="rdmashim cut job:{job} || :", is_of_rank=False),
}
HARMLESS = {
    "healthy": Fault("", ALL, during=":"),
    "idle": Fault("", GROUPS, during="sleep 2"),
    "stuck": Fault("", GROUPS, during="sleep 2"),
    "slow": Fault("", ("pingpong", "rping", *GROUPS), undo="tc qdisc delete dev {link} root",
                  before="tc qdisc add dev {link} root netem delay 10ms", during=":"),
    "suspended": Fault("", ALL, during="scontrol suspend {job}; sleep 3",
                       undo="scontrol resume {job}"),
}


@functools.cache
def nccl_of(prefix):
    """The first two arguments of nccl_ring."""
    return " ".join(nccl_transport(prefix))


class Answers(NamedTuple):
    live: dict
    seconds: float
    ended: dict
    from_logs: dict


class SlurmWhyTest(SlurmIdentityTest):
    """The agents and Slurm talk over rd0. The jobs have two rails of their own on that cable."""

    targets = ("steady_rping", "seed_fault", "nccl_ring")
    conda_packages = (NCCL,)

    @classmethod
    def start_engine(cls):
        cls.on_each(lambda node: node.run(f"add_rails {node.name[-1]}"))
        # Logs are joined by their times, as NTP would keep them.
        cls.on_each(lambda node: node.run(f"date -s @{time.time()}"))
        super().start_engine()

    def setUp(self):
        super().setUp()
        self.set_rules(f"audit.file = '{LOG}'")
        self.random = random.Random(os.environ.get("WHY_SEED", "1"))

    def start_job(self, work, rail, name, victim):
        job = self.allocate("-N2")
        self.in_background(f"why-{job}", f"{UCX} build={self.build} nccl='{nccl_of(self.conda)}' "
                           f"{SRUN_MPI} --jobid={job} -N2 -O -n{RANKS[work]} -m block "
                           f"bash {HERE}/seeded_rank.sh {work} {rail} '{name}' {victim}")
        if work not in GROUPS:
            self.node.wait_for("{ ss -ltn; rdma resource show cm_id; } | "
                               f"grep :{20000 + int(job)} || grep 'srun: error' /run/log/why-{job}")
            self.nodes[1].run(f"touch /home/ann/listening-{job}")
        return job

    def await_connections(self, job, work, may_fail):
        """Until data has moved, or a fault that comes at the start has had time to show."""
        if may_fail:
            self.node.wait_for(f"grep 'srun: error' /run/log/why-{job} || "
                               "rdma resource show qp | grep 'type RC state \\(RT\\|ERR\\)' || "
                               f"[ $SECONDS -gt {30 if work in GROUPS else 6} ]")
            time.sleep(4 if work in GROUPS else 2)
        elif work in GROUPS:
            self.node.wait_for(f"grep -E 'summed|passed|srun: error' /run/log/why-{job}")
            self.assertNotIn("srun: error", self.node.run(f"cat /run/log/why-{job}"))
        else:
            self.on_each(lambda node: node.wait_for(
                "rdma resource show qp | grep 'RC state RT[RS]'", 20))
            time.sleep(1)

    def node_of(self, rank, work):
        return self.nodes[rank * len(self.nodes) // RANKS[work]]

    def ask(self, work, *seeds):
        """Each seed is a fault's name and its victim. Only the first may come at the start."""
        rail = self.random.choice((1, 2))
        faults = [({**FAULTS, **HARMLESS}[name], self.node_of(victim, work), victim)
                  for name, victim in seeds]

        def run(step, job=None):
            for fault, node, victim in faults:
                if script := getattr(fault, step):
                    pid = f"$(pid_of_rank {victim})"
                    node.run(script.format(rail=rail, link=f"da{rail}", job=job, pid=pid))

        self.run_on_each(f": >{LOG}; ip neigh flush dev da{rail}")
        run("before")
        job = self.start_job(work, rail, *seeds[0])
        self.await_connections(job, work, not faults[0][0].during)
        run("during", job)
        time.sleep(1)
        began = time.monotonic()
        live = self.why(job)
        seconds = time.monotonic() - began
        if any(name == "suspended" for name, _ in seeds):
            run("undo", job)
            faults = []
        self.end_jobs()
        run("undo", job)
        return Answers(live, seconds, self.why(job), self.ask_logs(job))

    def why(self, job):
        return json.loads(self.node.attempt(f"rdmashim why job:{job} --all-nodes --json").text)

    def ask_logs(self, job):
        with tempfile.TemporaryDirectory() as folder:
            logs = [Path(folder, node.name) for node in self.nodes]
            for log, text in zip(logs, self.run_on_each(f"cat {LOG}")):
                log.write_text(text + "\n")
            return json.loads(subprocess.run(
                [self.build / "rdmashim", "why", f"job:{job}", "--json", "--from", *logs],
                stdout=subprocess.PIPE, check=False).stdout)

    def names(self, finding, work, name, victim):
        fault = FAULTS[name]
        node = self.node_of(victim, work).name
        return ((finding["cause"], finding["node"]) == (fault.cause, node)
                and (finding["rank"] == victim or not fault.is_of_rank))

    def draw(self, table, runs):
        """Each of the table comes up equally often."""
        names = [name for name in os.environ.get("WHY_ONLY", "").split(",") if name in table]
        names = (names or list(table)) * runs
        for name in names[:runs]:
            work = os.environ.get("WHY_WORK") or self.random.choice(table[name].works)
            # Only perftest's client sends, so what it expects to receive harms nothing.
            is_of_server = name == "psn_mismatch" and work.startswith("ib_")
            yield work, name, 0 if is_of_server else self.random.randrange(RANKS[work])


class SlurmWhy(SlurmWhyTest):
    def test_the_first_finding_has_the_cause_the_node_and_the_rank(self):
        runs = int(os.environ.get("WHY_RUNS", 2 * len(FAULTS)))
        misses = {"live": [], "ended": [], "from_logs": []}
        logged, seconds = 0, []

        def add_figure():
            self.figures.append(
                f"why: {len(seconds) - len(misses['live'])} of {len(seconds)} right, in "
                f"{statistics.median(seconds):.1f} s (at most {max(seconds):.1f}); once ended "
                f"{logged - len(misses['ended'])} of {logged}; from logs "
                f"{logged - len(misses['from_logs'])} of {logged}; missed: {misses}")

        self.addCleanup(add_figure)  # also for the runs before a guest's death
        for work, name, victim in self.draw(FAULTS, runs):
            answers = self.ask(work, (name, victim))
            seconds.append(answers.seconds)
            # A job that only hangs ends by a signal, which leaves no trace of what held it up.
            is_logged = name not in ("stopped", "peer_not_ready")
            logged += is_logged
            for kind in misses if is_logged else ["live"]:
                report = getattr(answers, kind)
                first = report["findings"][:1]
                is_right = any(self.names(one, work, name, victim) for one in first)
                if not is_right:
                    misses[kind].append(f"{name} in {work}")
                if not is_right or "WHY_ONLY" in os.environ:
                    print(f"{kind}: {name} in rank {victim} of {work}, {is_right}:",
                          report["findings"][:2], report["notes"], flush=True)
        self.assertLessEqual(len(misses["live"]), 0.05 * runs)
        self.assertLessEqual(max(seconds), 5)

    def test_a_user_asks_after_the_job_has_died_and_there_is_no_log(self):
        self.set_rules("")
        job = self.start_job("nccl", 1, "healthy", 0)
        self.await_connections(job, "nccl", False)
        self.nodes[1].run("kill -KILL $(pid_of_rank 2)")
        time.sleep(2)
        self.end_jobs()
        question = f"rdmashim why job:{job} --all-nodes"
        self.assertRegex(self.attempt(question).text, r"^peer_gone: rank 2 \(node2, ")
        self.assert_fails(self.attempt(question, "bob"), "you have no sandbox")

    def assert_falls_back(self, name, cause, after):
        job = self.start_job("mpi", 1, name, 0)
        self.await_connections(job, "mpi", False)
        self.node.wait_for(f"rdmashim status --prometheus | grep '^rdmashim_{cause}{{.*"
                           f"job=\"{job}\".*after=\"{after}\"}} 1'")
        self.nodes[1].wait_for(f"rdmashim status --prometheus | grep '^rdmashim_{cause}{{'")
        finding, = (one for one in self.why(job)["findings"] if one["cause"] == cause)
        self.figures.append(f"{cause}: {finding['evidence']}")
        return finding["evidence"]

    def test_a_job_that_has_fallen_back_to_tcp_is_told_what_was_refused(self):
        self.set_rules("rdma.limits.pds = 0")
        self.assertRegex(self.assert_falls_back("may use tcp", "rdma_unused", "refused"),
                         "goes by TCP. Earlier, in rank .*rdma.limits.pds")

    def test_a_job_that_has_gpus_and_registers_none_of_their_memory_is_told(self):
        self.run_on_each("insmod /run/standin/standin_gpu.ko version=580.142")
        self.addCleanup(self.run_on_each, "until rmmod standin_gpu; do sleep 1; done")
        self.addCleanup(self.end_jobs)
        self.assertIn("has registered no GPU memory",
                      self.assert_falls_back("opens a gpu", "gpudirect_unused", ""))


class SlurmWhyNot(SlurmWhyTest):
    def test_a_job_with_a_sound_network_is_never_blamed_on_that(self):
        runs = int(os.environ.get("WHY_RUNS", 4 * len(HARMLESS)))
        blamed = []
        for work, name, victim in self.draw(HARMLESS, runs):
            answers = self.ask(work, (name, victim))
            findings = [one for report in (answers.live, answers.ended, answers.from_logs)
                        for one in report["findings"]]
            blamed += [(name, work, one) for one in findings if one["cause"] in OF_NETWORK]
            if name in ("healthy", "suspended"):
                self.assertEqual([one["cause"] for one in answers.live["findings"]],
                                 ["process_stopped"] if name == "suspended" else [], answers)
        self.figures.append(f"why: {len(blamed)} findings of the network in {runs} sound runs")
        self.assertEqual(blamed, [])

    def test_two_faults_at_once_are_both_named(self):
        seeds = ("mtu_mismatch", 0), ("stopped", 3)
        findings = self.ask("mpi", *seeds).live["findings"]
        for seed in seeds:
            self.assertTrue(any(self.names(one, "mpi", *seed) for one in findings), findings)
