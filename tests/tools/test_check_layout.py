"""The check of includes passes the tree as it is, and catches each kind of fault."""

import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def check(root):
    return subprocess.run([sys.executable, ROOT / "tools/check_layout.py", root], text=True,
                          capture_output=True)


class Layout(unittest.TestCase):
    def test_the_tree_follows_the_table(self):
        done = check(ROOT)
        self.assertEqual((done.returncode, done.stdout), (0, ""))

    def test_each_fault_is_named(self):
        for file, header, message in (
                ("base/new.cc", '"policy/policy.h"', "base/ may not use policy/policy.h"),
                ("grant/new.h", "<broker/state/sandbox.h>", "grant/ may not use"),
                ("host/new.cc", '"../broker/sandbox.h"', "host/ may not use"),
                ("broker/notify/new.cc", '"broker/state/sandbox.h"', "broker/notify/ may not use"),
                ("libshim/new.cc", '"policy/policy.h"', "is not ALLOCATION_FREE"),
                ("base/spawn.cc", '"absl/status/status.h"', "is not ALLOCATION_FREE"),
                ("misc/new.cc", "<array>", "its folder has no row")):
            with self.subTest(file), tempfile.TemporaryDirectory() as top:
                shutil.copytree(ROOT / "cmake", f"{top}/cmake")
                for path, text in (("broker/state/sandbox.h", ""), (file, f"#include {header}\n")):
                    Path(top, path).parent.mkdir(parents=True, exist_ok=True)
                    Path(top, path).write_text(text)
                done = check(top)
                self.assertEqual(done.returncode, 1)
                self.assertIn(message, done.stdout)


unittest.main()
