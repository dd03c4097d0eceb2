import pytest

from supervisor.drill.faults import FAULTS
from supervisor.drill.injection import Injection
from supervisor.drill.runner import Plan

FAULT = {fault.kind: fault for fault in FAULTS}
PLAN = Plan((), 1, 0.25, {"encoder": (2, 10), "decode": (2, 3)}, load_s=5)


@pytest.mark.parametrize(
    ("kind", "role", "bound_s"),
    [
        ("SIGKILL", "decode", 0.5),
        ("SIGSTOP", "decode", 3),
        ("hang", "decode", 4),
        ("hang", "encoder", 11),
        ("drop", "decode", 11),
    ],
)
def test_the_bound_on_an_error_follows_the_confs_time_outs(kind, role, bound_s):
    assert PLAN.misses(FAULT[kind], role, Injection(bound_s, 0, 0, [])) == []
    (miss,) = PLAN.misses(FAULT[kind], role, Injection(bound_s + 0.01, 0, 0, []))
    assert miss.startswith("the error took")


def test_a_restart_may_take_the_load_time_more():
    assert PLAN.misses(FAULT["crash"], "decode", Injection(0.1, 8, 0, [])) == []
    (miss,) = PLAN.misses(FAULT["crash"], "decode", Injection(0.1, 8.1, 0, []))
    assert miss == "the restart took 8.10 s, against 8"


def test_no_signal_goes_to_a_process_id_of_another_host():
    api = {"name": "api-0", "role": "api", "host": "a"}
    remote = {"name": "decode-0", "role": "decode", "host": "b"}
    kinds = [f.kind for f in FAULTS if f.applies(remote, {"api-0": api, "decode-0": remote})]
    assert kinds == ["crash", "hang", "spin", "drop", "nan", "oom"]
