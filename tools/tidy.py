#!/usr/bin/env python3
"""tidy.py BUILD [--each]: runs clang-tidy on all that a configured build folder compiles.

Most of a file's time goes on library headers, so the files of a target are checked as one unit.
With --each they are checked one by one, which takes twice as long. It also shows a missing include
or an unused using-declaration, which a neighbour would hide.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The analyser follows paths in included sources only if the including file has such a name.
UNIT_NAME = "UnifiedSource"


def units(build: Path, each: bool) -> dict[Path, list[str]]:
    """Each file to check, with the compiler's flags for it."""
    found: dict[Path, list[str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        flags = shlex.split(entry["command"])[1:-4]  # less the compiler, and -o OBJECT -c SOURCE
        if file.parent.name != "Unity":
            found[file] = flags
            continue
        members = re.findall(r'#include "(.*)"', file.read_text())
        if each:
            found.update({Path(member): flags for member in members})
            continue
        unit = file.with_name(f"{UNIT_NAME}.cc")
        unit.write_text("".join(f'#include "{one}"  // NOLINT(*-include)\n' for one in members))
        found[unit] = flags
    return found


def check(file: Path, flags: list[str]) -> bool:
    # A unit lies in the build folder, from where clang-tidy finds only the top folder's settings.
    of_tests = UNIT_NAME in file.name and f'"{ROOT}/tests/' in file.read_text()
    settings = [f"--config-file={ROOT}/tests/.clang-tidy"] if of_tests else []
    done = subprocess.run(["clang-tidy-22", "--quiet", *settings, file, "--", *flags],
                          capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def main() -> int:
    work = units(Path(sys.argv[1]).resolve(), "--each" in sys.argv[2:])
    # The units first, so that no core is left with a long one at the end.
    files = sorted(work, key=lambda file: UNIT_NAME not in file.name)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, files, [work[file] for file in files]))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files and units are clean")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
