"""This build keeps what needs no device of every release's interface.

Arguments: the folder of the built programs, the source folder, cmake, and the build folder.
"""

import json
import sys
import tempfile
import unittest
from pathlib import Path

import facts
import made_up_host
from programs import Programs, installed_paths
from releases import ReleaseTest, all_releases, load

PROGRAMS = Programs(sys.argv.pop(1))
SOURCE, CMAKE, BUILD = (sys.argv.pop(1) for _ in range(3))


class Interface(ReleaseTest):
    def scratch(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory()))

    def assert_all_keep(self, read, name, current):
        for release in all_releases():
            with self.subTest(release=release.name):
                self.assert_keeps(read, load(release / name), current)

    def test_subcommands_and_flags(self):
        self.assert_all_keep(facts.flags, "help.json", PROGRAMS.helps(SOURCE))

    def test_installed_paths(self):
        self.assert_all_keep(facts.lines, "installed-paths.txt",
                             installed_paths(CMAKE, BUILD, self.scratch()))

    def test_topo_report(self):
        capture = self.scratch()
        made_up_host.write_capture(capture)
        report = PROGRAMS.output("rdmashim", "topo", "--sysfs-root", capture, "--json")
        self.assert_all_keep(facts.topo_report, "topo.json", json.loads(report))

    def test_scripts_end_the_same_way(self):
        for release in all_releases():
            with self.subTest(release=release.name):
                folder = self.scratch()
                made_up_host.write_capture(folder / "capture")
                for name in ("policies", "audit.jsonl"):
                    (folder / name).symlink_to(release / name)
                released = load(release / "scripts/host.json")
                self.assert_keeps(facts.values, released, PROGRAMS.outcomes(released, folder))


unittest.main()
