"""The weight store that a keeper backs. One worker fills it, and all the others only map it."""

import logging
import time
from collections.abc import Callable, Iterator

import msgspec
import torch
from torch import Tensor

from actors.keeper.client import mapping
from actors.keeper.client.connection import Connection
from actors.keeper.client.regions import Regions
from actors.keeper.protocol import Loading, NewSlab, OpenWeights, Publish, Weights
from npu.weights.store import Tensors, WeightStore

log = logging.getLogger(__name__)

_ALIGNMENT = 512
# A memfd takes memory only where it is written, but each costs descriptors. A card's slab is exact.
_HOST_SLAB_BYTES = 1 << 30
_COPIED_AT_ONCE = 64 << 20
_POLL_S = 0.02


class _Place(msgspec.Struct, frozen=True, array_like=True):
    slab: int
    offset: int
    dtype: str
    shape: tuple[int, ...]


_Manifest = dict[str, dict[str, _Place]]


class KeptWeights(WeightStore):
    """Waits while another worker loads the same weights. That worker's watchdog bounds the wait.

    On the host the tensors are mapped copy-on-write, so a stray write ends with its worker.
    """

    def __init__(
        self,
        connection: Connection,
        regions: Regions,
        key: str,
        tick: Callable[[str], None],
        purpose: str = "",
    ) -> None:
        self._connection, self._regions, self._tick = connection, regions, tick
        self._on_host = regions.device.type == "cpu"
        self._held: dict[str, Tensors] = {}
        while isinstance(answer := connection.ask(OpenWeights(key, purpose)), Loading):
            tick(f"waiting for {answer.loader} to load")
            time.sleep(_POLL_S)
        self._manifest: _Manifest = {}
        self._slabs: list[Tensor] = []
        self._is_loading = not isinstance(answer, Weights)
        if isinstance(answer, Weights):
            log.info("its keeper has the weights, so it reads none")
            self._manifest = msgspec.msgpack.decode(answer.manifest, type=_Manifest)
            self._slabs = [regions.open(slab, shared=False) for slab in answer.slabs]
        # While it loads: each slab's writable form, the bytes used of the last, and where each
        # tensor that `get` has returned lies.
        self._writable: list[Tensor] = []
        self._used = 0
        self._places: dict[int, _Place] = {}

    def get(self, key: str, make: Callable[[], Tensors]) -> Tensors:
        if key in self._held:
            return self._held[key]
        if self._is_loading:
            self._manifest[key] = self._copy_in(make())
        if (places := self._manifest.get(key)) is None:
            log.warning("the keeper lacks %s, so this worker makes its own", key)
            return self._held.setdefault(key, make())
        tensors = self._held[key] = {name: _view(self._slabs, at) for name, at in places.items()}
        self._places |= {id(tensors[name]): place for name, place in places.items()}
        return tensors

    def __iter__(self) -> Iterator[tuple[str, Tensors]]:
        return iter(self._held.items())

    def publish(self) -> None:
        """Offers what was loaded to other workers. Its files must have been checked since."""
        if not self._is_loading:
            return
        self._is_loading = False
        if self._on_host:
            for slab in self._writable:
                mapping.drop_page_tables(slab)
        else:
            torch.get_device_module(self._regions.device).synchronize()
        self._connection.ask(Publish(msgspec.msgpack.encode(self._manifest)))

    def _copy_in(self, tensors: Tensors) -> dict[str, _Place]:
        new = [each for each in tensors.values() if id(each) not in self._places]
        size = sum(_aligned(each.nbytes) for each in new)
        if not self._writable or self._used + size > len(self._writable[-1]):
            self._add_slab(max(size, _HOST_SLAB_BYTES if self._on_host else _ALIGNMENT))
        return {name: self._places.get(id(it)) or self._append(it) for name, it in tensors.items()}

    def _add_slab(self, size: int) -> None:
        region, self._used = self._regions.ask_for(NewSlab(size)), 0
        self._writable.append(slab := self._regions.open(region, shared=True))
        self._slabs.append(self._regions.open(region, shared=False) if self._on_host else slab)

    def _append(self, tensor: Tensor) -> _Place:
        dtype = str(tensor.dtype).removeprefix("torch.")
        place = _Place(len(self._slabs) - 1, self._used, dtype, tuple(tensor.shape))
        self._used += _aligned(tensor.nbytes)
        target, source = _view(self._writable, place).view(-1), tensor.reshape(-1)
        for start in range(0, len(source), step := _COPIED_AT_ONCE // tensor.element_size()):
            part = target[start : start + step]
            if self._on_host:
                mapping.use_huge_pages(part.data_ptr(), part.data_ptr() + part.nbytes)
            part.copy_(source[start : start + step])
            self._tick("copying to the keeper")
        return place


def _view(slabs: list[Tensor], place: _Place) -> Tensor:
    dtype: torch.dtype = getattr(torch, place.dtype)
    size = torch.Size(place.shape).numel() * dtype.itemsize
    return slabs[place.slab][place.offset : place.offset + size].view(dtype).view(place.shape)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
