"""test_lock_order.py COMPILER: misuse of base/mutex.h is caught, and right use is not.

Clang checks within a function, under the warnings that .clang-tidy turns on. The build's compiler
makes the programs for the check at run time.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMPILER = sys.argv.pop(1)
CLANG = "clang++-22"
PRELUDE = """
#include "base/keyed_mutex.h"
using namespace rdmashim;
Mutex<LockRank::kChanging> early;
KeyedMutex<LockRank::kQpHandle> keyed;
SharedMutex<LockRank::kClosingSessions> shared;
Mutex<LockRank::kWorkers> late, twin;
CondVar changed;
int data ABSL_GUARDED_BY(late);
void Change() ABSL_EXCLUSIVE_LOCKS_REQUIRED(late);
"""
RIGHT = ("{ MutexLock a(early); KeyedLock b(keyed, 1); MutexLock c(shared); c.unlock(); }"
         "{ MutexLock a(late); { MutexUnlock b(late); } ++data; }"
         "MutexLock a(early); MutexLock b(late); ++data;")


def compile_with(command, source):
    return subprocess.run([*command, "-std=c++20", f"-I{ROOT}", "-xc++", "-"],
                          input=PRELUDE + source, text=True, capture_output=True)


class LockOrder(unittest.TestCase):
    @unittest.skipUnless(shutil.which(CLANG), f"it needs {CLANG}")
    def test_clang_rejects_each_misuse_and_nothing_else(self):
        cases = (
            (RIGHT, None),
            ("MutexLock a(late); MutexLock b(early);", "must be acquired before"),
            ("MutexLock a(late); KeyedLock b(keyed, 1);", "must be acquired before"),
            ("KeyedLock a(keyed, 1); MutexLock b(early);", "must be acquired before"),
            ("MutexLock a(late); MutexLock b(twin);", "already held"),
            ("MutexLock a(twin); ++data;", "requires holding mutex 'late'"),
            ("MutexLock a(late); MutexUnlock b(late); ++data;", "requires holding mutex 'late'"),
            ("Change();", "requires holding mutex 'late'"),
            ("changed.Wait(late, [] { return true; });", "requires holding mutex 'late'"))
        flags = re.findall(r"-Wthread-safety[a-z-]*", (ROOT / ".clang-tidy").read_text())
        done = compile_with([CLANG, "-fsyntax-only", *flags], "".join(
            f'#line 1 "case{i}"\nvoid Case{i}() {{ {body} }}\n'
            for i, (body, _) in enumerate(cases)))
        self.assertEqual(done.returncode, 0, done.stderr)
        for i, (body, message) in enumerate(cases):
            with self.subTest(body):
                warnings = re.findall(rf"case{i}:.* warning: (.*)", done.stderr)
                if message:
                    self.assertIn(message, "".join(warnings))
                else:
                    self.assertEqual(warnings, [])

    def test_a_checking_build_aborts_at_an_inversion(self):
        cases = (RIGHT,
                 "MutexLock a(late); MutexLock b(early);",
                 "MutexLock a(late); MutexLock b(twin);",
                 "std::shared_lock a(shared); KeyedLock b(keyed, 1);",
                 "KeyedLock a(keyed, 1); KeyedLock b(keyed, 2);",
                 "MutexLock a(early); MutexLock b(late); changed.WaitFor(early, {});")
        source = "int main(int, char** argv) {%s}" % "".join(
            f"if (atoi(argv[1]) == {i}) {{ {body} }}" for i, body in enumerate(cases))
        for checks in (True, False):
            with tempfile.TemporaryDirectory() as folder:
                flags = ["-DRDMASHIM_CHECK_LOCK_ORDER"] if checks else []
                done = compile_with([COMPILER, "-o", f"{folder}/run", *flags], source)
                self.assertEqual(done.returncode, 0, done.stderr)
                for i, body in enumerate(cases):
                    with self.subTest(body, checks=checks):
                        done = subprocess.run([f"{folder}/run", str(i)], cwd=folder, text=True,
                                              capture_output=True)
                        aborts = checks and body != RIGHT
                        self.assertEqual((done.returncode != 0, "see LockRank" in done.stderr),
                                         (aborts, aborts))


unittest.main()
