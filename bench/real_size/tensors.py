"""Tensors on the stand-in card. They have a shape and no memory, and read back as zeros."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bench.real_size.card import LINK_BYTES_PER_S, Card, seconds_for
from bench.real_size.host_clock import HostClock

aten = torch.ops.aten
# Larger host memory is the staging of KV, which a card would fill with no work for the host.
_STAGING_BYTES = 64 << 20
_PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm}
_ALLOCATIONS = {aten.empty_like, aten.new_empty, aten._unsafe_view}
# These touch only the indexed part of their first argument.
_INDEXING = {aten.index_select, aten.gather, aten.index, aten.embedding}
_INDEXING |= {aten.index_copy_, aten.index_add_, aten.index_put_, aten.scatter_}

# Seconds, a function of the sequences' lengths for paged attention, or None for a collective.
Cost = float | Callable[[list[int]], float] | None


class Rank:
    """This process's card, and the clock of its host."""

    device: ClassVar[torch.device]
    clock: ClassVar[HostClock]
    card: ClassVar[Card] = Card()
    # The operators of the graph that is being captured, if one is.
    captured: ClassVar[list[Cost] | None] = None

    @classmethod
    def launch(cls, now: float, cost: float | None) -> None:
        if cls.captured is not None:
            cls.captured.append(cost)
            return
        cls.card.launch(now)
        if cost is None:
            cls.card.run_collective()
        else:
            cls.card.run(cost)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Effect(NamedTuple):
    """What an operator does with arguments of given layouts."""

    # None if it launches nothing.
    seconds: float | None
    # A Layout for a new tensor, or the position of the argument that is returned.
    results: list[Layout | int]
    container: type | None


class OnCard(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    # Working out shapes on meta tensors is slow, and every layer repeats them.
    _effects: ClassVar[dict[Hashable, _Effect]] = {}
    form: Layout

    @staticmethod
    def __new__(cls, form: Layout) -> "OnCard":
        tensor = Tensor._make_wrapper_subclass(
            cls, form.shape, form.strides, dtype=form.dtype, device=Rank.device
        )
        tensor.form = form
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with Rank.clock as now:
            kwargs = kwargs or {}
            if func is aten.copy_.default and not all(type(each) is cls for each in args[:2]):
                return _cross(now, *args[:2])
            given = [*args, *kwargs.values()]
            if (effect := cls._effects.get(key := (func, *kwargs, *map(_key, given)))) is None:
                effect = cls._effects[key] = _effect_of(func, args, kwargs)
            if effect.seconds is not None:
                Rank.launch(now, effect.seconds)
            results = [given[r] if isinstance(r, int) else cls(r) for r in effect.results]
            return effect.container(results) if effect.container else results[0]


def new_tensor(shape: Any, dtype: torch.dtype | None, strides: Any = None) -> OnCard:
    meta = torch.empty(shape, dtype=dtype, device="meta")
    return OnCard(Layout(tuple(shape), tuple(strides or meta.stride()), meta.dtype))


def _cross(now: float, target: Tensor, source: Tensor) -> Tensor:
    """Weights come from the meta device, for free."""
    if not source.is_meta:
        Rank.launch(now, target.nbytes / LINK_BYTES_PER_S)
    if type(target) is not OnCard and target.untyped_storage().nbytes() < _STAGING_BYTES:
        target.zero_()
    return target


def _key(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return value.form if type(value) is OnCard else (type(value), repr(value))


def _effect_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Effect:
    def as_meta(tensor: OnCard) -> Tensor:
        shape, strides, dtype = tensor.form
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    args, kwargs = tree_map_only(OnCard, as_meta, (args, kwargs))
    if "device" in kwargs:
        assert kwargs["device"].type != "cpu", f"{func} would make the host wait for the card"
        kwargs["device"] = "meta"
    result = func(*args, **kwargs)
    given, outputs = [*args, *kwargs.values()], list(_tensors([result]))
    places = {id(each): i for i, each in enumerate(given)}
    results = [
        places.get(id(each), Layout(tuple(each.shape), each.stride(), each.dtype))
        for each in outputs
    ]
    container = None if isinstance(result, Tensor) else list if type(result) is list else tuple
    if func.is_view or func.overloadpacket in _ALLOCATIONS:
        return _Effect(None, results, container)
    touched = [*_tensors(args), *outputs]
    if func.overloadpacket in _INDEXING:
        touched = [each for each in touched if each is not args[0]]
        touched.append(touched[-1])  # the part is both read and written
    flops = 2 * outputs[0].numel() * args[-1].shape[-2] if func.overloadpacket in _PRODUCTS else 0
    return _Effect(seconds_for(sum(each.nbytes for each in touched), flops), results, container)


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
