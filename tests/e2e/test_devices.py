"""Through HTTP, the Ascend back end serves transformers' answers and its faults are supervised.

The NPU is simulated, and refuses any step that makes the host wait. Where there is a real card of
either kind, the last test runs on it.
"""

import asyncio
import subprocess
import sys
from contextlib import contextmanager

import pytest

from actors.api.inputs.tokenizer.chat import ChatTokenizer
from bench.checkpoints.builders import VOCAB, qwen2, qwen2_5_vl
from bench.checkpoints.gptq import write_gptq
from bench.checkpoints.qwen3_vl import qwen3_vl
from npu.platform.cards import present
from supervisor.drill.server import Server
from tests.e2e.conftest import STRIKABLE
from tests.e2e.harness import chat, healed, picture, restarts, send, succeeds, until
from tests.e2e.parity import QUESTION, STORY, Served, two_images
from tests.npu.simulated.machine import Machine
from tests.oracle import Oracle

pytestmark = pytest.mark.heavy

PIXELS = "model.processor.max_pixels=50000"


@contextmanager
def serve(folder, floats, *settings, env=None):
    vocabulary = ChatTokenizer(folder, None).vocabulary
    ids = {vocabulary.bytes_of(token): token for token in range(VOCAB) if vocabulary.is_text(token)}
    sizes = ("engine.kv_cache_mb=16", "engine.max_batch_tokens=100", "engine.max_sequences=4")
    # A canary would use up a fault that was put on the card for a request.
    settings = ("supervisor.integrity_interval_s=3600", *settings)
    with Server(f"model.name={folder}", *sizes, *STRIKABLE, *settings, env=env) as server:
        yield Served(server, Oracle(floats), ids, tolerance=0.1)


async def ask_several(served, session, images=()):
    """Prompts that span blocks and chunks, in one batch; then one whose prefix is cached."""
    await asyncio.gather(
        served.ask(session, STORY * 9, tokens=20),
        served.ask(session, QUESTION, images, top_p=0.9, top_k=50, repetition_penalty=1.2),
        served.ask(session, STORY, temperature=0, top_logprobs=3),
    )
    assert await served.ask(session, STORY * 9 + QUESTION) < 128


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("ascend"))


@pytest.fixture(scope="module")
def ascend(machine, tmp_path_factory):
    folder = qwen2_5_vl(tmp_path_factory.mktemp("qwen"))
    settings = ("model.device=npu", "model.on_self_test_failure=refuse")
    settings += ("supervisor.integrity_interval_s=0",)
    cards = ("encoder.devices=[[0]]", "prefill.devices=[[0]]", "decode.devices=[[1]]")
    with serve(folder, folder, *settings, *cards, PIXELS, env=machine.env) as served:
        yield served


def pid(server, name):
    return server.actors()[name]["pid"]


async def test_ascend_serves_qwen2_5_vl_with_decode_graphs(ascend, machine, session):
    server = ascend.server
    assert 'model.device = "npu": npu, in bfloat16; 2 x 16,384 MB' in server.log()
    assert server.actors()["decode-0"]["devices"] == ["npu:1"]
    machine.has_replayed(pid(server, "decode-0"))
    await ask_several(ascend, session, two_images(0))
    assert machine.has_replayed(pid(server, "decode-0"))


async def test_ascend_adds_deepstack_over_hccl_in_steps_that_a_graph_could_replay(
    tmp_path, session
):
    machine, folder = Machine(tmp_path), qwen3_vl(tmp_path / "model")
    settings = ("model.device=npu", "model.on_self_test_failure=refuse", "prefill.replicas=0")
    settings += ("decode.tensor_parallel=2", "encoder.devices=[[0]]", "decode.devices=[[0,1]]")
    settings += ("engine.max_batch_tokens=1", "model.processor.max_pixels=65536")
    with serve(folder, folder, *settings, env=machine.env) as served:
        machine.has_replayed(pid(served.server, "decode-0.rank-1"))
        await served.ask(session, "1", frames=served.frames(0)[:4], tokens=4)
        assert machine.has_replayed(pid(served.server, "decode-0.rank-1"))


