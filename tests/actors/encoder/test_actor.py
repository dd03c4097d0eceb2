"""The encoder's two threads, around a tower that waits until a test lets it go."""

import asyncio
import threading
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest
from PIL import Image

from actors.args import EncoderArgs
from actors.encoder import actor
from actors.encoder.queue import Stage
from actors.messages import Embed, Embedded, Failed, ImageFile
from npu.config.spec import read_spec
from supervisor.ipc.messages import Identity
from supervisor.runtime.fault_injection import Faults
from supervisor.runtime.work_thread import WorkThread
from tests.actors.encoder.test_images import saved
from tests.published import write_config

WHO = Identity("any", 0)
DEADLY = 13


class Runner:
    """An image is known by its width."""

    description, numerics, watch, is_asynchronous = "", "", None, False

    def __init__(self):
        self.batches, self.gate = [], threading.Event()

    def warm_up(self):
        pass

    def pixels(self, image, resolution):
        return [image.width]

    def embed(self, images):
        self.batches.append(widths := [width for [width] in images])
        assert self.gate.wait(60)
        if DEADLY in widths:
            raise MemoryError
        return [memoryview(bytes([width])) for width in widths]

    def is_finite(self, rows):
        return True


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    runner, tasks, replies = Runner(), [], []
    store = SimpleNamespace(has=AsyncMock(return_value=False), put=AsyncMock())
    monkeypatch.setattr(actor, "VisionRunner", lambda *_, **__: runner)
    monkeypatch.setattr(actor, "Stores", lambda _: {WHO: store})
    monkeypatch.setattr(actor, "watch_weights", AsyncMock())
    context = MagicMock(
        who=WHO, is_distrusted=False, faults=Faults(), timeouts=SimpleNamespace(stall_timeout_s=1)
    )
    context.stand_by = AsyncMock()
    context.worker = lambda name: WorkThread(name, MagicMock(), Faults(), 1)
    context.spawn = lambda job: tasks.append(asyncio.create_task(job))
    spec = read_spec(write_config(tmp_path, "qwen2.5-vl-7b-epd"))
    await (encoder := actor.Encoder(context, EncoderArgs(spec))).start()

    def send(width):
        file = ImageFile(saved(Image.new("RGB", (width, 1)), "PNG"))
        embed = Embed(str(width), width, WHO, 0, str(width), file, 4, (1, 2, 2))
        encoder.receive(embed, WHO, SimpleNamespace(post=replies.append))

    def ids(kind):
        return [int(reply.id) for reply in replies if isinstance(reply, kind)]

    yield SimpleNamespace(runner=runner, store=store, send=send, ids=ids, queue=encoder._queue)
    runner.gate.set()
    for task in tasks:
        task.cancel()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


async def send_behind_a_running_image(rig, widths):
    rig.send(1)
    await until(lambda: rig.runner.batches)
    for width in widths:
        rig.send(width)
    await until(lambda: len(rig.queue.at(Stage.PREPARED)) == len(widths))
    rig.runner.gate.set()


async def test_images_are_prepared_while_the_tower_runs_and_then_go_through_together(rig):
    await send_behind_a_running_image(rig, [2, 3, 4])
    await until(lambda: len(rig.ids(Embedded)) == 4)
    assert rig.runner.batches == [[1], [2, 3, 4]]
    stored = {digest: bytes(rows) for (digest, rows), _ in rig.store.put.await_args_list}
    assert stored == {str(width): bytes([width]) for width in (1, 2, 3, 4)}


async def test_an_image_that_fails_its_batch_fails_alone(rig):
    await send_behind_a_running_image(rig, [2, DEADLY, 14])
    await until(lambda: len(rig.ids(Embedded | Failed)) == 4)
    assert rig.runner.batches == [[1], [2, DEADLY, 14], [2], [DEADLY], [14]]
    assert (rig.ids(Embedded), rig.ids(Failed)) == ([1, 2, 14], [DEADLY])
