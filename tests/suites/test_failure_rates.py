"""The comparison of native and confined runs, on made-up rates."""

import unittest

from failure_rates import chance_of_so_many, regressions


def compare(native_rate, confined_rate, passed_confined=False, unsteady=()):
    def repeat(name, confined, times):
        return round(times * (confined_rate if confined else native_rate))

    return regressions({"a": True, "b": False}, {"a": passed_confined}, repeat, unsteady)


class FailureRates(unittest.TestCase):
    def test_a_fault_that_shows_one_time_in_five_is_a_regression(self):
        self.assertEqual(compare(0, 0.2), ["a"])
        self.assertEqual(compare(0, 0.2, passed_confined=True, unsteady=["a"]), ["a"])

    def test_so_is_one_that_never_shows_again(self):
        self.assertEqual(compare(0, 0), ["a"])

    def test_a_test_that_is_unsteady_natively_is_judged_by_its_rates(self):
        self.assertEqual(compare(0.2, 0.3), [])
        self.assertEqual(compare(0.2, 0.8), ["a"])

    def test_one_that_passes_on_both_sides_is_not_repeated(self):
        self.assertEqual(compare(0, 1, passed_confined=True), [])

    def test_the_chance_is_fishers(self):
        self.assertAlmostEqual(chance_of_so_many(0, 4, 4), 1 / 70)
        self.assertAlmostEqual(chance_of_so_many(1, 3, 4), 17 / 70)


unittest.main()
