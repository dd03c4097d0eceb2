from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from actors.api.health.supervisor_watch import SupervisorWatch
from actors.api.lifecycle.attempt import Replica
from actors.messages import StatusReport
from conf.schema import SupervisorConf
from supervisor.health.watchdog import Usage
from supervisor.ipc.messages import Identity
from supervisor.process.linux import UsageMeter


@pytest.mark.parametrize("is_moving", [True, False])
def test_without_a_supervisor_a_long_step_goes_on_and_a_hung_one_ends(is_moving, monkeypatch):
    monkeypatch.setattr(UsageMeter, "measure", lambda _: Usage(stopped=True))
    watch = SupervisorWatch(SimpleNamespace(), SupervisorConf(stall_timeout_s=3))
    attempt = Mock()
    decode = Replica(Identity("decode-0", 0), "decode", None, attempts={"0.1": attempt})
    for second in range(15):
        watch.heard_status(decode, StatusReport([], steps=7, busy=True, ticks=second * is_moving))
        watch.round([decode], 1.0)
    assert watch.unready().code == "actor_hung"
    assert attempt.fail.called != is_moving
