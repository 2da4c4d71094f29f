#!/usr/bin/env python3
"""watch.py BUILD: what it costs to list, watch and cut 10,000 QPs, by counted instructions.

It runs in a guest, and exits 1 if a target is missed.
"""

import json
import os
import pty
import select
import statistics
import subprocess
import sys
import time
from pathlib import Path

from perftest import rerun_by_count

QPS = 10_000
TOP_SECONDS = 120


def timed(*command: str) -> tuple[float, bytes]:
    began = time.monotonic()
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return time.monotonic() - began, output


def report(title: str, rows: list[tuple[str, float, float]]) -> int:
    """Prints each figure beside its target, and returns 1 if one misses."""
    print(f"{title}, by counted instructions:")
    for name, value, target in rows:
        print(f"{name:<32} {value:5.2f}  {'within' if value <= target else 'MISSES'} {target:g}")
    return int(any(value > target for _, value, target in rows))


def list_seconds(rdmashim: str, *flags: str) -> float:
    runs = [timed(rdmashim, "connections", *flags) for _ in range(3)]
    for _, output in runs:
        # Each must have its state and its rates.
        assert output.count(b'"sent_per_second":0' if flags else b" no\n") == QPS
    return statistics.median(seconds for seconds, _ in runs)


def cpu_seconds(*pids: int) -> float:
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(one[11]) + int(one[12]) for one in fields) / os.sysconf("SC_CLK_TCK")


def top_share(rdmashim: str, broker: int) -> float:
    """Of one core, for top and the broker together."""
    screen, terminal = pty.openpty()
    before = cpu_seconds(broker)
    with subprocess.Popen([rdmashim, "top"], stdin=terminal, stdout=terminal,
                          env={"TERM": "xterm"}) as top:
        drawn = b""
        deadline = time.monotonic() + TOP_SECONDS
        while select.select([screen], [], [], max(deadline - time.monotonic(), 0))[0]:
            drawn += os.read(screen, 65536)
        spent = cpu_seconds(broker, top.pid) - before
        os.write(screen, b"q")
    assert f"connections {QPS}".encode() in drawn
    return spent / TOP_SECONDS


def measure(build: Path) -> int:
    rdmashim = str(build / "rdmashim")
    with subprocess.Popen([rdmashim, "run", "--", build / "connected", str(QPS)],
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout and job.stdout.readline()
        sandbox, = json.loads(timed(rdmashim, "status", "--json")[1])["sandboxes"]
        rows = [("connections, in seconds", list_seconds(rdmashim), 1.0),
                ("connections --json, in seconds", list_seconds(rdmashim, "--json"), 1.0),
                ("top, in percent of a core", 100 * top_share(rdmashim, sandbox["broker_pid"]), 5)]
        time.sleep(5)  # the broker may still be answering the last request of top
        seconds, output = timed(rdmashim, "cut", sandbox["sandbox"])
        assert f"{QPS} connections cut".encode() in output
        rows.append(("cut, in seconds", seconds, 1.0))
    return report(f"With {QPS:,} QPs", rows)


if __name__ == "__main__":
    if sys.argv[2:] == ["--here"]:
        sys.exit(measure(Path(sys.argv[1])))
    sys.exit(rerun_by_count(__file__, Path(sys.argv[1]).resolve()))
