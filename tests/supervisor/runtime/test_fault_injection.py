from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from supervisor.runtime import fault_injection
from supervisor.runtime.fault_injection import SLOW_S, Faults
from supervisor.runtime.work_thread import WorkThread
from supervisor.tree.spec import Timeouts


class Slowed:
    """A thread that suffers `slow`, on a clock of its own."""

    def __init__(self, monkeypatch):
        self.now_s = self.cpu_s = 0.0
        clock = SimpleNamespace(
            monotonic=lambda: self.now_s, thread_time=lambda: self.cpu_s, sleep=self.wait
        )
        monkeypatch.setattr(fault_injection, "time", clock)
        self.faults = Faults()
        self.faults.arm("slow")
        self.faults.begin_work()

    def wait(self, seconds):
        self.now_s += seconds

    def added_s(self, cpu_s=0.0, waiting_s=0.0):
        """To one piece of work."""
        self.cpu_s += cpu_s
        self.wait(cpu_s + waiting_s)
        ended_s = self.now_s
        self.faults.trigger()
        return self.now_s - ended_s


@pytest.fixture
def slowed(monkeypatch):
    return Slowed(monkeypatch)


def test_slow_work_takes_ten_times_as_long_on_the_cpu_or_on_a_device(slowed):
    assert slowed.added_s(cpu_s=0.05) == pytest.approx(0.45)
    assert slowed.added_s(cpu_s=1) == pytest.approx(9)
    assert slowed.added_s(waiting_s=0.05) == pytest.approx(0.45)


def test_time_in_which_a_slow_actor_was_kept_from_running_does_not_grow_into_a_stall(slowed):
    assert slowed.added_s(cpu_s=0.05, waiting_s=1.5) < Timeouts().stall_timeout_s / 2


def test_slowness_ends_by_itself(slowed):
    slowed.wait(SLOW_S + 1)
    slowed.faults.begin_work()
    assert slowed.added_s(cpu_s=0.05) == 0


async def test_a_job_of_the_actors_own_leaves_an_armed_fault_for_the_next_request():
    faults = Faults()
    worker = WorkThread("model", MagicMock(), faults, 3)
    faults.arm("slow")
    await worker.run_own(lambda: worker.tick("layer 0"), "a check")
    assert faults.take("slow")
