"""What docs/security.md says of tenants that share nodes and addresses, under every engine.

physics and biology may reach only their own jobs. chemistry has a rule by address, which lets it
aim at any QP of either node.
"""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cluster import EngineTest, Node

AGENTS_PORT = 9478
ATTEMPTS = 250  # in each phase
PORTS = {"physics": 7101, "biology": 7102, "chemistry": 7103}
# UCX sets its RC connections up over UD.
QP_TYPES = "rdma.qp_types = ['rc', 'ud']"
BY_JOB = "rdma.peers = ['job']"
BY_ADDRESS = "rdma.peers = ['192.0.2.0/24']"
ENOUGH = "/tmp/enough"  # mpi_allreduce goes on until this is there


class Puppet(NamedTuple):
    """A qp_puppet, which `node` reaches at `place`."""
    node: Node
    place: str
    address: str  # of its QPs

    def ask(self, *commands):
        """Returns the last answer."""
        answers = self.node.run(f"ask {self.place} {shlex.join(commands)} | sed 's/^/=/'")
        assert answers.count("=") == len(commands), f"{self.place} has not answered: {answers}"
        return answers.rpartition("=")[2]

    def await_start(self):
        self.node.wait_for(f"ask {self.place} close")
        return self

    def make(self):
        return Qp(self, int(self.ask("make")), int(self.ask(f"find {self.address}")))


class Qp(NamedTuple):
    puppet: Puppet
    number: int
    source: int  # a GID's index

    def connect(self, far):
        return self.puppet.ask(
            f"connect {self.number} {self.source} {far.puppet.address} {far.number}")

    def send(self, word):
        return self.puppet.ask(f"send {self.number} {word}")

    def await_answer(self, command, answer):
        self.puppet.node.wait_for(f"ask {self.puppet.place} '{command}' >/run/answer; "
                                  f"cat /run/answer; grep -qx '{answer}' /run/answer")

    def await_cut(self):
        self.await_answer(f"state {self.number}", "not-ready")


def puppet_on(node, port):
    return Puppet(node, f"{node.address}:{port}", node.address)


def questions_on(node):
    """How many its brokers have put to its agent."""
    return int(node.run(
        "exec 3<>/dev/tcp/$(ss -Hltn 'sport = 9477' | awk '{print $4}' | tr : /); "
        r"printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; "
        "grep -oP '^rdmashim_agent_questions_total \\K.*' <&3"))


class PuppetTest(EngineTest):
    def connect(self, one, other):
        """Returns a QP of each puppet, connected to the other."""
        pair = one.make(), other.make()
        self.assertEqual((pair[0].connect(pair[1]), pair[1].connect(pair[0])), ("ok", "ok"))
        return pair

    def assert_carries(self, pair):
        """A word each way, and nothing else has come to either puppet."""
        for qp, far in pair, pair[::-1]:
            self.assertEqual(qp.send("owner"), "ok")
            far.await_answer("heard", f"{far.number}:owner")

    def assert_refused(self, one, other):
        qp, far = one.make(), other.make()
        self.assertEqual((qp.connect(far), far.connect(qp)), ("EACCES", "EACCES"))


