#!/usr/bin/env python3
"""Measures on this machine what needs no NIC: the wrappers, a trip to the broker, start-up and
the hosts file. It exits 1 if a target is missed."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import programs
from ratios import ratio
from results import BenchError

ROUNDS = 20
MOST_IN_BROKER = 0.5  # of a bare notification
BUILD = Path(sys.argv[1]).resolve()
CONFINED = [str(BUILD / "rdmashim"), "run", "--"]
# As under an engine, where a device cgroup takes Landlock's place.
WITHOUT_LANDLOCK = [str(BUILD / "without_landlock"), *CONFINED[:2], "--policy",
                    str(Path(__file__).with_name("without_landlock.toml")), "--"]


def micro(pattern: str, prefix: list[str]) -> dict[str, float]:
    """Seconds for one iteration of each benchmark."""
    done = subprocess.run([*prefix, BUILD / "benchmarks", f"--benchmark_filter={pattern}",
                           "--benchmark_format=json", "--benchmark_min_time=0.15"],
                          capture_output=True, check=True)
    return {one["name"].removesuffix("/real_time").removesuffix("/manual_time"):
            one["real_time"] * {"ns": 1e-9, "us": 1e-6, "ms": 1e-3}[one["time_unit"]]
            for one in json.loads(done.stdout)["benchmarks"]}


def row(name: str, ours: list[float], base: list[float]) -> None:
    print(f"| {name} | {statistics.median(ours) * 1e6:,.3f} | {statistics.median(base) * 1e6:,.3f} "
          f"| {ratio(ours, base)} |", flush=True)


def compare_micro() -> bool:
    rounds = [(micro("Call|FullTrip|DoneTrip|Spawn", CONFINED),
               micro("Call|Bare|InBroker|Spawn|Start|Decode|Peer|View", []),
               micro("Call", [*CONFINED, "env", "-u", "LD_PRELOAD"]),
               micro("Call/open", WITHOUT_LANDLOCK)) for _ in range(ROUNDS)]

    def series(side: int, name: str) -> list[float]:
        return [one[side][name] for one in rounds]

    for name in sorted(name for name in rounds[0][0] if name.startswith("Call")):
        row(f"{name[5:]}, against a trivial filter", series(0, name), series(1, name))
        row(f"{name[5:]}, against the sandbox without the shim", series(0, name), series(2, name))
    row("open_and_close with no Landlock, against a trivial filter",
        series(3, "Call/open_and_close"), series(1, "Call/open_and_close"))
    trip = series(1, "BareNotification")
    sealed = [[one[0][f"FullTrip/{name}"] - one[0]["DoneTrip"] for one in rounds]
              for name in ("threads", "one_thread")]
    row("a sealed command, against a bare notification", sealed[0], trip)
    row("the same in a process with one thread", sealed[1], trip)
    row("the second trip of one that fails", series(0, "DoneTrip"), trip)
    in_broker = [series(1, f"InBroker/{name}") for name in ("verbs", "rdma_cm")]
    row("a verbs command in the broker, with a core to spare, against the same", in_broker[0], trip)
    row("an rdma_cm command, likewise", in_broker[1], trip)
    row("the verbs command on one core", series(1, "InBroker/one_core"), trip)
    row("decode and verdict, against the same", series(1, "DecodeAndJudge"), trip)
    row("a peer among 10,000, against 1", series(1, "FindPeer/10000"), series(1, "FindPeer/1"))
    row("the view of 8 NICs, against 1", series(1, "BuildView/8"), series(1, "BuildView/1"))
    row("starting a sandbox, against an exec", series(1, "StartSandbox"), series(1, "Spawn"))
    row("an exec inside, against outside", series(0, "Spawn"), series(1, "Spawn"))
    return all(ratio(one, trip).value <= MOST_IN_BROKER for one in in_broker)


def compare_hosts() -> None:
    """A site of 100,000 nodes. Ten times the names should take at most ten times as long."""
    rounds = [micro("^Hosts", []) for _ in range(ROUNDS)]
    for title, ours, base in (
            ("one node of 100,000, against reading the file", "Resolve/1", "ReadOnly"),
            ("100,000 nodes in one entry, against 10,000", "Resolve/100000", "Resolve/10000"),
            ("50,000 host: entries, against 5,000", "Entries/50000", "Entries/5000"),
            ("refusing 1 MiB of the longest lists, against 50,000 entries", "Refuse",
             "Entries/50000"),
            ("naming a LID and an unknown peer among 100,000 nodes, against 1,000",
             "NameOf/100000", "NameOf/1000")):
        row(title, [one[f"Hosts{ours}"] for one in rounds], [one[f"Hosts{base}"] for one in rounds])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench host", description=__doc__)
    add = parser.add_argument
    add("--only", choices=("calls", "hosts", "programs"), help="one of its three parts")
    add("--runsc", action="store_true", help="run the programs under gVisor too; it needs root")
    add("--rounds", type=int, default=2 * ROUNDS, help="for each program")
    add("--files", type=int, default=100_000, help="in the tree that the programs read")
    args = parser.parse_args(sys.argv[2:])
    if args.rounds < 2 or args.files < 1:
        parser.error("an interval needs --rounds of at least 2, and --files of at least 1")
    return args


def main() -> int:
    args = parse_arguments()
    holds = True
    if args.only != "programs":
        print("| Work | rdmashim, µs | Base, µs | Ratio |\n|---|---|---|---|")
    if args.only in (None, "calls"):
        holds = compare_micro()
    if args.only in (None, "hosts"):
        compare_hosts()
    if not holds:
        print(f"A command in the broker MISSES {MOST_IN_BROKER}.")
    if args.only in (None, "programs"):
        holds &= programs.compare_all(CONFINED, WITHOUT_LANDLOCK, args.runsc, args.rounds,
                                      args.files)
    return int(not holds)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchError, OSError) as failure:
        print(f"\nbench: {failure}", file=sys.stderr)
        sys.exit(2)
