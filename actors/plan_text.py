"""The memory plan in words: the table that --check prints, and why a plan is refused."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from actors.placement import MB
from actors.sizing import Sizes, engine_sizes, kv_cache_key
from conf.loader import ConfError
from conf.schema import Conf
from npu.plan import Device
from npu.shard import workable_sizes
from npu.spec import ModelSpec

_Change = Mapping[str, float]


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
        kv = f" + KV {_mb(device.kv(blocks))} ({' and '.join(keys)})" if keys else ""
        problem = (
            f"weights {_mb(device.weights)} + activations {_mb(device.activations)}{kv} = "
            f"{_mb(used)} MB, but the budget is {_mb(device.budget)} of its {_mb(memory)} MB, "
            f"beside {_mb(device.head_room)} MB of head-room"
        )
    else:
        problem = (
            f"with memory.fraction = {device.fraction}, weights, activations and KV take "
            f"{_mb(used)} of its {_mb(memory)} MB, which leaves {_mb(memory - used)} MB for "
            f"head-room of {_mb(device.head_room)} MB"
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


def describe(conf: Conf, model: ModelSpec, *, on_cards: bool = False) -> list[str]:
    sizes = Sizes.of(conf, model, on_cards=on_cards)
    *cards, host = sizes.devices
    rows: list[tuple[str, ...]] = [
        ("memory plan, MB", "weights", "activations", "KV", "head-room", "total")
    ]
    for device in cards or [host]:
        rows += _rows(device, sizes.kv_blocks)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]
    store = sizes.embedding_bytes + sizes.kv_bytes
    total = host.used(sizes.kv_blocks) + host.head_room
    lines.append(f"host memory: {_mb(total)} MB, of which the store is {_mb(store)}")
    lines += _capacities(conf, model, sizes)
    if on_cards and not model.card_bytes:
        verdict = "also fits" if Sizes.of(conf, model).fits else "does not fit"
        lines.append(
            f"without cards, the model {verdict} in this host's memory; "
            "--set memory.cards_mb=[] plans for what this host has"
        )
    return lines


def _rows(device: Device, blocks: Mapping[str, int]) -> Iterator[tuple[str, ...]]:
    def row(name: str, *parts: int) -> tuple[str, ...]:
        return name, *(_mb(part) if part else "" for part in (*parts, sum(parts)))

    parts = device.weights, device.activations, device.kv(blocks), device.head_room
    yield row(f"{device.name}, of {_mb(device.memory)}", *parts)
    for need in device.needs:
        yield row(f"  {need.name}", need.weights, need.activations, need.kv(blocks), need.head_room)
    if device.shared:
        yield row("  less weights mapped twice", -device.shared, 0, 0, 0)


def _capacities(conf: Conf, model: ModelSpec, sizes: Sizes) -> Iterator[str]:
    max_len, token = sizes.max_len, model.kv_bytes_per_token
    for role, blocks in sizes.kv_blocks.items():
        requests = min(
            blocks // -(-max_len // model.block_size), conf.engine_for(role).max_sequences
        )
        yield (
            f"each {role} engine: KV for {blocks * model.block_size:,} tokens; "
            f"requests of max_len ({max_len:,}) at once: {requests}"
        )
    if "prefill" in sizes.kv_blocks:
        yield (
            f"KV hand-over: {token:,} bytes a token, {_mb(max_len * token)} MB for max_len, "
            f"in chunks of up to {sizes.chunk_tokens:,} tokens"
        )
    else:
        yield f"KV hand-over: none, since decode prefills for itself; {token:,} bytes a token"
    if rows := model.max_image_rows:
        size = _mb(rows * model.embedding_bytes_per_token)
        yield f"an image: at most {rows:,} tokens, whose embeddings are {size} MB"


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
        for key, size_mb in (stated | {"transfer.capacity_mb": conf.transfer.capacity_mb}).items():
            found += self._largest(key, size_mb or 0, 1)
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


def _mb(size: int) -> str:
    return f"{size / MB:,.0f}" if abs(size) >= 10 * MB else f"{size / MB:.2g}"
