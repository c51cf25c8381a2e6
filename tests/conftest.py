import os

import pytest
from hypothesis import settings

from nopal.engine.native import kernel_sets
from nopal.engine.price import StepCost

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_report_header():
    return f"nopal kernel sets: {', '.join(kernel_sets())}"


@pytest.fixture(params=os.environ.get("NOPAL_TEST_ISAS", "").split() or list(kernel_sets()))
def isa(request, monkeypatch):
    """Each kernel set that this CPU runs, or those in NOPAL_TEST_ISAS, which it then must run."""
    monkeypatch.setenv("NOPAL_ISA", request.param)
    return request.param


@pytest.fixture(autouse=True)
def untimed_steps(monkeypatch):
    """What is drafted, and how many steps C takes in a row, would follow the machine's load.

    Here guesses cost nothing and steps are quick. Gives the method that learns from real times.
    """
    record = StepCost.record
    monkeypatch.setattr(StepCost, "record", lambda self, *_: setattr(self, "last", 1e-4))
    return record
