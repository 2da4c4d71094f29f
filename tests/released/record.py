"""Records what a release writes, as a tar of its folder. It runs as root in a fresh guest:

    ./dev vm -- /usr/bin/python3 -B tests/released/record.py CHECKOUT | tar -xC tests/released

CHECKOUT is a clean checkout of the release, built in CHECKOUT/build. A release's folder is recorded
once. If a later build corrects a wrong result, change that value alone, and say why in the commit.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import live_jobs
import made_up_host
import sample_policies
import sample_scripts
from programs import FILES, Programs, benchmark_command, installed_paths

# Outputs name these, so they are the same on every machine. They are in the guest's memory.
PROGRAMS = Path("/opt/rdmashim")
SCRATCH = Path("/srv/job")


def dump(document):
    return json.dumps(document, indent=1) + "\n"


def write_policies(checkout):
    shutil.copytree(checkout / "examples/policies", "policies")
    for name, text in sample_policies.POLICIES.items():
        Path(f"policies/{name}.toml").write_bytes(text.encode())


def record_jobs(programs):
    with live_jobs.stand_ins():
        files = live_jobs.observe(programs)
        Path("audit.jsonl").write_text(files["audit.jsonl"])
        programs.output("rdmashim", "learn", "-o", "policies/learnt.toml", "--accept", "999", "--",
                        *live_jobs.WORKLOAD, "every-need")
        files["scripts/stand-in.json"] = dump(
            programs.outcomes(sample_scripts.STAND_IN_SCRIPTS, "."))
    files["scripts/guest.json"] = dump(programs.outcomes(sample_scripts.GUEST_SCRIPTS, "."))
    return files


def record_readings(programs):
    made_up_host.write_capture("capture")
    files = {"scripts/host.json": dump(programs.outcomes(sample_scripts.HOST_SCRIPTS, ".")),
             "topo.json": programs.output("rdmashim", "topo", "--sysfs-root", "capture", "--json")}
    for policy in Path("policies").iterdir():
        files[str(policy)] = policy.read_bytes().decode()
        files[f"replays/{policy.stem}.json"] = programs.replay(policy, "audit.jsonl")
    return files


def record_benchmark(programs, checkout):
    """For its format. Under emulation its figures are noise."""
    programs.output(*benchmark_command(checkout), "--device=rxe0", "--address=192.0.2.1",
                    "--cases=write bandwidth 64 KiB", "--cases=read latency 2 B", "--rounds=3",
                    "--out=results", "--rdmashim=rdmashim", "--", "-x", "1")
    return Path("results/wall.json").read_text()


def main(checkout):
    PROGRAMS.mkdir()
    for name in FILES:
        shutil.copy(checkout / "build" / name, PROGRAMS)
    programs = Programs(PROGRAMS)
    SCRATCH.mkdir()
    os.chdir(SCRATCH)
    live_jobs.prepare()
    write_policies(checkout)
    files = {
        **record_jobs(programs),
        **record_readings(programs),
        "benchmark.json": record_benchmark(programs, checkout),
        "help.json": dump(programs.helps(checkout)),
        "installed-paths.txt": installed_paths("cmake", checkout / "build", SCRATCH / "installed"),
        "commit.txt": programs.output("git", "-C", checkout, "rev-parse", "HEAD"),
    }
    folder = Path(programs.output("rdmashim", "--version").split()[1])
    for name, text in files.items():
        if str(checkout) in text:
            sys.exit(f"record: {name} names {checkout}")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        archive.add(folder)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
