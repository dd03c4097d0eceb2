"""Regions of a card's memory. Only a card's keeper imports this, and with it torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from actors.keeper.protocol import PROBE_BYTE, Region
from npu.backends.self_test.findings import explain
from npu.kept import card_ipc
from npu.platform.claim import claim
from npu.platform.errors import ErrorGuard

_PROBE_BYTES = 4096
# No operator is given 2**31 elements or more.
_FILLED_AT_ONCE = 1 << 30


class CardRegions:
    """To be called from one thread. Any method may raise DeviceFault."""

    def __init__(self, kind: str, card: int, tick: Callable[[str], None]) -> None:
        self._kind, self._tick, self._guard = kind, tick, ErrorGuard(f"{kind}:{card}")
        self._held: dict[Region, Tensor] = {}
        self.held_bytes = 0
        # A region for the workers' self-test, or else why the driver cannot share one.
        self.probe: Region | None = None
        self.failure = ""
        with self._guard:
            self._device = claim(kind, card, 0, tick)
            self._runtime = torch.get_device_module(kind)
            filled = self._filled(_PROBE_BYTES, PROBE_BYTE)
            try:
                self.probe = self._export(filled)
            except Exception as error:
                self.failure = explain(error, self._device)

    def allocate(self, size: int) -> Region:
        """Zeros. Raises MemoryError."""
        with self._guard:
            return self._export(self._filled(size, 0))

    def free(self, regions: list[Region]) -> None:
        with self._guard:
            for region in regions:
                card_ipc.release(self._kind, card_ipc.Export(*region.export))
                del self._held[region]
                self.held_bytes -= region.size
            self._runtime.ipc_collect()
            self._runtime.empty_cache()

    def _filled(self, size: int, byte: int) -> Tensor:
        memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        for start in range(0, size, _FILLED_AT_ONCE):
            memory[start : start + _FILLED_AT_ONCE].fill_(byte)
        self._runtime.synchronize()  # no event crosses with Ascend's memory
        self._tick("allocating")
        return memory

    def _export(self, memory: Tensor) -> Region:
        self._held[region := Region(len(memory), export=tuple(card_ipc.export(memory)))] = memory
        self.held_bytes += region.size
        return region
