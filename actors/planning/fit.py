"""Refuses a memory plan that does not fit, and finds the settings with which it would."""

import logging
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from actors.planning.memory_plan import Sizes, engine_sizes, kv_cache_key
from actors.planning.report import in_mb
from conf.loader import ConfError
from conf.schema import ApiConf, Conf
from npu.config.spec import ModelSpec
from npu.distributed.shard import workable_sizes

log = logging.getLogger(__name__)

_Change = Mapping[str, float]
# The smallest of these budgets still accepts a body of 28 MB.
_SMALLER_API_BUDGETS_MB = (384.0, 256.0, 128.0)


def with_api_budget_that_fits(conf: Conf, model: ModelSpec) -> Conf:
    """Lowers the default api.max_memory_mb if it would keep a small host from serving."""
    if conf.api.max_memory_mb != ApiConf().max_memory_mb or conf.memory.cards_mb:
        return conf
    if Sizes.of(conf, model).fits:
        return conf
    for size_mb in _SMALLER_API_BUDGETS_MB:
        smaller = replace(conf, api=replace(conf.api, max_memory_mb=size_mb))
        if Sizes.of(smaller, model).fits:
            log.warning("api.max_memory_mb is lowered to %g, to fit this host's memory", size_mb)
            return smaller
    return conf


def with_fitting_len(conf: Conf, model: ModelSpec, *, on_cards: bool = False) -> Conf:
    """Replaces model.max_len = "auto" with the longest context that fits, if any does."""
    if conf.model.max_len != "auto":
        return conf

    def with_len(max_len: int) -> Conf:
        return replace(conf, model=replace(conf.model, max_len=max_len))

    def overflows(max_len: int) -> bool:
        sizes = Sizes.of(with_len(max_len), model, on_cards=on_cards)
        return not sizes.fits or min(sizes.kv_blocks.values()) * model.block_size < max_len

    most, step = model.text.max_positions, model.block_size
    lengths = [*range(step, most, step), most]
    return with_len(lengths[max(bisect_left(lengths, True, key=overflows) - 1, 0)])


def require_fit(conf: Conf, model: ModelSpec, *, on_cards: bool = False) -> None:
    """Raises ConfError with the numbers, and with changes that were tried and do fit."""
    on_cards = on_cards or bool(model.card_bytes)
    sizes = Sizes.of(conf, model, on_cards=on_cards)
    blocks = sizes.kv_blocks
    if not (full := [device for device in sizes.devices if not device.fits(blocks)]):
        return
    device = max(full, key=lambda each: each.used(blocks) - each.budget)
    used, memory = device.used(blocks), device.memory
    if over_budget := used > device.budget:
        keys = dict.fromkeys(_kv_source(conf, sizes, n.role) for n in device.needs if n.block_bytes)
        kv = f" + KV {in_mb(device.kv(blocks))} ({' and '.join(keys)})" if keys else ""
        problem = (
            f"weights {in_mb(device.weights)} + activations {in_mb(device.activations)}{kv} = "
            f"{in_mb(used)} MB, but the budget is {in_mb(device.budget)} of its "
            f"{in_mb(memory)} MB, beside {in_mb(device.head_room)} MB of head-room"
        )
    else:
        problem = (
            f"with memory.fraction = {device.fraction}, weights, activations and KV take "
            f"{in_mb(used)} of its {in_mb(memory)} MB, which leaves {in_mb(memory - used)} MB for "
            f"head-room of {in_mb(device.head_room)} MB"
        )
    remedies = _Remedies(conf, model, sizes, on_cards)
    found = remedies.fraction()
    if over_budget or not found:
        found += remedies.others()
    if found:
        words = (" with ".join(f"{k}={v}" for k, v in change.items()) for change in found)
        advice = f"It fits with {', or '.join(words)}"
    else:
        more = "more or larger cards" if on_cards else "a host with more memory"
        advice = f"No one change makes it fit: it takes {more}, or a smaller or quantized model"
    raise ConfError(f"the memory plan does not fit {device.name}: {problem}. {advice}")


class _Remedies:
    """Changes to the conf, each of which has been planned and fits."""

    def __init__(self, conf: Conf, model: ModelSpec, sizes: Sizes, on_cards: bool) -> None:
        self._conf, self._model, self._sizes, self._on_cards = conf, model, sizes, on_cards

    def fraction(self) -> list[_Change]:
        devices = self._sizes.devices[:-1] or self._sizes.devices
        most = min(1 - device.head_room / device.memory for device in devices)
        return self._first(
            [{"memory.fraction": math.floor(100 * most) / 100}] if most >= 0.01 else []
        )

    def others(self) -> list[_Change]:
        conf, roles = self._conf, engine_sizes(self._conf)
        found = self._largest("model.max_len", self._sizes.max_len, self._model.block_size)
        stated = {kv_cache_key(conf, role): conf.engine_for(role).kv_cache_mb for role in roles}
        stated["engine.state_cache_mb"] = conf.engine.state_cache_mb
        for key, size_mb in (stated | {"transfer.capacity_mb": conf.transfer.capacity_mb}).items():
            found += self._largest(key, size_mb or 0, 1)
        found += self._largest("api.max_memory_mb", conf.api.max_memory_mb, 64)
        for role, fewest in {"encoder": 1, "prefill": 0, "decode": 1}.items():
            found += self._first([{f"{role}.replicas": fewest}])
        larger = [size for size in workable_sizes(self._model) if size > min(roles.values())]
        keys = [f"{role}.tensor_parallel" for role in roles]
        return found + self._first([dict.fromkeys(keys, size) for size in larger if self._on_cards])

    def _largest(self, key: str, below: float, step: int) -> list[_Change]:
        values = range(step, math.ceil(below), step)
        count = bisect_left(values, True, key=lambda value: self._overflows({key: value}) is True)
        return self._first([{key: value} for value in values[:count][-1:]])

    def _first(self, changes: Sequence[_Change]) -> list[_Change]:
        return next(([change] for change in changes if self._overflows(change) is False), [])

    def _overflows(self, change: _Change) -> bool | None:
        """None if the change is refused for another reason."""
        conf = self._conf
        for key, value in change.items():
            table, name = key.split(".")
            conf = replace(conf, **{table: replace(getattr(conf, table), **{name: value})})
        try:
            return not Sizes.of(conf, self._model, on_cards=self._on_cards).fits
        except ConfError:
            return None


def _kv_source(conf: Conf, sizes: Sizes, role: str) -> str:
    if conf.engine_for(role).kv_cache_mb is None:
        return f"one request of {sizes.max_len:,} tokens in each engine"
    return kv_cache_key(conf, role)
