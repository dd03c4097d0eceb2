import pytest

from actors.api.health.starvation import StarvationWatch, Starved
from actors.engine_core.sequence import State
from actors.messages import RequestStatus, StatusReport, Wait
from supervisor.ipc.messages import Identity
from tests.actors.engine_core.simulation import Engine
from tests.seeded import seeded

DECODE, STORE = Identity("decode-0", 0), Identity("transfer-0", 0)
LIMIT_S = 3


def request_status(arrival, wait, progress=0, **flags):
    return RequestStatus(str(arrival), arrival, wait, progress, **flags)


def stepping(arrival, progress):
    return request_status(arrival, Wait.STEP, progress, working=True, holds_memory=True)


def audit(watch, status_reports):
    """One second later."""
    holders = {}
    for actor, status_report in status_reports.items():
        watch.heard(actor, status_report)
        for each in status_report.statuses:
            holders.setdefault(each.id, []).append(actor)
    return watch.judge(holders, 1, LIMIT_S)


def first_starved(status_reports_at, seconds=20):
    watch = StarvationWatch()
    return next(filter(None, (audit(watch, status_reports_at(at)) for at in range(seconds))), [])


@pytest.mark.parametrize("wait", [Wait.STEP, Wait.TURN])
def test_a_request_that_is_skipped_while_others_step_is_starved(wait):
    def status_reports(at):
        return {
            DECODE: StatusReport(
                [stepping(1, at), request_status(2, wait, holds_memory=True)], at, True
            )
        }

    assert first_starved(status_reports) == [Starved("2", DECODE, wait, LIMIT_S)]


def test_a_request_that_an_idle_engine_does_not_step_is_starved():
    status_report = StatusReport([request_status(1, Wait.STEP, holds_memory=True)])
    assert first_starved(lambda at: {DECODE: status_report}) == [
        Starved("1", DECODE, Wait.STEP, LIMIT_S)
    ]


@pytest.mark.parametrize("wait", [Wait.KV_BLOCKS, Wait.STORE_SPACE])
def test_a_head_of_the_queue_that_later_requests_overtake_is_starved(wait):
    def status_reports(at):
        return {
            DECODE: StatusReport([request_status(1, wait), stepping(2 + at // 2, at)], at, True)
        }

    assert first_starved(status_reports) == [Starved("1", DECODE, wait, LIMIT_S)]


@pytest.mark.parametrize("wait", [Wait.KV_BLOCKS, Wait.STORE_SPACE])
def test_a_wait_for_room_that_nobody_holds_is_starved(wait):
    status_report = StatusReport([request_status(1, wait)])
    assert first_starved(lambda at: {STORE: status_report}) == [Starved("1", STORE, wait, LIMIT_S)]


def test_parties_that_all_wait_for_each_other_are_found_and_none_is_named():
    status_report = StatusReport([request_status(1, Wait.PEER, holds_memory=True)], busy=True)
    starved = first_starved(lambda at: {DECODE: status_report, STORE: status_report})
    assert starved == [Starved("1", None, Wait.PEER, LIMIT_S)]


def test_the_blame_goes_to_the_party_whose_move_it_is():
    status_reports = {
        STORE: StatusReport([request_status(1, Wait.PEER)]),
        DECODE: StatusReport([request_status(1, Wait.STEP)]),
    }
    assert first_starved(lambda at: status_reports) == [Starved("1", DECODE, Wait.STEP, LIMIT_S)]


def test_a_stuck_holder_is_found_and_not_those_that_wait_behind_it():
    status_report = StatusReport(
        [request_status(1, Wait.PEER, holds_memory=True), request_status(2, Wait.KV_BLOCKS)]
    )
    assert [each.id for each in first_starved(lambda at: {DECODE: status_report})] == ["1"]


def test_a_request_that_moves_at_one_actor_may_stand_at_another():
    def status_reports(at):
        return {
            STORE: StatusReport([request_status(1, Wait.PEER, at)]),
            DECODE: StatusReport([request_status(1, Wait.PEER)]),
        }

    assert first_starved(status_reports) == []


def test_a_later_request_that_had_its_room_first_may_keep_it():
    def status_reports(at):
        return {
            DECODE: StatusReport([request_status(1, Wait.KV_BLOCKS), stepping(2, at)], at, True)
        }

    assert first_starved(status_reports) == []


def test_the_next_in_turn_is_not_starved_when_the_one_before_it_is_aborted_in_a_slow_step():
    def status_reports(at):
        before = [request_status(1, Wait.TURN, at, working=True)] if at < 5 else []
        return {DECODE: StatusReport([*before, request_status(2, Wait.TURN)], min(at, 4), True)}

    assert first_starved(status_reports) == []


def test_steps_that_went_to_a_request_that_no_report_showed_are_not_held_against_a_slow_one():
    def status_reports(at):
        return {DECODE: StatusReport([request_status(2, Wait.TURN)], 5 if at else 0, True)}

    assert first_starved(status_reports) == []


def test_a_request_that_runs_alone_may_wait_for_a_slow_step_of_each_round():
    def status_reports(at):
        return {
            DECODE: StatusReport([stepping(1, at), request_status(2, Wait.STEP)], min(at, 1), True)
        }

    assert first_starved(status_reports) == []


def test_no_time_is_charged_while_one_of_its_actors_gives_no_answer():
    watch, status_report = StarvationWatch(), StatusReport([request_status(1, Wait.PEER)])
    watch.heard(DECODE, status_report)
    for _ in range(20):
        watch.heard(STORE, status_report)
        assert watch.judge({"1": [DECODE, STORE]}, 1, LIMIT_S) == []


def test_an_actor_that_dies_just_after_its_report_is_the_supervisors_case():
    watch = StarvationWatch()
    watch.heard(DECODE, StatusReport([request_status(1, Wait.STEP)]))
    watch.forget(DECODE)
    assert watch.judge({"1": [DECODE]}, LIMIT_S, LIMIT_S) == []


def judge_engine(watch, engine):
    """A held request waits for a peer, which would vouch for it."""
    watch.heard(DECODE, engine.status_report())
    judged = engine.in_state(State.WAITING, State.PROMPT, State.DECODING)
    return watch.judge({job.id: [DECODE] for job in judged}, LIMIT_S, LIMIT_S)


@seeded(150)
def test_no_wait_under_the_real_scheduler_is_charged_however_slow_the_steps(random):
    engine, watch = Engine(random), StarvationWatch()
    for _ in range(150):
        engine.happen()
        if not engine.running:
            engine.advance()
        engine.admit()
        for _ in range(random.choice([1, 1, 3])):
            assert judge_engine(watch, engine) == []
