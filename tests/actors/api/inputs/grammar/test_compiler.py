"""The compiler's processes. Only those that a compiler of the test's own started are signalled."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import msgspec
import pytest
from huggingface_hub import snapshot_download

from actors.api.errors import ApiError
from actors.api.inputs.grammar.compiler import CompileLimits, GrammarCompiler
from actors.api.inputs.grammar.constraint import Grammar, Json, Regex
from npu.config.spec import read_spec
from supervisor.ipc.messages import LastExit
from supervisor.process.auxiliary import Auxiliaries
from supervisor.runtime.clock import AwakeClock
from tests.costly_schema import costly_schema

# Far beyond any test's duration, so that only the behaviour under test can end a costly compile.
UNHURRIED = 3600


def costly():
    return Json("guided_json", json.dumps(costly_schema()))


def cheap(text="a"):
    return Regex("guided_regex", text)


@pytest.fixture(scope="module")
def spec():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return read_spec(snapshot_download(name, allow_patterns=["*.json"]))


class Compiler(GrammarCompiler):
    """Shows its processes, and counts the compiles that reach them."""

    def __init__(self, model, limits):
        self.statuses, self.compiles = [], 0
        self.auxiliaries = Auxiliaries("api-0", AwakeClock(), self.statuses.append)
        super().__init__(model, self.auxiliaries, limits)

    def pids(self):
        return [child.status().pid for child in self.auxiliaries.children]

    def losses(self):
        return [each.last_exit for each in self.statuses if each.state == "restarting"]

    async def _compile(self, *args):
        self.compiles += 1
        return await super()._compile(*args)


@pytest.fixture
async def make(spec):
    compilers = []

    def make(model=spec, **limits):
        compilers.append(Compiler(model, CompileLimits(**limits)))
        return compilers[-1]

    yield make
    for compiler in compilers:
        await compiler.auxiliaries.close()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def stat(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None


async def busy(compiler):
    """Starts a costly compile on a warm worker, and returns once that burns CPU."""
    await compiler.compile(cheap())
    [pid] = compiler.pids()
    ticks = int(stat(pid)[11])
    task = asyncio.create_task(compiler.compile(costly()))
    await until(lambda: int(stat(pid)[11]) > ticks + 2)
    return task, pid


async def refusal(awaitable):
    with pytest.raises(ApiError) as caught:
        await awaitable
    return caught.value


async def test_identical_constraints_compile_once_in_a_process_that_stays_warm(make):
    compiler = make(cached_grammars=2)
    assert compiler.pids() == []
    [grammar] = set(await asyncio.gather(*(compiler.compile(cheap()) for _ in range(8))))
    assert await compiler.compile(cheap()) == grammar
    assert compiler.compiles == 1
    [pid] = compiler.pids()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        os.kill(pid, number)
    assert (await refusal(compiler.compile(cheap("(")))).param == "guided_regex"
    assert compiler.pids() == [pid]

    for text in "abab":  # "b" evicts the refusal, which was used longest ago
        await compiler.compile(cheap(text))
    assert (compiler.compiles, len(compiler._cache)) == (3, 2)


async def test_the_cache_is_bounded_in_size_too(make):
    compiler = make(cached_chars=1000)
    for letter in "abc":
        await compiler.compile(cheap(letter * 600))
    assert len(compiler._cache) == 1


async def test_a_compile_that_overruns_is_killed_refused_and_not_tried_again(make):
    compiler = make(quick_cpu_s=0.05, slow_cpu_s=0.1)
    error = await refusal(compiler.compile(costly()))
    assert (error.status, error.param) == (400, "guided_json")
    assert "0.1 s of CPU time" in error.message
    assert (await refusal(compiler.compile(costly()))).message == error.message
    assert compiler.compiles == 1
    assert compiler.losses() == [LastExit("requested", "killed by SIGPROF")] * 2


async def test_a_compile_too_long_for_the_quick_pool_finishes_in_the_slow_one(make):
    compiler = make(quick_cpu_s=0.001)
    schema = {"properties": {f"p{i}": {"maxLength": i} for i in range(500)}}
    assert "p499" in await compiler.compile(Json("guided_json", json.dumps(schema)))
    [_, pid] = compiler.pids()
    assert os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, 0)


async def test_a_costly_compile_holds_up_no_other_and_dies_when_its_last_client_leaves(make):
    compiler = make(quick_cpu_s=UNHURRIED)
    first, pid = await busy(compiler)
    second = asyncio.create_task(compiler.compile(costly()))
    await asyncio.sleep(0)
    first.cancel()
    await compiler.compile(cheap("b"))
    assert not second.done()
    assert stat(pid)[0] == "R"
    second.cancel()
    await until(lambda: stat(pid) is None)


async def test_a_worker_that_is_killed_from_outside_costs_no_request(make):
    compiler = make()
    await compiler.compile(cheap())
    [pid] = compiler.pids()
    os.kill(pid, signal.SIGKILL)
    assert "b" in await compiler.compile(cheap("b"))
    assert pid not in compiler.pids()


async def test_a_frozen_worker_is_named_and_replaced_and_costs_no_request(make):
    compiler = make()
    await compiler.compile(cheap())
    [pid] = compiler.pids()
    os.kill(pid, signal.SIGSTOP)
    assert "b" in await compiler.compile(cheap("b"))
    [loss] = compiler.losses()
    assert loss.reason == "silent"
    assert 2 <= float(loss.detail.split()[3]) < 3
    await until(lambda: stat(pid) is None)  # its successor does not wait for its death


async def test_a_worker_that_has_not_answered_is_killed_at_the_deadline(make):
    compiler = make()
    await compiler.compile(cheap())
    [pid] = compiler.pids()
    os.kill(pid, signal.SIGSTOP)
    compiler._limits = CompileLimits(deadline_s=0.05)
    error = await refusal(compiler.compile(cheap("b")))
    assert (error.status, error.code) == (429, "overloaded")
    await until(lambda: stat(pid) is None)


async def test_a_grammar_that_overflows_the_stack_is_refused(make):
    compiler = make(quick_cpu_s=UNHURRIED)
    chain = "".join(f"T{i}: T{i + 1}\n" for i in range(50_000))
    error = await refusal(compiler.compile(Grammar("g", f'start: T0\n{chain}T50000: "a"')))
    assert (error.status, error.param) == (400, "g")
    assert "overflows the stack" in error.message


async def test_a_tokenizer_that_llguidance_cannot_read_is_named_as_the_cause(make, spec, tmp_path):
    compiler = make(msgspec.structs.replace(spec, folder=str(tmp_path)))
    error = await refusal(compiler.compile(cheap()))
    assert (error.status, error.param) == (400, "guided_regex")
    assert "tokenizer" in error.message


async def test_a_busy_worker_dies_with_its_parent(spec):
    script = f"""
import asyncio, os, runpy
test = runpy.run_path({__file__!r})
async def main():
    limits = test["CompileLimits"](quick_cpu_s=120)
    spec = test["read_spec"]({spec.folder!r})
    _, pid = await test["busy"](test["Compiler"](spec, limits))
    print(pid, flush=True)
    os._exit(0)
asyncio.run(main())
"""
    parent = await asyncio.create_subprocess_exec(
        sys.executable, "-c", script, stdout=asyncio.subprocess.PIPE, cwd=Path(__file__).parents[5]
    )
    async with asyncio.timeout(60):
        pid = int(await parent.stdout.readline())
        await parent.wait()
    await until(lambda: (fields := stat(pid)) is None or fields[0] == "Z")
