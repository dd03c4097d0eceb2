"""A runner's memory, as its keeper holds it. With no keeper that can share, it is the worker's."""

import logging
import math
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial

import torch
from torch import Tensor

from actors.keeper.client import mapping
from actors.keeper.client.connection import Connection
from actors.keeper.client.regions import Regions
from actors.keeper.client.weights import KeptWeights
from actors.keeper.host_regions import HUGE_PAGE
from actors.keeper.protocol import PROBE_BYTE, Attached, OpenTensor, Remember
from npu.backends.base import Backend
from npu.backends.self_test.findings import explain
from npu.config.identity import fingerprint
from npu.config.spec import ModelError, ModelSpec
from npu.kept.memory import Memory
from npu.platform.claim import wait_for_memory
from npu.weights.store import WeightStore
from supervisor.ipc.messages import Implicate
from supervisor.runtime.context import Context

log = logging.getLogger(__name__)


class KeptMemory(Memory):
    """Without `has_keeper` it acts as its base class does."""

    def __init__(
        self, context: Context, model: ModelSpec, tick: Callable[[str], None], *, has_keeper: bool
    ) -> None:
        self._context, self._model, self._tick = context, model, tick
        self.is_shared = has_keeper
        self._connection = Connection(context)
        self.notice = self._connection.notice
        self._attached = Attached(False, {})
        self._weights: KeptWeights | None = None
        self._is_unproven = False
        # Comes before every name of a further model, such as a draft.
        self._prefix = ""
        # By the address of each part of the pool: the address up to which it has huge pages.
        self._huge_up_to: dict[int, int] = {}

    async def attach(self) -> None:
        """Call it before a runner is made."""
        if self.is_shared:
            self._attached = await self._connection.attach()

    def implicate_keeper(self) -> None:
        """Until `absolve_keeper`, a successor's death is put down to what it has inherited."""
        self._is_unproven = self.is_shared and self._attached.has_predecessor
        if self._is_unproven:
            self._context.tell_supervisor(Implicate("it died on kept memory before its first step"))

    def absolve_keeper(self) -> None:
        if self._is_unproven:
            self._is_unproven = False
            self._context.tell_supervisor(Implicate(""))

    # On the runner's thread.

    def weights(self, backend: Backend, part: str, need_bytes: int) -> WeightStore:
        self._regions = Regions(self._connection, backend.device, self._tick)
        if self.is_shared and not self._prefix and (failure := self._why_not_shared(backend)):
            self._do_without_keeper(f"{backend.device} cannot share its memory: {failure}")
            free = partial(
                torch.get_device_module(backend.device).mem_get_info, backend.device.index
            )
            wait_for_memory(str(backend.device), lambda: free()[0], need_bytes, self._tick)
        if not self.is_shared:
            return super().weights(backend, part, need_bytes)
        model = self._model
        packing = (model.dtype, backend.packing, *backend.replaced)
        key = "/".join([fingerprint(model) or model.folder, self._prefix + part, *packing])
        self._weights = KeptWeights(self._connection, self._regions, key, self._tick, self._prefix)
        return self._weights

    def beside(self, name: str) -> Memory:
        further = copy(self)
        further._prefix, further._weights = f"{name} ", None
        return further

    def publish_weights(self) -> None:
        if self._weights is not None:
            self._weights.publish()

    def allocate(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        if not self.is_shared:
            return super().allocate(name, shape, dtype, device)
        size, name = (
            math.prod(shape) * dtype.itemsize,
            f"{self._prefix}{name} {list(shape)} {dtype}",
        )
        region = self._regions.ask_for(OpenTensor(name, size, on_host=device.type == "cpu"))
        return self._regions.open(region, shared=True).view(dtype).view(tuple(shape))

    def mark_in_use(self, part: Tensor) -> None:
        """A part that is smaller than a huge page stays as it is, so an idle pool takes nothing."""
        start, end = part.data_ptr(), part.data_ptr() + part.nbytes
        done = self._huge_up_to.get(start, start)
        if self.is_shared and part.nbytes >= HUGE_PAGE and end > done:
            mapping.use_huge_pages(done, end)
            self._huge_up_to[start] = end - end % -HUGE_PAGE
            self._tick("KV checksums")

    def recall(self, name: str) -> float | None:
        return self._attached.measurements.get(self._prefix + name)

    def remember(self, name: str, value: float) -> None:
        if self.is_shared:
            self._connection.ask(Remember(self._prefix + name, value))

    def _why_not_shared(self, backend: Backend) -> str:
        """The self-test: this process must see what the keeper has written to its card."""
        if (probe := self._attached.probe) is None:
            return self._attached.failure
        try:
            seen = backend.download(self._regions.open(probe, shared=False))
        except Exception as error:
            return explain(error, backend.device)
        return "" if bool((seen == PROBE_BYTE).all()) else "the keeper's bytes read back changed"

    def _do_without_keeper(self, why: str) -> None:
        if self._context.is_standby:
            raise ModelError(f"{why}; a standby needs that")
        advice = "set memory.keeper = false, so that the memory plan counts each copy"
        log.warning("%s; this worker loads for itself, and its KV ends with it; %s", why, advice)
        self.is_shared = False
