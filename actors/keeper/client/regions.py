"""Turns a keeper's regions into tensors of bytes, on the host or on a card."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from actors.keeper.client import mapping
from actors.keeper.client.connection import Connection
from actors.keeper.protocol import NewSlab, NoMemory, OpenTensor, Region
from npu.kept import card_ipc
from npu.platform.claim import retry_while_memory_is_freed


class Regions:
    def __init__(
        self, connection: Connection, device: torch.device, tick: Callable[[str], None]
    ) -> None:
        self.device, self._connection, self._tick = device, connection, tick

    def ask_for(self, message: NewSlab | OpenTensor) -> Region:
        """Raises MemoryError if the card stays full."""

        def ask() -> Region:
            if isinstance(answer := self._connection.ask(message), NoMemory):
                raise MemoryError(f"its keeper found no {message.size >> 20:,} MB: {answer.why}")
            assert isinstance(answer, Region)
            return answer

        return retry_while_memory_is_freed(str(self.device), ask, self._tick)

    def open(self, region: Region, *, shared: bool) -> Tensor:
        """On a card, what is not `shared` is merely not meant to be written."""
        self._tick("mapping kept memory")
        if region.export:
            exported = card_ipc.Export(*region.export)
            return card_ipc.open_export(self.device.type, exported, region.size)
        fd = self._connection.descriptor(region)
        try:
            return mapping.map_bytes(fd, region.size, shared=shared)
        finally:
            os.close(fd)
