from types import SimpleNamespace

from actors.api.lifecycle.admission import Admission
from actors.api.lifecycle.attempt import Attempt
from actors.api.telemetry.reports import Reports
from conf.schema import ApiConf
from supervisor.ipc.messages import Identity, Resumed
from tests.stepped_clock import SteppedClock


async def test_a_request_that_resumes_and_ends_at_once_is_reported_as_resumed():
    told, spawned, decode = [], [], Identity("decode-0", 0)
    reports = Reports(SimpleNamespace(tell_supervisor=told.append, spawn=spawned.append))
    admission = Admission(ApiConf(), SteppedClock(), 0)
    with admission.admit("quick") as first:
        choices = admission.widen(first, 2)
        reports.died_with(decode, {each.id: each for each in map(Attempt, choices)})
        for state in choices:
            Attempt(state)
    await spawned.pop()
    assert told[-1] == Resumed(decode, ["quick"], 1)