async def test_ascend_2_7_1_serves_gptq_over_hccl_without_the_operators_that_fail(
    tmp_path, session
):
    machine = Machine(tmp_path, "2.7.1", WRONG="npu_swiglu", MISSING="npu_rotary_mul")
    quantized, floats = write_gptq(qwen2(tmp_path / "source"), tmp_path, desc_act=True)
    settings = ("model.device=npu", "prefill.replicas=0", "decode.tensor_parallel=2")
    with serve(quantized, floats, *settings, env=machine.env) as served:
        server = served.server
        assert "swiglu failed its self-test on npu:1: it is off by" in server.log()
        assert "; plain torch for swiglu, rotate; decode graphs; a peak" in server.log()
        machine.has_replayed(pid(server, "decode-0.rank-1"))
        await ask_several(served, session)
        assert machine.has_replayed(pid(server, "decode-0.rank-1"))

        before = restarts(server)
        machine.inject(pid(server, "decode-0.rank-1"), "NPU out of memory. Tried to allocate 2 GiB")
        await served.ask(session, STORY)
        assert "RankOutOfMemory" in server.log()
        assert restarts(server) == before


async def test_ascend_ranks_all_decode_eagerly_if_ones_graph_is_wrong(tmp_path, session):
    machine, folder = Machine(tmp_path, STALE_GRAPHS="1"), qwen2(tmp_path / "model")
    settings = ("model.device=npu", "prefill.replicas=0", "decode.tensor_parallel=2")
    with serve(folder, folder, *settings, env=machine.env) as served:
        assert served.server.log().count("the decode graph failed its self-test") == 2
        machine.has_replayed(pid(served.server, "decode-0.rank-0"))
        await served.ask(session, STORY)
        assert not machine.has_replayed(pid(served.server, "decode-0.rank-0"))


async def test_ascend_decodes_eagerly_after_a_capture_that_ended_the_worker(tmp_path, session):
    machine = Machine(tmp_path, BROKEN_CAPTURE="0", PEAK=str(3 << 30))
    folder, env = qwen2(tmp_path / "model"), machine.env | {"TASK_QUEUE_ENABLE": "2"}
    with serve(folder, folder, "model.device=npu", "prefill.replicas=0", env=env) as served:
        await served.ask(session, STORY)
        decode, log = served.server.actors()["decode-0"], served.server.log()
        assert decode["restarts"] == 1 and "107027" in decode["last_exit"]["detail"]
        assert "so decoding is eager" in log and not machine.has_replayed(decode["pid"])
        assert "TASK_QUEUE_ENABLE is set to 1 in place of 2" in log
        assert "the warm-up exceeded the memory plan on npu:0, with a peak of 3,072 MB" in log


async def test_ascend_names_the_one_rank_of_four_whose_kernel_hangs(tmp_path, session):
    """It hangs inside a decode graph, and every host has launched equally far."""
    machine, folder = Machine(tmp_path, cards="0,1,2,3"), qwen2(tmp_path / "model")
    settings = ("model.device=npu", "prefill.replicas=0", "decode.tensor_parallel=4")
    with serve(folder, folder, *settings, "engine.max_sequences=1", env=machine.env) as served:
        server = served.server
        machine.has_replayed(leader := pid(server, "decode-0.rank-0"))
        stream = send(session, server, chat(tokens=400))
        await until(lambda: machine.has_replayed(leader))
        machine.inject(pid(server, "decode-0.rank-2"), "hang a kernel")
        outcome = await stream
        assert outcome.error == "actor_hung" and "decode-0.rank-2" in outcome.error_message
        assert "equally far" not in outcome.error_message


@pytest.mark.parametrize("actor", ["encoder-0", "prefill-0", "decode-0"])
async def test_ascend_survives_a_refused_allocation(ascend, machine, session, actor):
    server, before = ascend.server, restarts(ascend.server)
    machine.inject(pid(server, actor), "NPU out of memory. Tried to allocate 2.00 GiB")
    outcome = await send(session, server, chat(None, picture()))
    # A prompt is tried again in smaller steps. An image and a copy of KV are not.
    assert outcome.error == (None if actor == "prefill-0" else "device_error")
    await succeeds(session, server, chat(None, picture()))
    assert restarts(server) == before


@pytest.mark.parametrize(
    ("actor", "fault", "reason", "detail"),
    [
        ("encoder-0", "out of memory. The Inner error is reported as above", "crashed", "Inner"),
        ("prefill-0", "hang", "stalled", "no progress"),
        ("prefill-0", "read back", "crashed", "makes the host wait inside LanguageRunner"),
    ],
)
async def test_ascend_restarts_a_worker_after_any_other_fault(
    ascend, machine, session, actor, fault, reason, detail
):
    server, before = ascend.server, restarts(ascend.server)
    machine.inject(pid(server, actor), fault)
    assert (await send(session, server, chat(None, picture()))).error is not None
    await healed(server, before, actor)
    last_exit = server.actors()[actor]["last_exit"]
    assert last_exit["reason"] == reason and detail in last_exit["detail"]
    await succeeds(session, server, chat(None, picture()))


