"""Shares a card's memory between processes, through torch's IPC. torch_npu has the same calls.

torch counts an export as in use until its importer lets go, which a killed process never does. So
importers never let go, and the owner does it for them when all of them have gone.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from npu.platform.kinds import KINDS


class Export(NamedTuple):
    """What `rebuild_cuda_tensor` takes after the class, the layout and the dtype."""

    device: int
    handle: bytes
    storage_bytes: int
    storage_offset: int
    requires_grad: bool
    counter_file: bytes
    counter_offset: int
    event: bytes | None
    waits_for_event: bool


_imported: list[Tensor] = []


def export(memory: Tensor) -> Export:
    """`memory` is a whole allocation of bytes, which the card has finished writing."""
    reduce: Callable[[Tensor], Any] = reductions.reduce_tensor  # torch_npu has replaced it by now
    _, arguments = reduce(memory)
    return Export(*arguments[6:])


def open_export(kind: str, exported: Export, size: int) -> Tensor:
    """The same bytes, in another process and for the rest of its life. Call it once for each."""
    rebuild = resolve_name(KINDS[kind].rebuild_shared)
    layout = (torch.Size([size]), (1,), 0)
    memory: Tensor = rebuild(Tensor, *layout, torch.TypedStorage, torch.uint8, *exported)
    _imported.append(memory)
    return memory


def release(kind: str, exported: Export) -> None:
    """Lets the owner free an export. No process may have it open."""
    decrement = getattr(torch.UntypedStorage, KINDS[kind].release_shared)
    decrement(exported.counter_file, exported.counter_offset)
