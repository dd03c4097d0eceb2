from dataclasses import replace

import pytest

from supervisor.health.watchdog import Usage, Watchdog
from supervisor.runtime.progress import SLOTS, SlotState, Vitals
from supervisor.tree.spec import Timeouts
from tests.seeded import seeded

LOOK_S = 0.125
LOOP, WORKER = 0, 1
ASLEEP = Usage()


class Watched:
    """An actor on a virtual clock, with the default time-outs: 2 s silent, 3 s stalled."""

    def __init__(self, *, ready=True):
        self.watchdog = Watchdog(Timeouts())
        self.ready = ready
        self.heartbeats = 0
        self.slots = [SlotState(0, None)] * SLOTS
        if ready:
            self.expect(LOOP, 3.25)

    def expect(self, slot, allowance_s, phase=""):
        self.slots[slot] = SlotState(self.slots[slot].ticks + 1, allowance_s, "layer 9", phase)

    def run(self, seconds, *, beats=True, ticks=(LOOP,), usage=ASLEEP):
        """The first verdict within `seconds`, if any."""
        for _ in range(round(seconds / LOOK_S)):
            self.heartbeats += beats
            for slot in ticks:
                self.slots[slot] = replace(self.slots[slot], ticks=self.slots[slot].ticks + 1)
            vitals = Vitals(self.heartbeats, tuple(self.slots))
            if verdict := self.watchdog.observe(vitals, LOOK_S, usage, ready=self.ready):
                return verdict
        return None

    def freeze(self, seconds, usage=ASLEEP):
        return self.run(seconds, beats=False, ticks=(), usage=usage)


def test_an_idle_worker_is_never_stalled_and_its_idle_time_is_not_held_against_its_next_job():
    actor = Watched()
    assert actor.run(100) is None
    actor.expect(WORKER, 3)
    assert actor.run(3) is None
    assert actor.run(LOOK_S).detail == "no progress for 3.0 s in layer 9"


def test_a_frozen_actor_is_silent_at_its_time_out():
    actor = Watched()
    assert actor.freeze(2) is None
    assert actor.freeze(LOOK_S).reason == "silent"


def test_progress_without_heartbeats_is_a_sign_of_life():
    actor = Watched()
    actor.expect(WORKER, 3)
    assert actor.run(100, beats=False, ticks=[WORKER]) is None


def test_a_phase_may_hold_the_gil_for_its_allowance_and_no_longer():
    actor = Watched()
    actor.expect(WORKER, 60, "warm_up")
    assert actor.freeze(60) is None
    assert actor.freeze(LOOK_S).reason == "silent"


def test_a_phase_that_lets_only_the_heartbeat_have_the_gil_does_not_stall_the_event_loop():
    actor = Watched()
    actor.expect(WORKER, 600, "compile")
    for _ in range(20):
        assert actor.freeze(5) is None
        assert actor.run(LOOK_S, ticks=()) is None
    actor.expect(WORKER, None)
    assert actor.run(1, ticks=()) is None
    assert actor.run(3, ticks=()).reason == "stalled"


def test_a_hung_event_loop_is_found_even_while_a_phase_goes_on_ticking():
    actor = Watched()
    actor.expect(WORKER, 60, "warm_up")
    assert actor.run(61, ticks=[WORKER]).reason == "stalled"


def test_no_phase_excuses_a_stopped_process():
    actor = Watched()
    actor.expect(WORKER, 600, "compile")
    verdict = actor.freeze(2.5, Usage(stopped=True))
    assert verdict.detail.endswith("the process is stopped") and verdict.external


@pytest.mark.parametrize("beats", [True, False])
def test_a_start_has_the_allowance_for_loading(beats):
    actor = Watched(ready=False)
    assert actor.run(119, beats=beats, ticks=()) is None
    assert actor.run(2, beats=beats, ticks=()) is not None


def test_a_start_that_hangs_in_a_phase_says_where_although_heartbeats_were_late():
    actor = Watched(ready=False)
    actor.expect(WORKER, 120, "load")
    assert actor.freeze(5) is None
    assert actor.run(115, ticks=()) is None
    assert actor.run(LOOK_S, ticks=()).detail == (
        "no progress for 120.0 s in layer 9, over the allowance of its load phase"
    )


@pytest.mark.parametrize("usage", [Usage(cpu_share=0.0), Usage(reading_disk=True)])
def test_waiting_for_a_cpu_or_a_disk_is_not_held_against_an_actor(usage):
    assert Watched().freeze(100, usage) is None


@pytest.mark.parametrize(("share", "found_s"), [(1, 3), (0.4, 3), (1 / 30, 30)])
def test_a_busy_loop_is_found_once_it_has_had_its_share_of_a_cpu(share, found_s):
    actor = Watched()
    actor.expect(WORKER, 3)
    assert actor.run(found_s - 0.5, usage=Usage(share)) is None
    assert actor.run(1, usage=Usage(share)).reason == "stalled"


def test_the_longest_gaps_are_those_outside_phases():
    actor = Watched()
    actor.expect(WORKER, 60, "load")
    actor.freeze(30)
    actor.run(30)
    actor.expect(WORKER, 3)
    actor.run(2.5 + LOOK_S)
    actor.expect(WORKER, None)
    actor.run(1)
    actor.freeze(1.5)
    watchdog = actor.watchdog
    assert (watchdog.longest_heartbeat_gap_s, watchdog.longest_progress_gap_s) == (1.5, 2.5)


@seeded(60)
def test_an_actor_that_keeps_its_promises_is_spared_and_a_hang_after_that_is_found_on_time(random):
    actor = Watched()
    for _ in range(12):
        allowance_s, phase = random.choice([(3, ""), (3, ""), (10, "load"), (20, "compile")])
        actor.expect(WORKER, allowance_s, phase)
        for _ in range(random.randrange(3)):
            longest_s = allowance_s - 0.5
            if random.random() < 0.5:
                assert actor.run(random.uniform(0, longest_s)) is None
            else:
                assert actor.freeze(random.uniform(0, longest_s if phase else 1.5)) is None
            assert actor.freeze(random.uniform(0, 5), Usage(cpu_share=0.0)) is None
            assert actor.run(LOOK_S, ticks=(LOOP, WORKER)) is None

    if random.random() < 0.5:
        assert actor.run(allowance_s + LOOK_S).reason == "stalled"
    else:
        assert actor.freeze(2 + LOOK_S, Usage(stopped=True)).reason == "silent"