@pytest.mark.parametrize("actor", ["encoder-0", "decode-0"])
async def test_ascend_restarts_a_worker_that_fails_everything(ascend, machine, session, actor):
    server, before = ascend.server, restarts(ascend.server)
    machine.inject(pid(server, actor), "nan")
    for _ in range(3):
        assert restarts(server) == before
        assert (await send(session, server, chat(None, picture()))).error == "device_error"
    await healed(server, before, actor)
    assert "keep failing" in server.actors()[actor]["last_exit"]["detail"]


async def test_ascend_waits_for_a_dead_workers_memory_and_gives_up_a_card_at_its_second_fault(
    ascend, machine, session
):
    server, before = ascend.server, restarts(ascend.server)
    fault = "NPU function error: HBM MULTI BIT ECC ERROR, error code is 507054"
    machine.taken(0).touch()
    machine.inject(pid(server, "prefill-0"), fault)
    assert (await send(session, server, chat())).error is not None
    await until(lambda: "npu:0 has 0 MB free" in server.log())
    assert server.actors()["prefill-0"]["state"] != "ready"
    machine.taken(0).unlink()
    # A memory fault replaces the card's keeper, and so its other worker too.
    await healed(server, before, "prefill-0", "keeper-0", "encoder-0")

    machine.inject(pid(server, "prefill-0"), fault)
    assert (await send(session, server, chat())).error is not None
    await until(lambda: server.actors()["prefill-0"]["state"] == "failed")
    await until(lambda: "physical id 4; Health : Alarm on 4" in str(server.admin("/admin/events")))


def run(*arguments, env=None):
    command = [sys.executable, "-m", "supervisor", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def test_doctor_reports_each_ascend_card_and_the_operator_that_fails(tmp_path):
    model = qwen2(tmp_path / "model")
    env = Machine(tmp_path, WRONG="npu_swiglu").env
    result = run("doctor", "--set", "model.device=npu", "--set", f"model.name={model}", env=env)
    assert result.returncode == 1, result.stderr
    assert "npu:1 (card 5), Simulated910B, 16,384 MB, Health : Alarm on 5" in result.stdout
    assert result.stdout.count("swiglu: FAILED") == result.stdout.count("paged_attention: ok") == 2
    assert result.stdout.count("sampler: ok") == 2
    assert result.stdout.count("_attention over 8,192 keys: ") == 4


def test_a_trial_of_the_full_doctor_passes_on_the_cpu_and_writes_its_report(tmp_path):
    flags = ("--full", "--shrink", "16", "--report", str(file := tmp_path / "report.txt"))
    result = run("doctor", "--set", "model.device=cpu", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert file.read_text() == result.stdout
    assert ", transformers " in result.stdout and "its vision tower: " in result.stdout
    assert "one stream: " in result.stdout and " s: actor_hung " in result.stdout
    assert result.stdout.count("32 logprobs differ by 0.0") == 3


def test_asking_for_an_absent_npu_is_one_line_that_says_what_to_install(tmp_path):
    if present("npu"):
        pytest.skip("this host has an NPU")
    (conf := tmp_path / "npu.toml").write_text(
        f'[model]\nname = "{qwen2(tmp_path)}"\ndevice = "npu"'
    )
    result = run("--conf", str(conf), "--check")
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and "CANN" in line and "torch_npu" in line


@pytest.mark.parametrize("graphs", ["false", "true"])
@pytest.mark.parametrize("kind", ["npu", "cuda"], ids=["ascend-device", "cuda-device"])
async def test_a_real_card_serves_qwen2_5_vl_in_gptq(tmp_path, session, kind, graphs):
    if not present(kind):
        pytest.skip(f"this host has no {kind} card")
    quantized, floats = write_gptq(qwen2_5_vl(tmp_path / "source"), tmp_path)
    settings = (f"model.device={kind}", "model.on_self_test_failure=refuse", PIXELS)
    with serve(quantized, floats, *settings, f"engine.graphs={graphs}") as served:
        await ask_several(served, session, two_images(0))
