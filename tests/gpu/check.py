#!/usr/bin/env python3
"""Runs real GPU work natively, in audit mode, confined and under gpu.strict, and compares.

It needs an NVIDIA GPU, Python 3.8 and the built files; no root, network, NIC or CUDA toolkit.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Callable, NamedTuple

HERE = Path(__file__).resolve().parent
RESULTS_VERSION = 1
SECONDS_FOR_ALL = 450
SECONDS_FOR_ONE_RUN = 90
TIMED_OUT = 124
# The rules that refuse a request for want of a row.
LACKING = ("protocol", "gpu.extra_controls", "gpu.extra_classes")
# In the report of `nvidia-smi -q`. They include other users', which come and go.
PROCESSES = r"(?m)^    Processes.*\n(?: {8}.*\n)*"


class Run(NamedTuple):
    status: int
    answer: str  # what must be the same in every run
    start_seconds: float
    step_seconds: float | None


class Check(NamedTuple):
    title: str
    command: list[str]
    dmabuf: bool = True
    confined_answer: str | None = None  # if it must differ from the native one
    steady: Callable[[str], str] = str  # leaves out what differs from one run to the next


def known_fields(report: str) -> str:
    """Readings change by the second. A query that is refused turns into N/A or an error."""
    fields = re.findall(r"^ *(\S.*?) +: (.*)$", re.sub(PROCESSES, "", report), re.MULTILINE)
    unknown = [name for name, value in fields if re.search("N/A|Error|Not Supported", value)]
    return f"{len(fields)} fields, of which these are unknown: {', '.join(unknown)}"


def workload(name: str) -> list[str]:
    return [sys.executable, str(HERE / "workloads.py"), name]


# Those that tell most for their time come first.
CHECKS = {
    "driver": Check("The driver, without libcuda", workload("driver")),
    "device": Check("CUDA kernel, device memory", workload("device")),
    "nvidia-smi": Check("nvidia-smi",
                        ["nvidia-smi", "--query-gpu=name,uuid,memory.total", "--format=csv"]),
    "health": Check("nvidia-smi -q", ["nvidia-smi", "-q"], steady=known_fields),
    "topology": Check("nvidia-smi topo -m", ["nvidia-smi", "topo", "-m"]),
    "dmabuf": Check("dma-buf export, allowed", workload("dmabuf")),
    "dmabuf-off": Check("dma-buf export, refused", workload("dmabuf"), False,
                        "unsupported, not exported"),
    "pinned": Check("CUDA kernel, pinned memory", workload("pinned")),
    "managed": Check("CUDA kernel, managed memory", workload("managed")),
    "ipc": Check("Memory of another process", workload("ipc")),
    "train": Check("PyTorch training step", workload("train")),
    "allreduce": Check("NCCL allreduce, one rank", workload("allreduce")),
}


class Runner:
    """Keeps the output of each run in a folder, and ends each in time."""

    def __init__(self, rdmashim: Path, folder: Path, seconds: float, accept: list[str]) -> None:
        self.rdmashim = str(rdmashim.resolve())
        self.folder = folder
        self.deadline = time.monotonic() + seconds
        self.accept = accept

    def seconds_left(self) -> float:
        return max(0, self.deadline - time.monotonic())

    def text(self, name: str) -> str:
        return (self.folder / name).read_text(errors="replace")

    def run(self, name: str, command: list[str], steady: Callable[[str], str] = str) -> Run:
        start = time.monotonic()
        with open(self.folder / f"{name}.out", "wb") as out, \
                open(self.folder / f"{name}.err", "wb") as err:
            try:
                child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err,
                                         start_new_session=True)
            except FileNotFoundError:
                return Run(127, f"{command[0]} is not installed", 0, None)
        try:
            status = child.wait(min(SECONDS_FOR_ONE_RUN, self.seconds_left()))
        except subprocess.TimeoutExpired:
            return Run(TIMED_OUT, "timed out", time.monotonic() - start, None)
        finally:
            # It is not waited for, as a process that is stuck in the driver does not die.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        lines = steady(self.text(f"{name}.out")).strip().splitlines()
        for line in lines:
            if line.startswith('{"answer"'):
                report = json.loads(line)
                return Run(status, report["answer"], report["start"], report["step"])
        return Run(status, "; ".join(lines), time.monotonic() - start, None)

    def confined(self, name: str, check: Check, mode: str) -> Run:
        name = f"{name}.{mode}"
        policy = self.folder / f"{name}.toml"
        log = json.dumps(f"{self.folder / name}.jsonl", ensure_ascii=False)
        record = "all" if mode == "audit" else "refusals"
        policy.write_text(f'mode = "{"audit" if mode == "audit" else "enforce"}"\n'
                          f"accept = {json.dumps(self.accept)}\n"
                          f'audit = {{file = {log}, record = "{record}"}}\n'
                          f"[gpu]\ndmabuf = {json.dumps(check.dmabuf)}\n"
                          f"strict = {json.dumps(mode == 'strict')}\n"
                          "extra_controls = []\nextra_classes = []\n")
        return self.run(name, [self.rdmashim, "run", "--policy", str(policy), "--", *check.command],
                        check.steady)

    def accept_what_the_host_lacks(self) -> None:
        """Nothing here needs confining, and a run that stops at its start shows nothing."""
        self.run("doctor", [self.rdmashim, "doctor", "--json"])
        for found in json.loads(self.text("doctor.out") or "{}").get("checks", []):
            if found["state"] != "ok":
                print(f"{found['name']}: {found['text']}")
            if found["state"] == "fail" and found["name"] in ("hidden_nodes", "nvidia_driver"):
                print(f"    The runs accept \"{found['name']}\".")
                self.accept.append(found["name"])

    def compare(self, name: str, check: Check) -> dict[str, Run]:
        runs = {"native": self.run(f"{name}.native", check.command, check.steady)}
        if runs["native"].status == 0:
            for mode in ("audit", "enforce", "strict"):
                runs[mode] = self.confined(name, check, mode)
            # The first run warmed the caches for the others, so its times are not comparable.
            runs["native_again"] = self.run(f"{name}.native_again", check.command, check.steady)
        return runs


def verdict(check: Check, runs: dict[str, Run], seconds_left: float) -> str:
    native = runs["native"]
    if seconds_left == 0 and any(run.status == TIMED_OUT for run in runs.values()):
        return "no time"
    if native.status != 0:
        return "not run"
    confined = check.confined_answer or native.answer
    expected = {"audit": native.answer, "enforce": confined, "strict": confined}
    if any(runs[mode][:2] != (0, answer) for mode, answer in expected.items()):
        return "FAILED"
    # Where the GPU cannot export at all, neither result says anything of the shim.
    return "not run" if "not exported" in native.answer else "ok"


def times(seconds: list[float | None]) -> str:
    return " / ".join("-" if one is None else f"{one * 1000:.2f}" for one in seconds)


def lacking(folder: Path, name: str) -> list[str]:
    # A run that was killed may have left half a line.
    records = [json.loads(line) for log in folder.glob(f"{name}.*.jsonl")
               for line in log.read_text().split("\n")[:-1]]
    return sorted({f"{one['command']} {json.dumps(one['arguments'])}, under {one['rule']}"
                   for one in records if one.get("rule") in LACKING})


def perform(runner: Runner, name: str) -> tuple[str, list[str]]:
    check = CHECKS[name]
    runs = runner.compare(name, check)
    result = verdict(check, runs, runner.seconds_left())
    missing = lacking(runner.folder, name)
    with open(runner.folder / "results.jsonl", "a") as results:
        print(json.dumps({"version": RESULTS_VERSION, "check": name, "result": result,
                          "accept": runner.accept, "lacking": missing,
                          "runs": {mode: run._asdict() for mode, run in runs.items()}}),
              file=results)
    timed = [runs[mode] for mode in ("native_again", "enforce", "strict") if mode in runs]
    print(f"{check.title:30} {result:8} {times([run.start_seconds for run in timed]):30} "
          f"{times([run.step_seconds for run in timed])}")
    for mode, run in runs.items() if result != "ok" else ():
        print(f"    {mode}: status {run.status}, {run.answer}",
              *runner.text(f"{name}.{mode}.err").splitlines()[-4:], sep="\n        ")
    sys.stdout.flush()
    return result, missing


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev gpu-check", description=__doc__)
    parser.add_argument("rdmashim", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, metavar="DIR",
                        help="keep the results and logs in a new folder below this one")
    parser.add_argument("--only", action="append", choices=CHECKS, metavar="CHECK",
                        help="run only this one of: " + ", ".join(CHECKS))
    parser.add_argument("--seconds", type=float, default=SECONDS_FOR_ALL,
                        help="the time for all checks together; by default %(default)s")
    parser.add_argument("--accept", action="append", default=[], metavar="NAME",
                        help="a guarantee to do without, as in a policy's `accept`")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    if not Path("/dev/nvidiactl").exists():
        print("gpu-check: this machine has no NVIDIA GPU; run it on one that has", file=sys.stderr)
        return 2
    try:
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="gpu-check-", dir=args.out)).resolve()
    except OSError as error:
        print(f"gpu-check: {error}; give --out a folder that you can write", file=sys.stderr)
        return 2
    folder.chmod(0o755)
    print(f"The results and logs go to {folder}.")
    runner = Runner(args.rdmashim, folder, args.seconds, args.accept)
    runner.accept_what_the_host_lacks()

    print(f"\n{'':30} {'result':8} {'start-up, ms':30} step, ms\n"
          f"{'':39} (native / confined / strict)", flush=True)
    outcomes = [perform(runner, name) for name in CHECKS if not args.only or name in args.only]
    results = {result for result, _ in outcomes}
    missing = sorted({line for _, lines in outcomes for line in lines})
    print("\nRequests that the tables lack or forbid:" + "".join(f"\n  {one}" for one in missing)
          if missing else "\nThe tables had every request that was made.")
    return 0 if "ok" in results and results <= {"ok", "not run"} else 1


if __name__ == "__main__":
    sys.exit(main())
