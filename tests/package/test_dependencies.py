"""test_dependencies.py FOLDER: the dependencies of the .deb and the .rpm there are true.

What the files need is read from the files themselves. dpkg and rpm then judge the packages against
made-up databases, and install nothing.
"""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

FOLDER = Path(sys.argv.pop(1))
DEBIAN_OWNERS = {"libc.so.6": "libc6", "libpam.so.0": "libpam0g", "ld-linux-x86-64.so.2": "libc6",
                 "ld-linux-aarch64.so.1": "libc6", "libm.so.6": "libc6",
                 "libgcc_s.so.1": "libgcc-s1", "libssl.so.3": "libssl3",
                 "libcrypto.so.3": "libssl3"}


def attempt(*words, **options):
    return subprocess.run([str(word) for word in words], text=True, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT, **options)


def output(*words, **options):
    done = attempt(*words, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def newest(pattern):
    return max(FOLDER.glob(pattern), key=lambda path: path.stat().st_mtime)


class Dependencies(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.deb, cls.rpm = newest("rdmashim_*.deb"), newest("rdmashim-*.rpm")
        cls.work = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.tree = cls.work / "tree"
        output("dpkg-deb", "-x", cls.deb, cls.tree)
        cls.needs = set()  # of (library, version)
        for path in cls.tree.rglob("*"):
            if path.is_file() and path.read_bytes().startswith(b"\x7fELF"):
                headers = output("objdump", "-p", path)
                cls.needs.update((name, "") for name in re.findall(r"NEEDED +(\S+)", headers))
                for name, lines in re.findall(r"required from (\S+):\n((?: +0x.*\n)+)", headers):
                    cls.needs.update((name, line.split()[-1]) for line in lines.splitlines())

        plugin = cls.tree / "usr/lib/rdmashim/spank_rdmashim.so"
        symbols = output("nm", "-D", plugin)
        start = int(re.search(r"^(\w+) .* plugin_version$", symbols, re.M)[1], 16)
        dump = output("objdump", "-s", f"--start-address={start}", f"--stop-address={start + 4}",
                      "-j", ".rodata", plugin)
        _, month, year, _ = bytes.fromhex(dump.splitlines()[-1].split()[1])
        # Each of Slurm's versions, and whether it loads the plug-in.
        cls.slurms = {f"{year}.{month:02}.0": True, f"{year}.{month:02}.11": True,
                      f"{year - 1}.11.9": False, f"{year}.{month + 1:02}.0": False,
                      f"{year + 1}.02.1": False}

    def test_both_have_the_same_files(self):
        listed = output("rpm", "--dbpath", self.work / "empty", "-qp", "--qf",
                        "[%{FILEMODES:perms} %{FILENAMES}\n]", self.rpm)
        in_rpm = {line.split()[1].removesuffix(".gz") for line in listed.splitlines()
                  if line[0] != "d"}
        self.assertEqual(in_rpm, {f"/{path.relative_to(self.tree)}" for path in self.tree.rglob("*")
                                  if not path.is_dir()})
        folders = [line.split()[1] for line in listed.splitlines() if line[0] == "d"]
        self.assertEqual([name for name in folders if "/rdmashim" not in name], [])

    def test_the_deb_depends_on_each_library_and_on_the_newest_glibc_that_a_file_needs(self):
        depends = dict(re.findall(r"([\w.+-]+) \(>= ([^)]+)\)",
                                  output("dpkg-deb", "-f", self.deb, "Depends")))
        self.assertEqual({name.removesuffix("t64") for name in depends},
                         {DEBIAN_OWNERS[name] for name, _ in self.needs})
        self.assertIn("libpam0g", depends)
        glibcs = [int(found[1]) for _, version in self.needs
                  if (found := re.match(r"GLIBC_2\.(\d+)", version))]
        self.assertEqual(depends["libc6"], f"2.{max(glibcs)}")

    def test_built_on_debian_12_it_needs_nothing_newer_than_rhel_9_has(self):
        if os.confstr("CS_GNU_LIBC_VERSION") != "glibc 2.36":
            self.skipTest("this is not Debian 12")
        newest = {"GLIBC": (2, 34), "OPENSSL": (3, 0, 0), "GCC": (7, 0, 0), "LIBPAM": (1, 0)}
        self.assertIn(("libssl.so.3", "OPENSSL_3.0.0"), self.needs)
        for library, version in self.needs:
            family, _, number = version.partition("_")
            if number[:1].isdigit():
                self.assertLessEqual(tuple(map(int, number.split("."))), newest[family], library)

    def test_the_rpm_requires_each_library_and_version_that_a_file_needs(self):
        requires = output("rpm", "--dbpath", self.work / "empty", "-qp", "--requires", self.rpm)
        self.assertIn(("libpam.so.0", ""), self.needs)
        self.assertEqual({line for line in requires.split() if ".so" in line},
                         {f"{name}({version})(64bit)" for name, version in self.needs})
        # The examples' interpreters are no concern of a node's.
        self.assertEqual(set(re.findall(r"^/\S+", requires, re.M)), {"/bin/sh"})

    def test_dpkg_installs_it_only_beside_the_slurm_that_loads_the_plugin(self):
        for name in ("slurmd", "slurm-client", "slurm-smd"):
            for version, loads in self.slurms.items():
                database = Path(tempfile.mkdtemp(dir=self.work))
                (database / "status").write_text(
                    f"Package: {name}\nStatus: install ok installed\nVersion: {version}-1\n"
                    "Architecture: all\nMaintainer: none\nDescription: none\n")
                done = attempt("dpkg", "--no-act", "--force-not-root", f"--admindir={database}",
                               "--log=/dev/null", "--unpack", self.deb)
                self.assertEqual(f"breaks {name}" not in done.stdout, loads, done.stdout)
                self.assertEqual(done.returncode == 0, loads, done.stdout)

    def test_rpm_installs_it_only_beside_the_slurm_that_loads_the_plugin(self):
        for version, loads in self.slurms.items():
            top = Path(tempfile.mkdtemp(dir=self.work))
            (top / "spec").write_text(f"Name: slurm\nVersion: {version}\nRelease: 1\n"
                                      "Summary: none\nLicense: none\n%description\n%files\n")
            output("rpmbuild", "-bb", "--dbpath", top / "db", "-D", f"_topdir {top}", top / "spec")
            said = attempt("rpm", "--dbpath", top / "db", "-i", "--test", *top.rglob("*.rpm"),
                           self.rpm).stdout
            self.assertIn("is needed by rdmashim", said)  # the database has no glibc
            self.assertEqual("conflicts with rdmashim" not in said, loads, said)


if __name__ == "__main__":
    unittest.main()
