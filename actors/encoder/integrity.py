"""An encoder as its checks see it. Its canary is an image of one embedding row."""

from collections.abc import AsyncIterator

import numpy as np
import torch

from actors.integrity.canary import Reading
from actors.integrity.checks import Finding
from actors.integrity.inspector import Inspector
from actors.integrity.schedule import Cost
from npu.config.identity import cache_key
from npu.config.spec import ModelError, ModelSpec
from npu.runner.vision import VisionRunner
from supervisor.runtime.context import Context
from supervisor.runtime.work_thread import WorkThread


class CheckedEncoder:
    def __init__(
        self, context: Context, worker: WorkThread, runner: VisionRunner, model: ModelSpec
    ) -> None:
        assert model.vision is not None
        self._runner, self._dtype = runner, getattr(torch, model.dtype)
        self._inspector = Inspector(context, worker, runner, ranks=1)
        side = model.vision.patch_size * model.vision.merge
        # Stripes, since a blank image would hide the weights that its zeros are multiplied by.
        stripes = np.arange(3 * side * side, dtype=np.float32) % 17 / 8 - 1
        self._pixels = stripes.reshape(3, side, side).astype(np.float32)
        self.members: tuple[str, ...] = (context.who.name,)
        self.baseline_key = f"{cache_key(model)}; encoder; {runner.numerics}"

    async def canary(self, *, traced: bool) -> Reading | Exception:
        return await self._inspector.run(self._read)

    async def scrub(self) -> AsyncIterator[Finding | None]:
        is_done, from_start = False, True
        while not is_done:
            is_done, damage = await self._inspector.scrub(from_start=from_start)
            from_start = False
            yield Finding(0, damage) if damage else None

    def take_cost(self) -> Cost:
        return self._inspector.take_cost()

    def _read(self) -> Reading | Exception:
        try:
            [row] = self._runner.embed([[self._pixels.copy()]])
        except ModelError:
            raise  # its files have changed, which ends the actor
        except Exception as error:
            return error
        return Reading(torch.frombuffer(row, dtype=self._dtype).tolist())
