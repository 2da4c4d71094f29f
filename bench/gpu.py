#!/usr/bin/env python3
"""gpu.py BUILD: what is added to the 427 driver calls of a small CUDA program.

The stand-in driver runs only in a guest, where times mean little. So the whole is counted in
instructions there, and its two parts are timed on this machine. It exits 1 if their sum misses the
target.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from perftest import GUEST_CPUS, ROOT

# How many of the calls make each kind of trip to the broker, under gpu.strict.
TRIPS = {"GpuCopyTrip": 420, "FullTrip": 7}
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
    report = subprocess.check_output([build / "rdmashim", "run", "--", build / "benchmarks",
                                      "--benchmark_filter=Trip", "--benchmark_format=json"])
    broker: float = sum(TRIPS[row["name"].split("/")[0]] * row["real_time"] / 1e6
                        for row in json.loads(report)["benchmarks"])
    helper = median_of(build / "gpu_helper_calls")
    print(f"trips to the broker {broker:5.1f} ms\ntrips to the helper {helper:5.1f} ms\n"
          f"together            {broker + helper:5.1f} ms")
    return broker + helper


def main(build: Path) -> int:
    subprocess.run([sys.executable, ROOT / "tests/vm/guest.py", "run", "/usr/bin/python3", "-B",
                    __file__, build, "--in-guest"],
                   env={**os.environ, "RDMASHIM_VM_CPU": GUEST_CPUS["count"]}, check=True)
    return int(time_parts(build) > MOST_ADDED_MILLISECONDS)


if __name__ == "__main__":
    if sys.argv[2:] == ["--in-guest"]:
        count_instructions(Path(sys.argv[1]))
    else:
        sys.exit(main(Path(sys.argv[1]).resolve()))
