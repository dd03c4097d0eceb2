"""The judges of the soaks can fail."""

import pytest

from bench.soak.blame import (
    BACKING_OFF,
    LOST,
    Failure,
    InjectedFault,
    Verdict,
    false_verdicts,
    missed_injected_faults,
    unexplained,
)
from bench.soak.readings import Reading, Usage, growth
from supervisor.drill.faults import CORRUPTIONS, FAULTS

FAULT = {fault.kind: fault for fault in (*FAULTS, *CORRUPTIONS)}
HANG = InjectedFault(100, "decode-0", FAULT["hang"])
STALL = Verdict(103, "decode-0", "stalled", "no progress", ["r"])


def readings(megabytes=lambda leg: 100, descriptors=lambda leg: 30, held=lambda leg: {}):
    steady = Usage("decode", 2000, 500)
    return [
        Reading(held(leg), {1: Usage("supervisor", megabytes(leg), descriptors(leg)), 2: steady})
        for leg in range(12)
    ]


def test_warm_up_and_one_odd_reading_are_no_growth():
    assert growth(readings(megabytes=lambda leg: 200 if leg == 10 else min(100, 25 * leg))) == []


def test_a_small_process_that_grows_is_not_hidden_by_a_large_one():
    assert growth(readings(megabytes=lambda leg: 100 + 2 * leg)) == [
        "the memory of supervisor (1) grew from 111 to 119 MB"
    ]


def test_descriptors_that_grow_and_whatever_is_held_at_rest_are_problems():
    assert len(growth(readings(descriptors=lambda leg: 30 + 2 * leg))) == 2
    assert growth(readings(held=lambda leg: {"leases": 1} if leg == 0 else {})) == [
        "after leg 1, at rest, it still held {'leases': 1}"
    ]


@pytest.mark.parametrize(
    ("deaths", "false"),
    [
        ([STALL], 0),
        ([STALL, STALL], 1),
        ([Verdict(103, "decode-1", "stalled", "")], 1),
        ([Verdict(103, "decode-0", "crashed", "")], 1),
        ([Verdict(99, "decode-0", "stalled", "")], 1),
        ([Verdict(300, "decode-0", "stalled", "")], 1),
    ],
)
def test_an_injected_fault_explains_one_death_of_its_own_kind(deaths, false):
    assert len(false_verdicts([HANG], deaths)) == false


@pytest.mark.parametrize(
    ("at", "code", "message", "excused"),
    [
        (103, "actor_hung", "decode-0 is hung", True),
        (103, "actor_hung", "prefill-0 is hung", False),
        (120, "actor_hung", "decode-0 is hung", False),
        (103, "request_lost", "decode-0 lost it", False),
        (103, "connection_error", "Server disconnected", False),
        (108, "stage_unavailable", "no decode replica was ready", False),
        (103, "overloaded", "", False),
        (103, "request_quarantined", "decode-0 died while it ran this request", False),
    ],
)
def test_an_error_needs_an_injected_fault_behind_it(at, code, message, excused):
    found = unexplained([HANG], [STALL], [Failure("r", 99, at, code, message)], resume=False)
    assert len(found) == (not excused)


@pytest.mark.parametrize(("faults", "excused"), [(1, False), (2, False), (3, True)])
def test_with_resume_only_a_third_fault_excuses_an_error(faults, excused):
    deaths = [*[STALL] * faults, Verdict(102, "encoder-0", "crashed", "", ["another"])]
    failure = Failure("r", 99, 103, "actor_hung", "decode-0 is hung")
    assert len(unexplained([HANG], deaths, [failure], resume=True)) == (not excused)


def test_an_injected_fault_that_is_found_late_or_never_is_missed():
    stop = InjectedFault(100, "decode-0", FAULT["SIGSTOP"])
    assert missed_injected_faults([HANG, stop], [STALL], end=999) == []
    assert missed_injected_faults([HANG], [], end=110) == []
    assert missed_injected_faults([HANG], [], end=999) == [
        "hang of decode-0 was not found within 60 s"
    ]
    assert (
        len(missed_injected_faults([stop], [Verdict(120, "decode-0", "silent", "")], end=999)) == 1
    )


def test_a_drop_explains_one_lost_request_at_its_own_actor():
    drop, loss = InjectedFault(100, "decode-0", FAULT["drop"]), Verdict(101, "decode-0", LOST, "")
    assert false_verdicts([drop], [loss]) == []
    assert len(false_verdicts([drop], [loss, loss, Verdict(101, "decode-1", LOST, "")])) == 2


@pytest.mark.parametrize(("at", "excused"), [(150, True), (300, False)])
def test_a_back_off_excuses_only_the_requests_that_needed_its_stage_meanwhile(at, excused):
    verdicts = [Verdict(100, "transfer-0", BACKING_OFF, "died 6 times")]
    needed, other = (
        Failure("r", at - 5, at, "stage_unavailable", f"no {stage} replica was ready")
        for stage in ("transfer", "decode")
    )
    assert len(unexplained([], verdicts, [needed, other], resume=True)) == 2 - excused
    assert false_verdicts([], verdicts) == []


@pytest.mark.parametrize(("actor", "problems"), [("decode-0", 0), ("decode-1", 1)])
def test_only_an_injected_corruption_explains_that_verdict_and_its_errors(actor, problems):
    flip = InjectedFault(100, "decode-0", FAULT["flip_weight"])
    verdict = Verdict(105, actor, "corrupt", "its canary gave NaN")
    failure = Failure("r", 99, 105, "device_error", f"{actor} is corrupt: its canary gave NaN")
    assert len(false_verdicts([flip], [verdict])) == problems
    assert len(unexplained([flip], [verdict], [failure], resume=True)) == problems


@pytest.mark.parametrize(("at", "problems"), [(99, 1), (102, 0), (115, 1)])
def test_nan_is_excused_only_between_a_corruption_and_its_verdict(at, problems):
    flip = InjectedFault(100, "prefill-0", FAULT["flip_kv"])
    verdict = Verdict(105, "prefill-0", "corrupt", "its cached block 3 has changed")
    failure = Failure("r", 98, at, "device_error", "decode-0 could not compute it: NaN logits")
    assert len(unexplained([flip], [verdict], [failure], resume=True)) == problems


@pytest.mark.parametrize(("sent_at", "problems"), [(101, 0), (90, 1)])
def test_only_a_new_request_may_give_up_on_workers_whose_keeper_has_died(sent_at, problems):
    kill = InjectedFault(100, "keeper-0", FAULT["SIGKILL"])
    verdicts = [Verdict(100, name, "sibling", "") for name in ("decode-0", "decode-1")]
    verdicts.append(Verdict(100, "keeper-0", "crashed", "killed"))
    failure = Failure("r", sent_at, 106, "stage_unavailable", "no decode replica is ready")
    assert len(unexplained([kill], verdicts, [failure], resume=True)) == problems
