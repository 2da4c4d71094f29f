#!/usr/bin/env python3
"""gpu.py BUILD: what is added to the 427 driver calls of a small CUDA program.

The stand-in driver runs only in a guest, where times mean little. So the whole is counted in
instructions there, and its two parts are timed on this machine. It exits 1 if their sum misses the
target.
"""

import statistics
import subprocess
import sys
from pathlib import Path

from host import BUILD, CONFINED, micro
from perftest import rerun_by_count

# How many of the calls make each kind of trip to the broker, under gpu.strict. Ten run in the
# caller, and the shim asks two controls of its own about each of the five that are sealed. With no
# driver a sealed call fails, and so FullTrip has a second trip that a real one would not.
TRIPS = {"GpuCopyTrip": 427, "FullTrip/threads": 10, "DoneTrip": -10}
MOST_ADDED_MILLISECONDS = 10
NANOSECONDS_PER_INSTRUCTION = 4


def median_of(*command: str | Path) -> float:
    return statistics.median(float(subprocess.check_output(command)) for _ in range(15))


def count_instructions(build: Path) -> None:
    subprocess.run(["insmod", "/run/standin/standin_gpu.ko"], check=True)
    native = median_of(build / "gpu_calls")
    policy = Path("/run/policy.toml")
    for strict in ("false", "true"):
        policy.write_text(f"gpu.strict = {strict}")
        added = median_of(build / "rdmashim", "run", "--policy", policy, "--",
                          build / "gpu_calls") - native
        print(f"with strict = {strict:<5} {added / NANOSECONDS_PER_INSTRUCTION:5.1f} million "
              "instructions are added")


def time_parts(build: Path) -> float:
    runs = [micro("Trip", CONFINED) for _ in range(11)]
    broker = 1e3 * statistics.median(sum(count * seconds[name] for name, count in TRIPS.items())
                                     for seconds in runs)
    helper = median_of(build / "gpu_helper_calls")
    print(f"trips to the broker {broker:5.1f} ms\ntrips to the helper {helper:5.1f} ms\n"
          f"together            {broker + helper:5.1f} ms")
    return broker + helper


if __name__ == "__main__":
    if sys.argv[2:] == ["--here"]:
        count_instructions(BUILD)
    else:
        sys.exit(rerun_by_count(__file__, BUILD) or time_parts(BUILD) > MOST_ADDED_MILLISECONDS)
