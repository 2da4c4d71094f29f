"""Runs one build's programs by their bare names, as a user's script would."""

import os
import re
import subprocess
import sys
from pathlib import Path

FILES = ("rdmashim", "rdmashim-runtime", "librdmashim.so")
PATIENCE_SECONDS = 120


class Programs:
    def __init__(self, folder):
        folder = Path(folder).resolve()
        for name in FILES:
            # Otherwise an installed copy might stand in for it.
            if not (folder / name).is_file():
                raise FileNotFoundError(f"{folder} has no {name}; build it first")
        self.environment = {"PATH": f"{folder}:/usr/sbin:/usr/bin:/sbin:/bin",
                            "SHIM": str(folder / "librdmashim.so")}

    def run(self, *words, cwd=None):
        return subprocess.run(words, cwd=cwd, env=self.environment, stdin=subprocess.DEVNULL,
                              capture_output=True, text=True, timeout=PATIENCE_SECONDS)

    def output(self, *words, cwd=None, statuses=(0,)):
        done = self.run(*words, cwd=cwd)
        if done.returncode not in statuses:
            raise AssertionError(f"{words} exited {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def outcomes(self, scripts, cwd):
        """The exit status and the output of each line of shell."""
        runs = {script: self.run("sh", "-c", script, cwd=cwd) for script in scripts}
        return {script: {"status": done.returncode, "output": done.stdout}
                for script, done in runs.items()}

    def replay(self, policy, log):
        return self.output("rdmashim", "check", policy, "--against", log, "--json", statuses=(0, 1))

    def helps(self, source):
        top = self.output("rdmashim", "--help")
        found = {"rdmashim": top}
        for name in re.findall(r"(?m)^  ([a-z][\w-]*) ", top.lower().partition("subcommands:")[2]):
            found[f"rdmashim {name}"] = self.output("rdmashim", name, "--help")
        found["./dev bench"] = self.output(*benchmark_command(source), "--help")
        return found


def benchmark_command(source):
    return [sys.executable, "-B", Path(source) / "bench/perftest.py"]


def installed_paths(cmake, build, destination):
    """One a line, below the prefix. A program has a second line, which says that it is one."""
    subprocess.run([cmake, "--install", build, "--prefix", "/prefix"], check=True,
                   env={**os.environ, "DESTDIR": str(destination)}, stdout=subprocess.DEVNULL)
    prefix = Path(destination) / "prefix"
    text = ""
    for path in sorted(filter(Path.is_file, prefix.rglob("*"))):
        text += f"{path.relative_to(prefix)}\n"
        if path.stat().st_mode & 0o100:
            text += f"{path.relative_to(prefix)} is executable\n"
    return text
