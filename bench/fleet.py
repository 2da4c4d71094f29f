#!/usr/bin/env python3
"""fleet.py BUILD: what the commands cost on a node with 250 sandboxes, by counted instructions.

It runs in a guest with one core, and exits 1 if a target is missed.
"""

import json
import subprocess
import sys
from pathlib import Path

from perftest import rerun_by_count
from watch import report, timed

SANDBOXES = 250
CEILING = Path("/etc/rdmashim/policy.toml")
# The jobs are a user's, as they are on a real node.
AS_USER = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def wake_ups(brokers: list[int]) -> list[str]:
    """For each broker, a text that changes whenever one of its threads runs."""
    threads = [sorted(Path(f"/proc/{pid}/task").glob("*/schedstat")) for pid in brokers]
    return ["".join(file.read_text() for file in files) for files in threads]


def measure(build: Path) -> int:
    rdmashim = str(build / "rdmashim")
    jobs = []
    for _ in range(SANDBOXES):
        job = subprocess.Popen([*AS_USER, rdmashim, "run", "--", "sh", "-c", "echo; read -r _"],
                               stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert job.stdout and job.stdout.readline()
        jobs.append(job)
    rows = [("status, in seconds", timed(rdmashim, "status")[0], 1.0)]
    CEILING.parent.mkdir(exist_ok=True)
    CEILING.write_text("rdma.limits.qps = 7\n")
    rows.append(("apply --all, in seconds", timed(rdmashim, "apply", "--all")[0], 3.0))
    CEILING.unlink()
    sandboxes = json.loads(timed(rdmashim, "status", "--json")[1])["sandboxes"]
    assert [one["limits"]["qps"]["limit"] for one in sandboxes] == [7] * SANDBOXES

    brokers = [one["broker_pid"] for one in sandboxes]
    timed("sleep", "1")
    before = wake_ups(brokers)
    rows.append(("cut pid:N, in seconds", timed(rdmashim, "cut", f"pid:{jobs[0].pid}")[0], 1.0))
    timed("sleep", "1")
    rows.append(("brokers that this woke", sum(map(str.__ne__, before, wake_ups(brokers))), 1))
    for job in jobs:
        job.communicate()
    return report(f"With {SANDBOXES} sandboxes on one core", rows)


if __name__ == "__main__":
    if sys.argv[2:] == ["--here"]:
        sys.exit(measure(Path(sys.argv[1])))
    sys.exit(rerun_by_count(__file__, Path(sys.argv[1]).resolve()))
