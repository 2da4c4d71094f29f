#!/usr/bin/env python3
"""idle_agent.py BUILD: what an agent costs while idle and with 1,000 links, and for each call.

It runs the packages' agent in a guest with one core, by counted instructions, and exits 1 if a
target is missed.
"""

import subprocess
import sys
import time
from pathlib import Path

from perftest import rerun_by_count
from watch import report

LINKS = 1000
SECONDS = 60
KEY = "/etc/rdmashim/agent.key"


def costs(pid: int) -> tuple[float, float]:
    """Its resident MiB after a minute, and the percentage of a core that it took meanwhile."""
    clock = ~pid << 3 | 2  # as clock_getcpuclockid gives it
    time.sleep(SECONDS / 4)
    before, began = time.clock_gettime(clock), time.monotonic()
    time.sleep(SECONDS)
    share = (time.clock_gettime(clock) - before) / (time.monotonic() - began)
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) / 256, 100 * share


def measure(build: Path) -> int:
    program, links = build / "packaged/rdmashim-agent", build / "links"
    subprocess.run([program, "key"], check=True, stdout=subprocess.DEVNULL)
    agent = subprocess.Popen([program, "serve", "--listen", "0.0.0.0", "--metrics", "127.0.0.1"])
    memory, share = costs(agent.pid)
    status = report("An idle agent", [("memory, in MiB", memory, 32), ("% of a core", share, 0.1)])
    sys.stdout.flush()
    with subprocess.Popen([links, "hold", KEY, str(LINKS)], stdout=subprocess.PIPE) as others:
        assert others.stdout and int(others.stdout.readline()) == LINKS
        memory, share = costs(agent.pid)
        assert others.poll() is None
        others.kill()
    assert agent.poll() is None
    agent.kill()
    status |= report(f"With {LINKS} links", [("memory, in MiB", memory, 32)])
    print(f"A call on each of those links every 4 s takes {share:.1f}% of a core.")
    for batch, what in ((1, "alone"), (32, "in a batch of 32")):
        nanoseconds = int(subprocess.check_output([links, "trips", str(batch)]))
        print(f"A call {what} takes {nanoseconds / 1000:.0f} µs, at both ends together.")
    return status


if __name__ == "__main__":
    if sys.argv[2:] == ["--here"]:
        sys.exit(measure(Path(sys.argv[1])))
    sys.exit(rerun_by_count(__file__, Path(sys.argv[1]).resolve()))
