import asyncio
import os
import signal
import socket
from pathlib import Path

import pytest

from supervisor.ipc.messages import LastExit
from supervisor.process import auxiliary, auxiliary_process
from supervisor.process.auxiliary import Auxiliaries
from supervisor.process.auxiliary_process import AuxiliaryLost, AuxiliarySpec
from supervisor.runtime.clock import AwakeClock
from tests.supervisor.harness import children, until

SHORT_S = 0.6


class Family(Auxiliaries):
    def __init__(self):
        self.statuses = []
        super().__init__("owner", AwakeClock(), self.statuses.append)

    def echo(self, fault="", gate=""):
        """With `gate`, it does not become ready until that file exists."""
        entry = "tests.supervisor.process.echo:serve"
        options = {"variables": {"ECHO_GATE": str(gate)}, "limit_signals": (signal.SIGPROF,)}
        return self.start(AuxiliarySpec("echo", "echo_server", entry, fault, **options))

    def losses(self):
        return [each.last_exit for each in self.statuses if each.state == "restarting"]


@pytest.fixture
async def family():
    yield (family := Family())
    await family.close()


@pytest.fixture
def watchful(monkeypatch):
    """Not for every test: a process has no heartbeat while a large message crosses."""
    monkeypatch.setattr(auxiliary_process, "FROZEN_S", SHORT_S)


def sockets_of(pid):
    return sum(fd.is_socket() for fd in Path(f"/proc/{pid}/fd").iterdir())


async def call(process, message):
    await process.send(message)
    return await asyncio.wait_for(process.receive(str), 60)


async def test_large_messages_cross_whole_and_none_of_the_owners_descriptors_does(family):
    with socket.socket() as inheritable:
        inheritable.set_inheritable(True)
        process = family.echo().process()
    assert await call(process, text := "é" * 3_000_000) == text
    assert sockets_of(process.pid) == 1
    assert [each.state for each in family.statuses] == ["starting", "ready"]
    await family.close()
    assert family.statuses[-1].state == "stopped"
    assert process.pid not in children()


async def test_idle_and_busy_are_not_frozen_but_asleep_in_a_call_is(family, watchful):
    echo = family.echo()
    process = echo.process()
    assert await call(process, "spin") == "spin"
    await asyncio.sleep(2 * SHORT_S)
    assert family.losses() == []

    with pytest.raises(AuxiliaryLost, match="no heartbeat"):
        await call(process, "sleep")
    assert await call(echo.process(), "again") == "again"
    assert (echo.status().restarts, echo.status().last_exit.reason) == (1, "silent")


async def test_one_that_is_stopped_while_it_starts_is_replaced_with_nobody_asking(
    family, watchful, tmp_path
):
    echo = family.echo(gate=tmp_path / "go")
    os.kill(first := echo.status().pid, signal.SIGSTOP)
    (tmp_path / "go").touch()
    await until(lambda: echo.status().state == "ready")
    assert echo.status().pid != first
    assert echo.status().last_exit.detail.endswith("the process is stopped")


async def test_one_that_cannot_start_says_why_and_is_started_ever_less_often(family, monkeypatch):
    monkeypatch.setattr(auxiliary, "FIRST_BACKOFF_S", 3600)
    monkeypatch.setattr(auxiliary, "_STEADY_S", 3600)
    echo = family.echo("no\ndriver")
    await until(lambda: len(family.losses()) == 2)
    await asyncio.sleep(0.1)
    assert family.losses() == [LastExit("crashed", "RuntimeError: no driver")] * 2
    assert (echo.status().state, echo.status().pid) == ("restarting", None)
    with pytest.raises(AuxiliaryLost, match="no driver"):
        await echo.process().ready()


async def test_a_launch_that_the_host_refuses_is_tried_again(family, monkeypatch):
    def refuse(*args, **options):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    monkeypatch.setattr(auxiliary, "FIRST_BACKOFF_S", 0.01)
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_spawn", refuse)
        echo = family.echo()
    assert echo.status().last_exit.detail.startswith("could not be launched")
    await until(lambda: echo.status().state == "ready")


async def test_a_limits_signal_is_a_fault_only_before_the_process_is_ready(family, tmp_path):
    echo = family.echo(gate=tmp_path / "go")
    os.kill(echo.status().pid, signal.SIGPROF)
    (tmp_path / "go").touch()
    await until(lambda: echo.status().state == "ready")
    os.kill(echo.status().pid, signal.SIGPROF)
    await until(lambda: len(family.losses()) == 2)
    assert [loss.reason for loss in family.losses()] == ["crashed", "requested"]


async def test_arguments_may_be_larger_than_a_sockets_buffer(family):
    with pytest.raises(AuxiliaryLost, match=r"^RuntimeError: xxx"):
        await family.echo("x" * 300_000).process().ready()
