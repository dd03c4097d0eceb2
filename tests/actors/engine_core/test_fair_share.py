"""The real scheduler with 256 places, under a greedy client. Time is counted in steps."""

import itertools
from collections import Counter
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from actors.engine_core.scheduler import Limits, Scheduler
from tests.actors.engine_core.simulation import request


class Engine:
    def __init__(self, blocks=32768, places=256):
        self.scheduler = Scheduler(Limits(blocks, 16, 512, places), decodes=True)
        self.finished, self.preempted = [], []
        self._arrivals = itertools.count()

    def add(self, count=1, prompt=8, output=500, **fields):
        """Returns the last one's arrival."""
        for arrival in itertools.islice(self._arrivals, count):
            self.scheduler.add(request(arrival, [10 + arrival] * prompt, output=output, **fields))
        return arrival

    def step(self, count=1):
        scheduler = self.scheduler
        for _ in range(count):
            for sequence in scheduler.admit():
                scheduler.begin_prompt(sequence)
            for sequence, tokens in scheduler.plan().batch:
                scheduler.advance(sequence, tokens)
                if not sequence.left and scheduler.drew(sequence, 2):
                    scheduler.remove(sequence)
                    self.finished.append(sequence.request.arrival)
            for each in scheduler.take_preempted():
                self.preempted.append(each.request.arrival)
                scheduler.add(replace(each.request, tokens=each.tokens, generated=each.generated))

    def steps_until_finished(self, arrival):
        return next(n for n in range(1, 1000) if self.step() or arrival in self.finished)

    def places(self):
        return Counter(each.request.tenant for each in self.scheduler.holders)


@pytest.mark.parametrize("greedy", [{"parent": 0}, {"tenant": "a"}], ids=["request", "key"])
@pytest.mark.parametrize("priority", [0, -1])
@pytest.mark.parametrize(
    ("blocks", "prompt", "after"),
    [(32768, 8, 10), (32768, 200, 1), (1024, 200, 45)],
    ids=["the-batch", "the-prompt-budget", "the-kv-cache"],
)
def test_a_small_request_takes_its_usual_steps_beside_a_client_that_fills(
    greedy, priority, blocks, prompt, after
):
    engine = Engine(blocks)
    engine.add(1024, prompt, priority=priority, **greedy)
    engine.step(after)
    assert len(engine.scheduler.holders) == 256 or engine.scheduler.pool.free < 100
    engine.preempted.clear()
    assert engine.steps_until_finished(engine.add(prompt=150, output=4)) == 4
    assert len(engine.preempted) <= 6


def test_two_greedy_keys_settle_at_equal_shares_and_then_preempt_no_more():
    engine = Engine()
    engine.add(512, tenant="a")
    engine.step(5)
    assert (engine.places(), engine.preempted) == ({"a": 256}, [])
    engine.add(512, tenant="b")
    engine.step(50)
    assert engine.places() == {"a": 128, "b": 128}
    assert engine.preempted == list(range(255, 127, -1))


def test_ordinary_requests_of_one_key_are_served_in_order_and_preempt_nobody():
    engine = Engine()
    for first in range(0, 600, 4):
        engine.add(4, output=10, parent=first)
    engine.step(50)
    assert (engine.finished, engine.preempted) == (list(range(600)), [])


def test_nobody_is_preempted_for_a_request_that_would_not_fit_even_so():
    engine = Engine(blocks=1024)
    engine.add(60, prompt=200, tenant="a")
    engine.step(30)
    engine.add(prompt=12_000, output=1, tenant="b")
    engine.step()
    assert (engine.places(), engine.preempted) == ({"a": 60}, [])


@pytest.mark.parametrize(("blocks", "places"), [(100, 256), (32768, 1)])
def test_a_key_whose_requests_fit_only_one_at_a_time_does_not_keep_the_place(blocks, places):
    engine = Engine(blocks, places)
    engine.add(20, prompt=1000, output=4, tenant="a")
    engine.step()
    other = engine.add(prompt=1000, output=4, tenant="b")
    engine.steps_until_finished(other)
    assert engine.finished == [0, other]


def test_a_lower_priority_number_is_admitted_first_and_preempted_last():
    engine = Engine(places=1)
    for priority in (5, 0, -3, 0):
        engine.add(output=1, priority=priority)
    engine.step(4)
    assert engine.finished == [2, 1, 3, 0]

    engine = Engine(blocks=6)
    for priority in (0, 1, 0):
        engine.add(output=30, priority=priority)
    engine.step(30)
    assert (engine.preempted, engine.finished) == ([1], [0, 2])


def test_a_blocked_queue_is_not_searched_again_at_each_step(monkeypatch):
    engine = Engine()
    engine.add(1024, parent=0)
    engine.step(10)
    asked = Mock(wraps=engine.scheduler._shares.victims)
    monkeypatch.setattr(engine.scheduler._shares, "victims", asked)
    monkeypatch.setattr(engine.scheduler._shares, "order", asked)
    engine.step(100)
    assert not asked.called
