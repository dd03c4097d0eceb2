import asyncio
from types import SimpleNamespace

import pytest

from supervisor.runtime import clock as clocks
from supervisor.runtime.clock import AwakeClock
from tests.supervisor.harness import until


@pytest.fixture
def wall(monkeypatch):
    wall = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(clocks, "time", SimpleNamespace(monotonic=lambda: wall.now))
    return wall


async def test_it_keeps_time_while_the_process_runs_and_skips_a_pause(wall):
    clock = AwakeClock()
    wall.now += 0.25
    assert clock.now() == 0.25

    wall.now += 3600
    after_pause = clock.now()
    assert 0.25 <= after_pause < 1
    await until(lambda: clock._pulse_at == wall.now)
    wall.now += 0.25
    assert clock.now() == pytest.approx(after_pause + 0.25)


async def test_a_timeout_fires_on_this_clock_and_not_on_the_loops(wall):
    clock = AwakeClock()

    async def wait():
        async with clock.timeout(0.01):
            await asyncio.Event().wait()

    waiting = asyncio.create_task(wait())
    assert not (await asyncio.wait([waiting], timeout=0.1))[0]
    wall.now += 0.02
    await until(waiting.done)
    assert isinstance(waiting.exception(), TimeoutError)


async def test_a_timeout_that_was_left_in_time_never_fires(caplog):
    async with AwakeClock().timeout(0.001):
        pass
    await asyncio.sleep(0.02)  # timers fire in order, so its own has had its turn
    assert caplog.records == []
