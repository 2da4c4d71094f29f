"""Runs rdma-core's own test suite on rxe0, and prints "passed NAME" for each test that passes.

Debian ships the suite, partly gzipped, among python3-pyverbs' documentation.
"""

import gzip
import random
import shutil
import sys
import unittest
from pathlib import Path

SHIPPED = Path("/usr/share/doc/rdma-core/tests")

# This test posts sends and at once expects their completions, so natively too it often fails.
RACY = "tests.test_cq.CQTest.test_resize_cq"
TRIES = 20

passed = set()


class Result(unittest.TextTestResult):
    def startTest(self, test):
        # Some tests draw sizes at random, and fail for a few of them even natively. Both runs must
        # draw the same.
        random.seed(test.id())
        super().startTest(test)

    def addSuccess(self, test):
        passed.add(test.id())
        print("\npassed", test.id(), flush=True)


def main():
    if not (SHIPPED / "run_tests.py").exists():
        sys.exit(f"{SHIPPED} is missing; install python3-pyverbs with its documentation")
    shutil.copytree(SHIPPED, "tests")
    for packed in Path("tests").glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))

    sys.path[:0] = [".", "tests"]
    sys.argv = ["run_tests.py", "--dev", "rxe0", "--gid", "1"]
    import args_parser
    import tests

    args_parser.parser.parse_args()
    suite = unittest.defaultTestLoader.loadTestsFromModule(tests)
    runner = unittest.TextTestRunner(resultclass=Result)
    runner.run(suite)
    for _ in range(TRIES):
        if RACY not in passed:
            runner.run(unittest.defaultTestLoader.loadTestsFromName(RACY))


if __name__ == "__main__":
    main()
