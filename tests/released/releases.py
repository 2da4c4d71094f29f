"""The folders that record.py has written, one for each release."""

import json
import unittest
from pathlib import Path

import facts

HERE = Path(__file__).resolve().parent


def all_releases():
    folders = sorted(file.parent for file in HERE.glob("*/commit.txt"))
    if not folders:
        raise FileNotFoundError(f"no release is recorded in {HERE}")
    return folders


def commit_of(release):
    return load(release / "commit.txt").strip()


def parse(name, text):
    return json.loads(text) if name.endswith(".json") else text


def load(path):
    return parse(path.name, path.read_text(encoding="utf-8"))


class ReleaseTest(unittest.TestCase):
    def assert_keeps(self, read, released, current):
        lost = facts.lost(read, released, current)
        if lost:
            self.fail("\n  ".join(["the release had these, and this build does not:", *lost]))
