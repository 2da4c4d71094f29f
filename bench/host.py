#!/usr/bin/env python3
"""Measures on this machine what needs no NIC: the wrappers, a trip to the broker, start-up and
the hosts file."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ratios import ratio

ROUNDS = 20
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


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def row(name: str, ours: list[float], base: list[float]) -> None:
    print(f"| {name} | {statistics.median(ours) * 1e6:,.3f} | {statistics.median(base) * 1e6:,.3f} "
          f"| {ratio(ours, base)} |", flush=True)


def compare_micro() -> None:
    rounds = [(micro("Call|FullTrip|Spawn", CONFINED),
               micro("Call|Bare|Spawn|Start|Decode|Peer|View", []),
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
    row("a sealed command, against a bare notification", series(0, "FullTrip/threads"), trip)
    row("the same in a process with one thread", series(0, "FullTrip/one_thread"), trip)
    row("decode and verdict, against the same", series(1, "DecodeAndJudge"), trip)
    row("a peer among 10,000, against 1", series(1, "FindPeer/10000"), series(1, "FindPeer/1"))
    row("the view of 8 NICs, against 1", series(1, "BuildView/8"), series(1, "BuildView/1"))
    row("starting a sandbox, against an exec", series(1, "StartSandbox"), series(1, "Spawn"))
    row("an exec inside, against outside", series(0, "Spawn"), series(1, "Spawn"))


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


def compare_program(name: str, command: list[str]) -> None:
    if subprocess.run(command, capture_output=True, check=False).returncode != 0:
        print(f"| {name} | cannot run here | | |")
        return
    pairs = [(seconds(CONFINED + command), seconds(command)) for _ in range(2 * ROUNDS)]
    row(name, [pair[0] for pair in pairs], [pair[1] for pair in pairs])


def main() -> None:
    print("| Work | rdmashim, µs | Base, µs | Ratio |\n|---|---|---|---|")
    compare_micro()
    compare_hosts()
    compare_program("import torch", ["/usr/bin/python3", "-c", "import torch"])
    with tempfile.TemporaryDirectory() as top:
        for folder in range(100):
            os.mkdir(f"{top}/part-{folder}")
            for file in range(1000):
                Path(f"{top}/part-{folder}/sample-{file}.json").touch()
        compare_program("find, with a stat of 100,000 files", ["find", top, "-size", "+1"])


if __name__ == "__main__":
    main()
