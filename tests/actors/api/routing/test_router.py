import asyncio
from types import SimpleNamespace

import pytest

from actors.api.lifecycle.attempt import Replica
from actors.api.lifecycle.request_state import RequestState
from actors.api.routing.router import Router
from conf.schema import RouterConf
from supervisor.ipc.messages import Census, Down, Identity
from supervisor.runtime.clock import AwakeClock
from tests.stepped_clock import SteppedClock

COUNTS = {"prefill": 1, "decode": 1}


def make_router(clock, **conf):
    args = SimpleNamespace(
        router=RouterConf(**conf), replicas=COUNTS, prefill_capacity=0, decode_capacity=0
    )
    args.model, args.keeps_kv = SimpleNamespace(block_size=16), True
    return Router(args, clock)


async def test_readiness_waits_for_a_first_start_and_not_for_a_stage_that_scaling_added():
    router = make_router(AwakeClock())
    router.add(Replica(Identity("decode-0", 0), "decode", link=None))
    router.expect(Census(replicas=COUNTS, starting=["prefill"]))
    assert not router.can_serve()

    router.expect(Census(replicas=COUNTS))
    assert (router.can_serve(), router.degraded()) == (True, ["prefill"])


class Restart:
    """The only decode replica has died, and its last load took 300 s."""

    def __init__(self, **conf):
        self.clock = SteppedClock()
        self.router = make_router(self.clock, **conf)
        self.router.remove(Down(Identity("decode-0", 0), "decode", "crashed", "killed by SIGKILL"))

    async def wait(self, *, resumed):
        self.state = state = RequestState("a", 0, 0.0, set())
        state.resumed = resumed
        task = asyncio.create_task(self.router.ready("decode", state))
        await self.clock.advance(0)
        return task

    async def run(self, seconds, *, loading, **fields):
        for step in range(2 * seconds):
            loading_s = {"decode": step / 2} if loading else {}
            last = {"decode": 300.0, "prefill": 900.0}
            census = Census(replicas=COUNTS, loading_s=loading_s, last_load_s=last, **fields)
            self.router.expect(census)
            await self.clock.advance(0)
            await self.clock.advance(0.5)


@pytest.mark.parametrize("stage_wait_s", [0, 5, 20])
async def test_a_resumed_request_waits_for_a_long_load_and_a_new_one_does_not(stage_wait_s):
    restart = Restart(stage_wait_s=stage_wait_s)
    resumed, new = await restart.wait(resumed=True), await restart.wait(resumed=False)
    if stage_wait_s:
        await restart.run(stage_wait_s - 1, loading=True)
        assert not new.done()
        await restart.run(1, loading=True)
    assert new.exception().code == "stage_unavailable"
    assert f"within {stage_wait_s} s; decode-0" in new.exception().message
    await restart.run(300, loading=True)
    restart.router.add(successor := Replica(Identity("decode-0", 1), "decode", link=None))
    assert await resumed == [successor]


async def test_successors_that_keep_failing_end_the_wait_with_their_reason():
    restart = Restart()
    resumed = await restart.wait(resumed=True)
    why = {"decode": "decode-0 cannot start: no card"}
    for back_off_s in (1, 2, 4):
        assert not resumed.done()
        await restart.run(8, loading=True)
        await restart.run(back_off_s, loading=False, why_down=why)
    assert restart.state.served_s == 3 * 8
    assert resumed.exception().message.endswith("SIGKILL; decode-0 cannot start: no card")


async def test_the_last_census_of_a_silent_supervisor_keeps_no_request_waiting():
    restart = Restart()
    resumed = await restart.wait(resumed=True)
    await restart.run(10, loading=True)
    for _ in range(7):
        await restart.clock.advance(1)
    assert resumed.exception().code == "stage_unavailable"


async def test_retry_after_is_what_remains_of_the_last_load_time():
    restart = Restart()
    await restart.run(1, loading=False)
    assert restart.router.retry_after_s() == 300
    await restart.run(101, loading=True)
    assert restart.router.retry_after_s() == 200
    await restart.run(400, loading=True)
    assert restart.router.retry_after_s() == 1
    await restart.run(1, loading=False)
    restart.router.add(Replica(Identity("decode-0", 1), "decode", link=None))
    assert restart.router.retry_after_s() == 1
