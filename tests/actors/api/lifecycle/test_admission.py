from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from actors.api.errors import ApiError
from actors.api.lifecycle.admission import Admission
from actors.api.lifecycle.attempt import Attempt, Replica
from actors.messages import Started
from conf.schema import ApiConf


@pytest.fixture
def clock():
    return SimpleNamespace(now=lambda: 0.0)


@pytest.fixture
def admission(clock):
    return Admission(ApiConf(max_queue=4, queue_timeout_s=10), clock, incarnation=0)


def start(state, role="prefill"):
    Attempt(state).deliver(Replica(who=None, role=role, link=None), Started(""))


def test_a_request_leaves_the_queue_once_when_an_engine_starts_on_it_or_when_it_ends(admission):
    with admission.admit("a") as a, admission.admit("b"):
        for role, queued in [("encoder", 2), ("prefill", 1), ("decode", 1)]:
            start(a, role)
            assert admission.queued == queued
    assert admission.queued == 0


def test_each_choice_takes_a_place_and_a_refused_request_keeps_none(admission):
    with admission.admit("a") as a:
        admission.widen(a, 2)
        with pytest.raises(ApiError, match="has 3 choices"), admission.admit("b") as b:
            admission.widen(b, 3)
        with admission.admit("c") as c:
            admission.widen(c, 2)
            with pytest.raises(ApiError, match="4 requests are waiting"), admission.admit("d"):
                pass
    assert not admission.requests


def test_an_empty_queue_takes_a_request_with_more_choices_than_places(admission):
    with admission.admit("running") as running, admission.admit("wide") as wide:
        start(running)
        assert len({state.arrival for state in admission.widen(wide, 9)}) == 9


def test_one_request_with_many_choices_leaves_places_for_others(admission):
    with admission.admit("wide") as wide, ExitStack() as stack:
        admission.widen(wide, 1024)
        for name in "ab":
            stack.enter_context(admission.admit(name))
        with pytest.raises(ApiError, match="1026 requests are waiting"), admission.admit("c"):
            pass


def test_a_lone_key_may_fill_the_queue_and_another_still_gets_its_share(admission):
    def admitted(tenant):
        with suppress(ApiError):
            for _ in range(10):
                stack.enter_context(admission.admit("any", tenant))
        return sum(each.tenant == tenant for each in admission.requests.values())

    with ExitStack() as stack:
        assert [admitted(tenant) for tenant in "abca"] == [4, 2, 1, 4]


@pytest.mark.parametrize("started", [False, True])
def test_the_queue_time_out_ends_once_any_choice_has_started(admission, clock, started):
    errors = []
    with admission.admit("a") as a:
        first, second = admission.widen(a, 2)
        start(first, "prefill" if started else "encoder")
        second.fail, clock.now = errors.append, lambda: 11.0
        admission.enforce_deadlines()
    assert [error.status for error in errors] == ([] if started else [429])


def test_the_time_in_which_its_images_are_encoded_is_no_wait_for_any_choice(admission, clock):
    errors = []
    with admission.admit("a") as a:
        first, second = admission.widen(a, 2)
        first.fail = second.fail = errors.append
        for now, running_at, failures in [
            (4, [], 0),
            (50, ["encoder"], 0),
            (55, [], 0),
            (56, [], 2),
        ]:
            first.attempt, clock.now = SimpleNamespace(running_at=running_at), lambda now=now: now
            admission.enforce_deadlines()
            assert len(errors) == failures
