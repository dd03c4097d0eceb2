"""An engine that gets a request's images in batches."""

from types import SimpleNamespace

from actors.messages import Compute, Fetch, Fetched, Image, Request, Reserve, Token, Wait
from bench.checkpoints.qwen3_vl import qwen3_vl
from npu.config.spec import read_spec
from npu.multimodal.layout import ImageLayout
from supervisor.ipc.messages import Identity
from tests.actors.engine_core.harness import GREEDY, Engine

STORE, ROWS, FRAMES, BATCH = Identity("transfer-0", 0), 10, 20, 4


async def test_an_engine_holds_two_batches_at_most_and_others_go_on_while_it_waits(tmp_path):
    engine, held = Engine(read_spec(qwen3_vl(tmp_path)), max_batch_tokens=8), []
    await engine.core.start()

    async def get(digest, id):
        held.append(1 + len(engine.core._requests[id].embeddings))
        return memoryview(bytearray(ROWS * engine.spec.embedding_bytes_per_token))

    engine.core._stores = {STORE: SimpleNamespace(get=get)}
    layout = ImageLayout((5,) * ROWS, ((0, ROWS),), (1, 2, 5))
    images = tuple(Image(str(n), n * ROWS, layout) for n in range(FRAMES))
    tokens = [5] * (FRAMES * ROWS + 1)
    video = Request("video", 0, tokens, images, GREEDY, len(tokens) + 1, (), first_batch=BATCH)
    engine.send(Reserve(video))
    engine.send(Compute("video", STORE))

    assert len(await engine.generate([1, 2, 3], max_tokens=30)) == 30
    [status] = engine.status_report().statuses
    assert (status.wait, status.progress) == (Wait.PEER, BATCH * ROWS + BATCH)

    for count, images in enumerate(range(2 * BATCH, FRAMES + 1, BATCH), 1):
        await engine.until(lambda: len(engine.of("video", Fetched)) == count)  # noqa: B023
        assert not engine.of("video", Token)
        engine.send(Fetch("video", STORE, images))
    await engine.finish("video")
    assert len(held) == FRAMES and max(held) <= 2 * BATCH
    await engine.stop()
