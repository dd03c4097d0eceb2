"""`torch.npu` for the stand-in card: devices, events, graphs and collectives."""

import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar

import torch
from torch.multiprocessing import reductions
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from bench.real_size import shared
from bench.real_size.host_clock import HostClock
from bench.real_size.operators import OPERATORS
from bench.real_size.tensors import Cost, Rank, new_tensor

_CARDS, _MEMORY = 8, 1 << 40
_library = torch.library.Library("aten", "IMPL", "PrivateUse1")  # type: ignore[no-untyped-call]


def install() -> None:
    def empty(size: Any, stride: Any = None, *, dtype: Any = None, **_: Any) -> torch.Tensor:
        with Rank.clock:
            return new_tensor(size, dtype, stride)

    def arange(*bounds: int, dtype: Any = None, **_: Any) -> torch.Tensor:
        return empty([len(range(*bounds))], dtype=dtype or torch.int64).zero_()

    def host_empty(*shape: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        return plain_empty(*shape, **options)

    _setup_privateuseone_for_python_backend("npu", sys.modules[__name__])
    for name in ("empty.memory_format", "empty_strided"):
        _library.impl(name, empty)  # type: ignore[no-untyped-call]
    for name in ("arange", "arange.start", "arange.start_step"):
        _library.impl(name, arange)  # type: ignore[no-untyped-call]
    for name, operator in OPERATORS.items():
        setattr(torch.ops.npu, name, operator)
    plain_empty, torch.empty = torch.empty, host_empty  # type: ignore[assignment]
    torch.Tensor.pin_memory = torch.Tensor.clone  # type: ignore[method-assign, assignment]
    _install_sharing()


def _install_sharing() -> None:
    """A tensor has no memory, so its size is all that another process needs."""
    handles = itertools.count()

    def reduce_tensor(tensor: torch.Tensor) -> tuple[None, tuple[object, ...]]:
        handle = str(next(handles)).encode()
        return None, (*[None] * 6, 0, handle, len(tensor), 0, False, handle, 0, None, False)

    module = ModuleType("torch_npu.multiprocessing.reductions")
    sys.modules[module.__name__] = module
    vars(module)["rebuild_npu_tensor"] = lambda _, size, *__: new_tensor(size, torch.uint8)
    vars(reductions)["reduce_tensor"] = reduce_tensor
    torch.UntypedStorage._release_ipc_counter_npu = _nothing  # type: ignore[attr-defined]


def set_device(card: int) -> None:
    Rank.device = torch.device("npu", card)
    Rank.clock = HostClock(shared.dilation(Path(os.environ[shared.FOLDER_VARIABLE])))


def current_device() -> int:
    return Rank.device.index


def device_count() -> int:
    return _CARDS


def get_device_properties(card: int) -> SimpleNamespace:
    return SimpleNamespace(name="a stand-in card", total_memory=_MEMORY)


def mem_get_info(card: int) -> tuple[int, int]:
    return _MEMORY, _MEMORY


def _yes() -> bool:
    return True


def _nothing(*_: object) -> int:
    return 0


is_available = is_initialized = _yes
_is_in_bad_fork = manual_seed_all = graph_pool_handle = Stream = _nothing
empty_cache = reset_peak_memory_stats = max_memory_reserved = _nothing
synchronize = ipc_collect = _nothing
stream = nullcontext


class Event:
    # Of the latest event that the host has seen complete: its time, and the card's work until then.
    latest: ClassVar[tuple[float, float]] = 0.0, 0.0

    def record(self) -> None:
        with Rank.clock:
            self._mark = Rank.card.mark()

    def query(self) -> bool:
        with Rank.clock as now:
            if is_done := (at := Rank.card.time_of(self._mark)) <= now:
                Event.latest = max(Event.latest, (at, self._mark.busy_s))
            return is_done

    def synchronize(self) -> None:
        with Rank.clock:
            Rank.clock.wait_until(at := Rank.card.time_of(self._mark))
            Event.latest = max(Event.latest, (at, self._mark.busy_s))


class NPUGraph:
    """A replay is one launch. Each layer's attention waits for another, which is its update."""

    def __init__(self) -> None:
        self.operators: list[Cost] = []
        self.has_updates = False

    def replay(self) -> None:
        with Rank.clock as now:
            Rank.card.launch(now)
            if not self.has_updates:
                self._run(now, [])

    def update(self, cpu_update_input: list[dict[str, list[int]]]) -> None:
        with Rank.clock as now:
            self._run(now, cpu_update_input[0]["actual_seq_lengths_kv"])

    def _run(self, now: float, lengths: list[int]) -> None:
        card = Rank.card
        for cost in self.operators:
            if cost is None:
                card.run_collective()
            elif callable(cost):
                card.launch(now)
                card.run(cost(lengths))
            else:
                card.run(cost)


@contextmanager
def graph(captured: NPUGraph, auto_dispatch_capture: bool, **_: object) -> Iterator[None]:
    Rank.captured, captured.has_updates = captured.operators, auto_dispatch_capture
    try:
        yield
    finally:
        Rank.captured = None


class Collectives:
    """Stands in for a process group. Like a card's, its collectives are only launched."""

    def __init__(self, *_: object) -> None:
        pass

    def allreduce(self, *_: object) -> "Collectives":
        with Rank.clock as now:
            Rank.launch(now, None)
        return self

    allgather = broadcast = allreduce

    def wait(self) -> None:
        pass
