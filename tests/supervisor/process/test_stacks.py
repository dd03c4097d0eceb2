import asyncio
import os
from types import SimpleNamespace

from supervisor.health.watchdog import Usage
from supervisor.process.linux import UsageMeter
from supervisor.process.local_process import LocalProcess


async def test_a_dump_is_read_past_a_wait_for_a_core_and_no_further(monkeypatch):
    file = os.memfd_create("stacks")
    # What the process writes before each look at it, and its share of a core since the last.
    looks = [(b"first ", 0), (b"", 0), (b"", 0), (b"second", 0), (b"", 1), (b"", 1), (b"late", 1)]

    def measure(_):
        written, share = looks.pop(0)
        os.write(file, written)
        return Usage(cpu_share=share)

    monkeypatch.setattr(UsageMeter, "measure", measure)
    pid = SimpleNamespace(pid=0, signal=lambda _: None, status=asyncio.Future())

    assert await LocalProcess(pid, None, None, file).stacks(wake=False) == "first second"
    assert len(looks) == 1