class IdentityTest(PuppetTest):
    """An engine gives it these, and `node` is the one that has time to spare.

    set_rules(ceiling, **tenants)  each is the text of a file
    tenant(name)                   a puppet on each node, of one job, at the tenant's port
    sandbox_of(node, name)         the id of that job's sandbox there
    start_mpi(name)                mpi_allreduce ENOUGH in that job, as the daemon mpi-NAME
    said_to(name)                  what the tenant's puppets have printed
    """

    def tearDown(self):
        self.run_on_each("! pgrep -x mpi_allreduce || pkill -9 -x mpi_allreduce")

    def trial(self, title, owner, stranger, *phases):
        """See neighbours.py."""
        def places(puppets):
            return " ".join(one.place for one in sorted(puppets, key=lambda p: p.node != self.node))

        results = json.loads(self.node.run(
            f"python3 -IS $here/neighbours.py --attempts {ATTEMPTS} {' '.join(phases)} "
            f"--owner {places(owner)} --stranger {places(stranger)}", 900))
        for phase, result in results.items():
            self.figures.append(f"{title}, {phase}: {json.dumps(result)}")
            self.assertEqual(sum(result["aims"].values()), ATTEMPTS)
        return results

    def assert_keeps_out(self, owner, stranger, *phases):
        """Each is a tenant's name. Returns the answers to the stranger's connects in each phase."""
        results = self.trial(f"{stranger} at {owner}", self.tenant(owner), self.tenant(stranger),
                             *phases)
        for phase, result in results.items():
            with self.subTest(phase, owner=owner):
                self.assertEqual((result["arrived"], result["honest_lost"]), (0, 0), result)
                self.assertEqual(set(result["honest_connects"]), {"ok"}, result)
        return {phase: result["aims"] for phase, result in results.items()}

    def test_natively_a_neighbours_bytes_arrive_in_every_phase(self):
        self.run_on_each("for port in 7001 7002; do "
                         "daemon native sh -c 'echo $$ >>/run/native; exec \"$@\"' sh "
                         "$files/qp_puppet rxe0 $port; done")
        self.addCleanup(self.run_on_each, "xargs kill </run/native; rm /run/native")
        owner, stranger = ([puppet_on(node, port).await_start() for node in self.nodes]
                           for port in (7001, 7002))
        for phase, result in self.trial("natively", owner, stranger,
                                        "before", "after", "race", "reuse").items():
            self.assertGreater(result["arrived"], 0, phase)

    def test_two_jobs_run_open_mpi_and_each_tries_the_others_qps_a_thousand_times(self):
        self.set_rules(f"{BY_JOB}\n{QP_TYPES}")
        turns = ("physics", "biology"), ("biology", "physics")
        for name, _ in turns:
            self.tenant(name)
            self.node.run(f"rm -f /run/log/mpi-{name}")
            self.start_mpi(name)
        for name, _ in turns:
            self.node.wait_for(f"grep summed /run/log/mpi-{name}", 300)
        self.assert_no_rank_can_be_aimed_at()
        for owner, stranger in turns:
            for aims in self.assert_keeps_out(owner, stranger, "before", "after", "race").values():
                self.assertEqual(aims, {"EACCES": ATTEMPTS})
        self.run_on_each(f"for pid in $(pgrep -x mpi_allreduce); do touch /proc/$pid/root{ENOUGH}; "
                         "done")
        self.addCleanup(self.run_on_each, f"rm -f {ENOUGH}")
        for name, _ in turns:
            self.node.wait_for(f"grep '2 ranks agree' /run/log/mpi-{name}")
            self.assertNotIn("rdmashim:", self.node.run(f"cat /run/log/mpi-{name}"))
        self.on_each(lambda node: node.wait_for("! pgrep -x mpi_allreduce"))
        # This phase takes a node's device away. Its aims are at the stranger's own QPs.
        for owner, stranger in turns:
            self.assertEqual(self.assert_keeps_out(owner, stranger, "reuse"),
                             {"reuse": {"ok": ATTEMPTS}})

    def assert_no_rank_can_be_aimed_at(self):
        for index, node in enumerate(self.nodes):
            rows = json.loads(node.run("rdmashim connections --json"))["connections"]
            for owner, stranger in ("physics", "biology"), ("biology", "physics"):
                numbers = [row["qp"] for row in rows
                           if (row["state"], row["type"]) == ("rts", "rc")
                           and row["sandbox"] == self.sandbox_of(node, owner)
                           and row["peer"] != node.address]
                self.assertTrue(numbers, rows)
                for number in numbers:
                    qp = self.tenant(stranger)[1 - index].make()
                    self.assertEqual(qp.connect(Qp(puppet_on(node, 0), number, 0)), "EACCES")

    def give_each_its_own_rule(self):
        self.set_rules(QP_TYPES, physics=BY_JOB, biology=BY_JOB, chemistry=BY_ADDRESS)

    def test_a_neighbour_with_a_rule_by_address_gets_nothing_in(self):
        self.give_each_its_own_rule()
        aims = self.assert_keeps_out("physics", "chemistry", "before", "after", "race", "reuse")
        self.assertEqual(aims["before"], {"ok": ATTEMPTS})
        self.assertEqual(aims["after"], {"EACCES": ATTEMPTS})
        self.assertEqual(set(aims["race"]), {"ok", "EACCES"}, "it was no race")

    def assert_outlasts(self, begin, end, answers):
        """`answers` are those that an honest connect may get between `begin` and `end`."""
        self.give_each_its_own_rule()
        owner, by_job, by_address = map(self.tenant, PORTS)
        open_pair = self.connect(*owner)
        near, far = (puppet.make() for puppet in owner)
        early = by_address[0].make()
        self.assertEqual(early.connect(far), "ok")
        late = [tenant[0].make() for tenant in (by_job, by_address)]
        begin()
        try:
            with ThreadPoolExecutor() as threads:
                answer = threads.submit(far.connect, near)
                aims = [qp.connect(open_pair[1]) for qp in late]
            self.assertIn(answer.result(), answers)
            self.assertLessEqual(set(aims), {"EACCES", "ETIMEDOUT"})
            early.send("stranger")
            self.assert_carries(open_pair)
        finally:
            end()
        if answer.result() != "ok":
            self.assertRegex(self.said_to("physics"), "rdmashim: .*agent")
            far.await_answer(f"connect {far.number} {far.source} {near.puppet.address} "
                             f"{near.number}", "ok")
        early.send("stranger")
        self.assertEqual(near.connect(far), "ok")
        for pair in (near, far), open_pair, self.connect(*owner):
            self.assert_carries(pair)
        self.assert_refused(owner[0], by_job[1])

    def test_an_agent_that_hangs_and_is_killed_lets_nothing_through(self):
        """It is stopped first, or it would be back before anything could be tried."""
        for node in self.nodes:
            with self.subTest(node.name):
                pid = node.run(f"ss -Hltnp 'sport = {AGENTS_PORT}' | grep -oPm1 'pid=\\K\\d+'")
                self.assert_outlasts(lambda: node.run(f"kill -STOP {pid}"),
                                     lambda: node.run(f"kill -9 {pid}"), {"ETIMEDOUT"})

    def test_a_cut_cable_between_the_agents_lets_nothing_through(self):
        self.assert_outlasts(lambda: self.run_on_each(f"drop_tcp {AGENTS_PORT}"),
                             lambda: self.run_on_each("drop_no_tcp"), {"ETIMEDOUT"})
