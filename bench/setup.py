#!/usr/bin/env python3
"""Times what a job's ranks do as they start, natively and confined, and reports the ratios.

It runs in a guest with one core, whose clock counts a nanosecond for each instruction. The sleeps
in firmware are modelled by the stand-in NIC, and are not taken from a real one. It exits 1 if a
target is missed.
"""

from __future__ import annotations

import argparse
import fnmatch
import functools
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import setup_report as report
from perftest import program_path
from results import BenchError, Results, load_baseline, paired_rounds, publish

ROOT = Path(__file__).resolve().parent.parent
GUEST_CPU = "-accel tcg -smp 1 -icount shift=0,sleep=off"
DELAY = Path("/sys/module/standin_nic/parameters/command_delay_us")
POLICY = Path("/run/setup.toml")
QUOTAS = 'limits = {contexts = 16, pds = 16, cqs = 16, qps = 4096, pinned_memory = "1 GiB"}'
LOG = '[audit]\nfile = "/run/setup.jsonl"'
SETTINGS = 'set = {gid = "auto", traffic_class = 106, service_level = 3}'
PINNED = 'limits.pinned_memory = "64 MiB"'


class Case(NamedTuple):
    name: str
    work: str
    ranks: int
    each: int
    delay_us: int = 0
    rules: str = ""
    target: float | None = None
    where: str = "standin0"
    # With this the case adds [rdma.set] to its rules, and is compared with those rules alone.
    settings: str = ""


def all_cases() -> list[Case]:
    targets = {(8, 300): 1.25, (32, 1000): 1.25}
    return [
        *(Case(f"modify_qp, ranks: {ranks}, sleeps: {delay} µs", "modify", ranks, 200, delay,
               target=targets.get((ranks, delay)))
          for delay in (300, 1000) for ranks in (1, 2, 4, 8, 16, 32)),
        Case("all-to-all", "all-to-all", 8, 512, 300,
             f'peers = ["self", "lid:1-48"]\n{QUOTAS}', 1.3),
        Case("all-to-all, with self as the only peer", "all-to-all", 8, 512, 300,
             f'peers = ["self"]\n{QUOTAS}'),
        Case("all-to-all, with a log", "all-to-all", 8, 512, 300,
             f'peers = ["self", "lid:1-48"]\n{QUOTAS}\n{LOG}'),
        Case("rdma_cm on Soft-RoCE", "cm", 2, 1000, target=1.5, where="192.0.2.1"),
        Case("rdma_cm on Soft-RoCE, with peer rules", "cm", 2, 1000, where="192.0.2.1",
             rules='peers = ["192.0.2.0/24"]'),
        Case("rdma_cm on Soft-RoCE, with a log", "cm", 2, 1000, where="192.0.2.1", rules=LOG),
        Case("rdma.set against none: all-to-all", "all-to-all", 8, 512, 300,
             f'peers = ["self", "lid:1-48"]\n{QUOTAS}', 1.05, settings=SETTINGS),
        Case("rdma.set against none: all-to-all on Soft-RoCE", "all-to-all", 8, 512,
             target=1.05, where="rxe0", settings=SETTINGS),
        Case("rdma.set against none: rdma_cm on Soft-RoCE", "cm", 2, 1000, target=1.05,
             where="192.0.2.1", settings=SETTINGS),
        Case("registering", "register", 8, 200, 0, PINNED, 1.5),
        Case("registering, sleeps: 300 µs", "register", 8, 200, 300, PINNED, 1.5),
    ]


def measure(case: Case, side: str, args: argparse.Namespace) -> float:
    DELAY.write_text(str(case.delay_us))
    is_confined = side == "confined"
    POLICY.write_text(f"[rdma]\n{case.rules}\n{case.settings if is_confined else ''}\n")
    launcher = [args.rdmashim, "run", f"--policy={POLICY}", "--"]
    prefix = launcher if is_confined or case.settings else []
    done = subprocess.run([*prefix, args.program, case.work, case.where, str(case.ranks),
                           str(case.each)], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"'{case.name}' failed on the {side} side:\n{done.stderr}")
    return float(done.stdout)


def run_here(cases: list[Case], args: argparse.Namespace) -> Results:
    subprocess.run(["insmod", "/run/standin/standin_nic.ko"], check=True)
    rows = [{**case._asdict(), "metric": "seconds",
             **paired_rounds(f"[{number}/{len(cases)}] {case.name}", args.rounds,
                             functools.partial(measure, case, args=args))}
            for number, case in enumerate(cases, 1)]
    return {"version": report.VERSION, "clock": "counted instructions", "rounds": args.rounds,
            "machine": f"An emulated guest with one core and Linux {platform.release()}",
            "sleeps": "modelled", "cases": rows}


def run_in_guest(args: argparse.Namespace) -> Results:
    command = [sys.executable, str(ROOT / "tests/vm/guest.py"), "run", "/usr/bin/python3", "-B",
               __file__, "--print-json", f"--rounds={args.rounds}", f"--rdmashim={args.rdmashim}",
               f"--program={args.program}", *(f"--cases={one}" for one in args.cases or [])]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False,
                          env={**os.environ, "RDMASHIM_VM_CPU": GUEST_CPU})
    if done.returncode != 0:
        raise BenchError("the run in the guest failed")
    results: Results = json.loads(done.stdout)
    return results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench setup", description=__doc__)
    add = parser.add_argument
    add("--cases", action="append", metavar="GLOB", help="such as 'modify*'; may be repeated")
    add("--rounds", type=int, default=3)
    add("--baseline", type=Path, help="exit 1 if slower than in this earlier .json")
    add("--out", type=Path, default=ROOT / "build/bench-results", help="the folder for the reports")
    add("--rdmashim", type=program_path, default=str(ROOT / "build/rdmashim"))
    add("--program", type=program_path, default=str(ROOT / "build/setup"),
        help=argparse.SUPPRESS)
    add("--print-json", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("an interval needs --rounds of at least 2")
    return args


def main() -> int:
    args = parse_arguments()
    cases = [case for case in all_cases()
             if any(fnmatch.fnmatchcase(case.name, pattern) for pattern in args.cases or ["*"])]
    if not cases:
        raise BenchError("no case matches; their names are:\n" +
                         "\n".join(case.name for case in all_cases()))
    if args.print_json:
        print(json.dumps(run_here(cases, args)))
        return 0
    baseline = load_baseline(args.baseline, report.VERSION, report.table) if args.baseline else None
    results = run_in_guest(args)
    slower = publish(results, report.table(results), report.plot(results), args.out / "setup",
                     baseline)
    return int(slower or any(map(report.misses, results["cases"])))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchError, OSError) as failure:
        print(f"\nbench: {failure}", file=sys.stderr)
        sys.exit(2)
