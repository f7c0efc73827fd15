"""Leaves some cases of a test to `scripts/test --all`."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def quick_or_slow(cases, *quick):
    return [pytest.param(*each) if each in quick else slow(*each) for each in cases]
