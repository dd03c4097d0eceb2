"""The rounds of a made-up replica on a stepped clock: how often they run, and what they decide."""

import asyncio
import itertools
import math
from types import SimpleNamespace

import pytest

from actors.failure_streak import Unsound
from actors.integrity import checks
from actors.integrity.canary import Expectation, Reading
from actors.integrity.checks import Checks, Finding
from actors.integrity.schedule import Cost
from supervisor.health.integrity import IntegrityRecords
from supervisor.ipc.messages import AskBaseline, Checked, Corrupt, Down, Identity, Note, Sharers
from supervisor.runtime.actor import CannotStart

GOOD, WRONG = Reading([-1.0, -2.0]), Reading([-1.0, -2.0000002])


class Worker:
    """A replica, its actor's loop, and the clock and timers that its checks use."""

    baseline_key = "model"

    def __init__(
        self, monkeypatch, records=None, *, round_s=0.01, cores=1, ranks=1, interval_s=5, **sharers
    ):
        self.records, self.told = records or IntegrityRecords(), []
        self.members = tuple(f"rank-{rank}" for rank in range(ranks))
        self.readings, self.damage = itertools.repeat(GOOD), None
        self.now = self.spent_s = 0.0
        self.canaries = 0
        self._piece_s, self._cores, self._taken_s, self._timer = round_s / 2, cores, 0.0, None
        monkeypatch.setattr(checks, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.who, self.sharers = Identity("decode-0", 0), Sharers(**sharers)
        self.checks = Checks(self, interval_s, "float32", list)
        self.checks._loop = self

    def call_later(self, delay_s, callback):
        self._timer = self.now + delay_s, callback
        return SimpleNamespace(cancel=lambda: None)

    def call_soon(self, callback):
        callback()

    def tell_supervisor(self, message):
        self.told.append(message)
        if isinstance(message, Checked):
            self.records.passed("decode-0", self.now - message.age_s)

    async def ask_baseline(self, key, proposal=None):
        return self.records.baseline("decode-0", AskBaseline(key, proposal))

    async def canary(self, *, traced):
        self.canaries += 1
        self._spend()
        return next(self.readings)

    async def scrub(self):
        self._spend()
        yield self.damage

    def take_cost(self):
        cost_s, self._taken_s = self.spent_s - self._taken_s, self.spent_s
        return Cost(cost_s, cost_s * self._cores)

    def _spend(self):
        self.now += self._piece_s
        self.spent_s += self._piece_s

    async def start(self):
        await self.checks.start(self)
        self.canaries = 0
        return self

    async def run(self, seconds, *, busy=True):
        """Runs for that long, or until it asks for a verdict."""

        async def loop():
            end = self.now + seconds
            while self.now < end:
                if self._timer and self._timer[0] <= self.now:
                    (_, callback), self._timer = self._timer, None
                    callback()
                if self.checks.is_due:
                    await self.checks.advance()
                if busy:
                    self.checks.worked()
                self.now += 0.05

        await until_it_waits(loop())

    def said(self, kind):
        return [each for each in self.told if isinstance(each, kind)]


async def until_it_waits(coroutine):
    await asyncio.wait([task := asyncio.create_task(coroutine)], timeout=0)
    if not task.cancel():
        task.result()


@pytest.mark.parametrize("round_s", [0.01, 0.1, 1, 5])
@pytest.mark.parametrize("on_device", [1, 3])
async def test_a_devices_checks_take_under_3_percent_of_it_at_any_size(
    monkeypatch, round_s, on_device
):
    worker = await Worker(monkeypatch, round_s=round_s, on_device=on_device).start()
    await worker.run(10)  # the first round shows the cost
    began, spent_s, worker.canaries = worker.now, worker.spent_s, 0
    period_s = max(5, round_s * on_device / 0.024)
    await worker.run(10.5 * period_s)
    assert on_device * (worker.spent_s - spent_s) / (worker.now - began) < 0.03
    assert worker.canaries in (10, 11)


@pytest.mark.parametrize(
    ("round_s", "cores", "in_tree"), [(0.03, 2, 2), (0.1, 64, 6), (0.2, 1, 16)]
)
async def test_an_idle_trees_checks_go_on_within_1_percent_of_a_core(
    monkeypatch, round_s, cores, in_tree
):
    worker = await Worker(monkeypatch, round_s=round_s, cores=cores, in_tree=in_tree).start()
    await worker.run(31, busy=False)
    began, spent_s, worker.canaries = worker.now, worker.spent_s, 0
    await worker.run(8000, busy=False)
    assert in_tree * cores * (worker.spent_s - spent_s) / (worker.now - began) <= 0.01
    assert 2 <= worker.canaries <= 8000 / 30 + 1


async def test_a_request_after_a_long_rest_does_not_wait_for_a_check_but_is_followed_by_one(
    monkeypatch,
):
    worker = await Worker(monkeypatch).start()
    await worker.run(20, busy=False)
    await worker.run(1)
    assert worker.canaries == 0
    await worker.run(4.2, busy=False)
    assert worker.canaries == 1


async def test_an_interval_of_zero_checks_nothing(monkeypatch):
    worker = await Worker(monkeypatch, interval_s=0).start()
    await worker.run(100)
    assert (worker.spent_s, worker.told) == (0, [])


@pytest.mark.parametrize(
    ("readings", "verdicts", "notes"),
    [
        ([WRONG] * 3, ["off by 2e-07"], []),
        ([Reading([math.nan, 0.0])] * 3, ["NaN"], []),
        ([ValueError("no")] * 3, ["failed"], []),
        ([WRONG, WRONG, GOOD], [], ["canary_unconfirmed"]),
        ([MemoryError()], [], ["canary_skipped"]),
    ],
)
async def test_only_a_mismatch_that_lasts_is_a_verdict(monkeypatch, readings, verdicts, notes):
    worker = await Worker(monkeypatch).start()
    worker.readings = iter(readings)
    await worker.run(6)
    assert len(worker.said(Corrupt)) == len(verdicts)
    assert all(
        word in each.detail for word, each in zip(verdicts, worker.said(Corrupt), strict=True)
    )
    assert [each.event for each in worker.said(Note)] == notes
    assert len(worker.said(Checked)) == 1 + (readings[-1] == GOOD)


async def test_damaged_memory_names_the_rank_that_a_canary_cannot(monkeypatch):
    worker = await Worker(monkeypatch, ranks=4).start()
    worker.readings, worker.damage = itertools.repeat(WRONG), Finding(2, "its weights")
    await worker.run(6)
    assert worker.said(Corrupt) == [Corrupt("rank-2", "its weights")]


async def test_a_restart_runs_no_canary_unless_it_follows_a_verdict(monkeypatch):
    records = (await Worker(monkeypatch).start()).records
    restarted = await Worker(monkeypatch, records).start()
    assert restarted.spent_s == 0

    records.declared("decode-0", Down(restarted.who, "decode", "corrupt", ""), 0.0)
    successor = Worker(monkeypatch, records)
    successor.readings = itertools.repeat(WRONG)  # it repeats, but is not what the first one got
    await until_it_waits(successor.start())
    assert [each.member for each in successor.told] == ["rank-0"]


async def test_a_model_that_gives_nan_never_becomes_ready(monkeypatch):
    worker = Worker(monkeypatch)
    worker.readings = itertools.repeat(Reading([math.nan]))
    with pytest.raises(CannotStart, match="NaN"):
        await worker.start()


async def test_a_worker_whose_steps_keep_failing_is_corrupt_if_its_canary_is_wrong(monkeypatch):
    async def fail():
        raise Unsound

    worker = await Worker(monkeypatch).start()
    with pytest.raises(Unsound):
        await worker.checks.before_giving_up(fail)
    worker.readings = itertools.repeat(WRONG)
    await until_it_waits(worker.checks.before_giving_up(fail))
    assert len(worker.said(Corrupt)) == 1


def test_a_step_that_does_not_repeat_gets_a_tolerance_and_one_that_does_gets_none():
    assert Expectation.of([GOOD] * 3, "bfloat16", "").tolerance == 0
    inexact = Expectation.of([GOOD, Reading([-1.1, -2.0]), GOOD], "bfloat16", "")
    assert inexact.allows(Reading([-1.3, -2.0])) and not inexact.allows(Reading([-1.5, -2.0]))


@pytest.mark.parametrize(
    ("shares", "rank"),
    [
        (((1, 2, 0), (4, 0, 0)), 1),
        (((0, 0, 0), (4, 0, 0)), 0),
        (((1, 0, 0), (4, 0, 0)), None),
        (((1, 2, 3), (4, 5, 6)), None),
    ],
)
def test_the_rank_at_fault_is_the_only_one_whose_share_went_wrong_first(shares, rank):
    expected = Expectation(Reading([0.0], ((1, 2, 3), (4, 5, 6))), 0.0, "")
    assert expected.rank_at_fault(Reading([1.0], shares)) == rank


def test_the_budgets_are_shared_among_the_checked_actors_that_are_running():
    records = IntegrityRecords()
    for replica in ("prefill-0", "decode-0", "scaled-away"):
        records.passed(replica, 0.0)
    running = [("keeper-0", 0), ("prefill-0", 0), ("decode-0", 0), ("decode-0", 1)]
    assert [records.sharers(card, running) for card in (0, 1)] == [Sharers(2, 3), Sharers(1, 3)]
