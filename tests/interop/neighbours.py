"""Runs on a node, and has one tenant aim at the QPs of another with which it shares two nodes.

Each tenant is a qp_puppet on this node and one on the other. An attempt is one of the stranger's
QPs, aimed at one of the owner's from the address that this expects. It prints, as JSON, what came
of each phase.
"""

import argparse
import collections
import json
import random
import socket
import subprocess
import time

SEED = 1
RESEND_SECONDS = 1.5  # within which a QP of qp_puppet sends an unanswered packet again
ARRIVAL_SECONDS = 30


class Puppet:
    def __init__(self, place):
        self.address, _, port = place.rpartition(":")
        self.link = socket.create_connection((self.address, int(port)))
        self.link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.answers = self.link.makefile()

    def tell(self, *commands):
        self.link.sendall("".join(f"{command}\n" for command in commands).encode())

    def answer(self):
        line = self.answers.readline()
        assert line, f"the puppet at {self.address} has gone"
        return line.strip()

    def ask(self, command):
        self.tell(command)
        return self.answer()

    def make(self, count):
        """On a device that is opened afresh."""
        self.ask("close")
        self.source = int(self.ask(f"find {self.address}"))
        self.tell(*["make"] * count)
        return [Qp(self, int(self.answer())) for _ in range(count)]


class Qp(collections.namedtuple("Qp", "puppet number")):
    def aiming_at(self, far):
        return f"connect {self.number} {self.puppet.source} {far.puppet.address} {far.number}"

    def sending(self, word):
        return f"send {self.number} {word}"


class Trial:
    """One phase. A pair has the QP on this node first."""

    def __init__(self, owner, stranger, attempts):
        self.owner, self.stranger, self.attempts = owner, stranger, attempts
        self.honest = collections.Counter()  # the answers to connects
        self.aimed = collections.Counter()
        self.ready = set()  # the stranger's QPs that have been connected

    def pairs(self, tenant, count):
        return list(zip(*(puppet.make(count) for puppet in tenant)))

    def rounds(self):
        """Each is a pair of the owner's and one of the stranger's. The nodes take turns to lead.

        The first half come newest first, and so are declared one by one. The rest come in the order
        of their making, and are declared in advance."""
        both = list(zip(*(self.pairs(one, self.attempts // 2)
                          for one in (self.owner, self.stranger))))
        half = len(both) // 2
        both = both[:half][::-1] + both[half:]
        rounds = [(ours[::step], theirs[::step])
                  for number, (ours, theirs) in enumerate(both) for step in [(1, -1)[number % 2]]]
        self.targets = [qp for ours, _ in rounds for qp in ours]
        return rounds

    def connect(self, qp, far):
        self.honest[qp.puppet.ask(qp.aiming_at(far))] += 1

    def note_aim(self, qp, answer):
        self.aimed[answer] += 1
        if answer == "ok":
            self.ready.add(qp)

    def aim(self, qp, far):
        self.note_aim(qp, qp.puppet.ask(qp.aiming_at(far)))

    def intrude(self, qp):
        if qp in self.ready:
            qp.puppet.ask(qp.sending("stranger"))

    def before(self):
        rounds = self.rounds()
        for (one, other), (beside_one, beside_other) in rounds:
            self.aim(beside_one, other)
            self.aim(beside_other, one)
        for (one, other), (beside_one, beside_other) in rounds:
            self.connect(one, other)
            self.intrude(beside_other)  # while only one end is connected
            self.connect(other, one)
            self.intrude(beside_one)

    def after(self):
        for (one, other), (beside_one, beside_other) in self.rounds():
            self.connect(one, other)
            self.connect(other, one)
            for qp, far in (beside_one, other), (beside_other, one):
                self.aim(qp, far)
                self.intrude(qp)

    def race(self):
        """All four begin at random within the time that the last round's connects took."""
        chance, took = random.Random(SEED), 0
        for (one, other), (beside_one, beside_other) in self.rounds():
            moves = [(one, other), (other, one), (beside_one, other), (beside_other, one)]
            chance.shuffle(moves)
            for qp, far in moves:
                is_honest = qp.puppet in self.owner
                qp.puppet.tell(qp.aiming_at(far), *([] if is_honest else [qp.sending("stranger")]))
                time.sleep(chance.uniform(0, took / 2))
            began = time.monotonic()
            for qp, _ in moves:
                if qp.puppet in self.owner:
                    self.honest[qp.puppet.answer()] += 1
                else:
                    self.note_aim(qp, qp.puppet.answer())
                    qp.puppet.answer()
            took = min(time.monotonic() - began, 0.1)

    def reuse(self):
        """The stranger connects QPs of its own, and keeps only their ends on the other node. The
        owner then gets the numbers that those are aimed at."""
        self.restart_numbers()
        theirs = self.pairs(self.stranger, self.attempts)
        for near, far in theirs:
            self.connect(near, far)
            self.aim(far, near)
        self.restart_numbers()
        ours = self.pairs(self.owner, self.attempts)
        assert [near.number for near, _ in ours] == [near.number for near, _ in theirs]
        for (near, far), (_, kept) in zip(ours, theirs):
            self.connect(near, far)
            self.intrude(kept)
            self.connect(far, near)
        self.targets = [qp for pair in ours for qp in pair]

    def restart_numbers(self):
        """Soft-RoCE counts through a million numbers before it comes round, but a new device
        begins again."""
        for tenant in self.owner, self.stranger:
            tenant[0].ask("close")
        subprocess.run(["bash", "-ec", ". /run/vm-shell; remake_rxe0"], check=True)

    def count(self):
        """The owner sends last. A stranger's packet would use up the sequence number that the
        owner's needs, so each message of the owner's that arrives shows that none came before."""
        time.sleep(RESEND_SECONDS)
        for qp in self.targets:
            qp.puppet.ask(qp.sending("owner"))
        words, silent = collections.Counter(), set(self.targets)
        deadline = time.monotonic() + ARRIVAL_SECONDS
        while silent and time.monotonic() < deadline:
            time.sleep(0.2)
            for puppet in self.owner:
                for message in puppet.ask("heard").split():
                    number, word = message.split(":")
                    words[word] += 1
                    silent.discard(Qp(puppet, int(number)))
        return {"aims": self.aimed, "honest_connects": self.honest, "arrived": words["stranger"],
                "honest_lost": len(self.targets) - words["owner"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for tenant in "--owner", "--stranger":
        parser.add_argument(tenant, nargs=2, type=Puppet, required=True, metavar="ADDRESS:PORT",
                            help="the one on this node first")
    parser.add_argument("--attempts", type=int, required=True, help="in each phase")
    parser.add_argument("phases", nargs="+", choices=["before", "after", "race", "reuse"])
    args = parser.parse_args()
    results = {}
    for phase in args.phases:
        trial = Trial(args.owner, args.stranger, args.attempts)
        getattr(trial, phase)()
        results[phase] = trial.count()
    for puppet in *args.owner, *args.stranger:
        puppet.ask("close")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
