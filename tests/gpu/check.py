#!/usr/bin/env python3
"""Runs real GPU work natively and confined, and prints the results side by side.

It needs an NVIDIA GPU, Python 3.8 and the built files; no network, NIC or CUDA toolkit.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
TIMEOUT_SECONDS = 240


class Run(NamedTuple):
    status: int
    answer: str  # what must be the same in both runs
    seconds: float
    step_seconds: float | None
    errors: str


class Check(NamedTuple):
    name: str
    command: list[str]
    dmabuf: bool = True
    confined_answer: str | None = None  # if it must differ from the native one


def workload(name: str) -> list[str]:
    return [sys.executable, str(HERE / "workloads.py"), name]


CHECKS = [
    Check("nvidia-smi", ["nvidia-smi", "--query-gpu=name,uuid,memory.total", "--format=csv"]),
    Check("CUDA kernel, device memory", workload("device")),
    Check("CUDA kernel, pinned memory", workload("pinned")),
    Check("CUDA kernel, managed memory", workload("managed")),
    Check("dma-buf export, allowed", workload("dmabuf")),
    Check("dma-buf export, refused", workload("dmabuf"), False, "unsupported, not exported"),
    Check("PyTorch training step", workload("train")),
    Check("NCCL allreduce, one rank", workload("allreduce")),
]


def run(command: list[str]) -> Run:
    start = time.monotonic()
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace",
                              timeout=TIMEOUT_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return Run(124, "", TIMEOUT_SECONDS, None, "timed out")
    seconds = time.monotonic() - start
    lines = done.stdout.strip().splitlines()
    if not lines or not lines[-1].startswith("{"):
        return Run(done.returncode, "; ".join(lines), seconds, None, done.stderr)
    report = json.loads(lines[-1])
    return Run(done.returncode, report["answer"], report["start"], report["step"], done.stderr)


def verdict(check: Check, native: Run, confined: Run) -> str:
    if native.status != 0:
        return "not run"
    same = confined.answer == (check.confined_answer or native.answer)
    if confined.status != 0 or not same:
        return "FAILED"
    # Where the GPU cannot export at all, neither result says anything of the shim.
    return "not run" if "not exported" in native.answer else "ok"


def times(native: float | None, confined: float | None) -> str:
    return " / ".join("-" if one is None else f"{one * 1000:.2f}" for one in (native, confined))


def lacking(log: Path) -> list[str]:
    lines = log.read_text().splitlines() if log.exists() else []
    records = [json.loads(line) for line in lines]
    return sorted({f"{one['command']} {json.dumps(one['arguments'])}: {one['reason']}"
                   for one in records if one.get("rule") == "protocol"})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rdmashim", type=Path, help="the built command")
    parser.add_argument("--accept", action="append", default=[], metavar="NAME",
                        help="a guarantee to do without, as in a policy's `accept`")
    args = parser.parse_args()
    if shutil.which("nvidia-smi") is None or not Path("/dev/nvidiactl").exists():
        print("gpu-check: this machine has no NVIDIA GPU; run it on one that has", file=sys.stderr)
        return 2
    subprocess.run([args.rdmashim, "doctor"], check=False)

    verdicts = []
    print(f"\n{'':30} {'result':8} {'start-up, ms':22} step, ms (native / confined)")
    with tempfile.TemporaryDirectory() as folder:
        log, policy = Path(folder) / "audit.jsonl", Path(folder) / "policy.toml"
        for check in CHECKS:
            policy.write_text(f"accept = {json.dumps(args.accept)}\n"
                              f"audit.file = {json.dumps(str(log))}\n"
                              f"gpu.dmabuf = {json.dumps(check.dmabuf)}\n")
            native = run(check.command)
            if native.status == 0:
                native = run(check.command)  # the first run warms the caches
            confined = native if native.status != 0 else run(
                [os.fspath(args.rdmashim), "run", "--policy", str(policy), "--", *check.command])
            verdicts.append(verdict(check, native, confined))
            print(f"{check.name:30} {verdicts[-1]:8} {times(native.seconds, confined.seconds):22} "
                  f"{times(native.step_seconds, confined.step_seconds)}", flush=True)
            if verdicts[-1] != "ok":
                print(f"    native: {native.answer}\n    confined: {confined.answer}")
                for line in confined.errors.splitlines()[-8:]:
                    print(f"    {line}")
        missing = lacking(log)
    print("\nRequests that the tables lack or forbid:" + "".join(f"\n  {one}" for one in missing)
          if missing else "\nThe tables had every request.")
    return 0 if "ok" in verdicts and "FAILED" not in verdicts else 1


if __name__ == "__main__":
    sys.exit(main())
