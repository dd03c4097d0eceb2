"""How large the KV caches and the store are: what the conf says, or else what the plan leaves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from actors.args import runner_slots
from actors.planning.devices import MB, Placement, assign_cards, worker_names
from actors.planning.hand_over import HandOver
from actors.planning.needs import Device, Need, assign_blocks, kept_twice
from actors.planning.state_plan import StatePlan
from conf.loader import ConfError
from conf.schema import Conf
from npu.backends.cpu.builds import is_built, supported_instruction_sets
from npu.config import footprint
from npu.config.spec import ModelError, ModelSpec
from npu.distributed.shard import Shard
from npu.kept.scratch import scratch_blocks
from npu.multimodal.limits import DECODE_BYTES
from npu.platform.memory import host_memory_bytes
from supervisor.tree.spec import STANDBY

# The share of the host's memory for all KV caches together, unless memory.fraction is set.
_KV_SHARE = 0.25
_DEFAULT_STORE_BYTES = 128 * MB
# A longer context needs no larger store, since a request's images go in batches.
_STORE_ROWS = 32_768

# Head-room on the host: for the supervisor, the API, the transfer actor and the fork servers, for
# each worker's own interpreter, and for the largest image while it is decoded.
_SERVER_BYTES = 512 * MB
_WORKER_BYTES = 128 * MB
# Head-room on a card, for each actor: an allowance for the driver and the collectives' buffers.
_CARD_ACTOR_BYTES = 2048 * MB
# A keeper opens its card, but runs no operator worth the name and joins no collective.
_CARD_KEEPER_BYTES = 512 * MB


@dataclass(frozen=True)
class Sizes:
    max_len: int
    # By role: the number of KV blocks in each of its engines, and so in each of their ranks.
    kv_blocks: dict[str, int]
    # The store's two budgets.
    embedding_bytes: int
    kv_bytes: int
    chunk_tokens: int
    staging_chunks: int
    # The cards, if the plan is for cards, and last the host.
    devices: tuple[Device, ...]
    # Each worker's card, by its name. Empty on the CPU.
    placements: Mapping[str, Placement]

    @classmethod
    def of(
        cls,
        conf: Conf,
        model: ModelSpec,
        *,
        on_cards: bool = False,
        kept: Mapping[str, Placement] = {},
    ) -> Self:
        """Raises ConfError for sizes with which nothing could be served, in any memory.

        A cache whose size is left to the plan holds one request, whether or not that `fits`.
        `on_cards` plans for memory.cards_mb, if the model has no cards. Running workers are `kept`.
        """
        asked = conf.model.max_len
        max_len = asked if isinstance(asked, int) else model.text.max_positions
        if max_len > model.text.max_positions:
            most = model.text.max_positions
            raise ConfError(f"model.max_len is {max_len}, but the model has {most} positions")
        if model.vision is not None and not conf.encoder.replicas:
            raise ConfError("encoder.replicas must be at least 1 for a model that takes images")
        embedding_bytes, stated_kv_bytes = _store_bytes(conf, model, max_len)
        hand_over = HandOver.of(conf, model, stated_kv_bytes)
        tensor_bytes = embedding_bytes + hand_over.kv_bytes + _staging_bytes(conf, model, hand_over)
        rest_bytes = _SERVER_BYTES + int(conf.api.max_memory_mb * MB) + tensor_bytes
        rest = Need("supervisor, API and store", "", head_room=rest_bytes)
        placements: dict[str, Placement] = {}
        if model.card_bytes or on_cards:
            stated = tuple(int(size_mb * MB) for size_mb in conf.memory.cards_mb)
            memories = model.card_bytes or stated
            source = "memory.cards_mb lists" if memories == stated else "the visible cards are"
            placements = assign_cards(conf, model, len(memories), source, kept)
            devices = _cards(conf, model, rest, memories, placements)
        else:
            devices = _host(conf, model, rest)
        return cls(
            max_len,
            _kv_blocks(conf, model, devices, -(-max_len // model.block_size)),
            embedding_bytes,
            *hand_over,
            devices,
            placements,
        )

    @property
    def fits(self) -> bool:
        return all(device.fits(self.kv_blocks) for device in self.devices)


def engine_sizes(conf: Conf) -> dict[str, int]:
    """The tensor-parallel size of each role that has an engine."""
    stages = {"prefill": conf.prefill, "decode": conf.decode}
    return {role: stage.tensor_parallel for role, stage in stages.items() if stage.replicas}


def kv_cache_key(conf: Conf, role: str) -> str:
    own = conf.engine_for(role).kv_cache_mb != conf.engine.kv_cache_mb
    return f"{role if own else 'engine'}.kv_cache_mb"


def _host(conf: Conf, model: ModelSpec, rest: Need) -> tuple[Device, ...]:
    widened = model.kernels == "reference" or not any(map(is_built, supported_instruction_sets()))
    workers = list(_workers(conf, model, widened))
    sizes = engine_sizes(conf).values()
    once = max(footprint.mapped_by_ranks(model, size, widened) for size in sizes)
    once += footprint.vision_weights(model, widened).mapped if model.vision else 0
    shared = sum(mapped for _, mapped in workers) - once
    needs = (*(need for need, _ in workers), rest)
    if conf.memory.keeper:
        shared = kept_twice(needs)
    return (Device("this host", host_memory_bytes(), needs, conf.memory.fraction, shared),)


def _cards(
    conf: Conf,
    model: ModelSpec,
    rest: Need,
    memories: Sequence[int],
    placements: Mapping[str, Placement],
) -> tuple[Device, ...]:
    workers = [need for need, _ in _workers(conf, model, widened=False)]

    def device(place: Placement, memory: int) -> Device:
        own = [need for need in workers if placements[need.name.removesuffix(STANDBY)] == place]
        needs = [replace(need, head_room=_CARD_ACTOR_BYTES) for need in own]
        if needs and conf.memory.keeper:
            scratch = sum(_scratch_bytes(conf, model, need) for need in needs)
            needs.append(Need("keeper", "", head_room=_CARD_KEEPER_BYTES + scratch))
        name = f"card {place.card}" + (f" of {place.host}" if place.host else "")
        return Device(name, memory, tuple(needs), conf.memory.fraction, kept_twice(needs))

    devices = (
        device(Placement(host, card), memory)
        for host in sorted({placement.host for placement in placements.values()})
        for card, memory in enumerate(memories)
    )
    processes = Need("the workers", "", head_room=sum(need.head_room for need in workers))
    # The cards may be in another machine, so their host is taken to have what it needs.
    host = Device("their host", processes.head_room + rest.head_room, (processes, rest))
    return (*devices, host)


def _scratch_bytes(conf: Conf, model: ModelSpec, need: Need) -> int:
    """The blocks of a card's pool on which a successor warms up."""
    if not need.block_bytes:
        return 0
    engine = conf.engine_for(need.role)
    rows = max(engine.max_sequences, engine.batch_tokens_on(model.device))
    return need.block_bytes * scratch_blocks(model.block_size, rows, on_card=True)


def _workers(conf: Conf, model: ModelSpec, widened: bool) -> Iterator[tuple[Need, int]]:
    """What each worker and standby needs on the host, and how much of that is mapped weights."""
    for need, part, mapped in _serving_workers(conf, model, widened):
        need = replace(need, kept_as=part if conf.memory.keeper else "")
        yield need, mapped
        if conf.stages[need.role].standby:
            own = need.weights, need.activations, need.head_room
            yield Need(need.name + STANDBY, need.role, *own, kept_as=part), mapped


def _serving_workers(
    conf: Conf, model: ModelSpec, widened: bool
) -> Iterator[tuple[Need, str, int]]:
    for index in range(conf.encoder.replicas if model.vision else 0):
        total, mapped = footprint.vision_weights(model, widened)
        # The encoders' queues hold a copy of each image file that the API holds.
        files = int(conf.api.max_memory_mb * MB) // conf.encoder.replicas
        head_room = _WORKER_BYTES + DECODE_BYTES + files
        activations = footprint.vision_activations(model)
        yield Need(f"encoder-{index}", "encoder", total, activations, head_room), "vision", mapped
    for role in engine_sizes(conf):
        engine, shards = conf.engine_for(role), _shards(conf, model, role)
        slots = runner_slots(engine, conf.speculation.on(model.device))
        batch = engine.batch_tokens_on(model.device), slots
        for index in range(conf.stages[role].replicas):
            names = worker_names(f"{role}-{index}", len(shards))
            for name, shard in zip(names, shards, strict=True):
                total, mapped = footprint.language_weights(model, shard, widened)
                activations = footprint.language_activations(model, shard, *batch)
                if draft := _draft_of(model, role, shard):
                    total += footprint.language_weights(draft, Shard.of(draft), widened).total
                    activations += footprint.language_activations(draft, Shard.of(draft), *batch)
                block_bytes = _block_bytes(model, role, shard)
                caches = block_bytes, partial(StatePlan.of(conf, model, role).rank_bytes, shard)
                need = Need(name, role, total, activations, _WORKER_BYTES, *caches)
                yield need, f"rank {shard.rank} of {shard.size}", mapped


def _draft_of(model: ModelSpec, role: str, shard: Shard) -> ModelSpec | None:
    return model.draft if role == "decode" and not shard.rank else None


def _block_bytes(model: ModelSpec, role: str, shard: Shard) -> int:
    """A draft model has a block of its own beside each of the model's."""
    draft = _draft_of(model, role, shard)
    beside = footprint.kv_block_bytes(draft, Shard.of(draft)) if draft else 0
    return footprint.kv_block_bytes(model, shard) + beside


def _shards(conf: Conf, model: ModelSpec, role: str) -> list[Shard]:
    size = engine_sizes(conf)[role]
    try:
        return [Shard.of(model, rank, size) for rank in range(size)]
    except ModelError as error:
        raise ConfError(f"{role}.tensor_parallel: {error}") from None


def _kv_blocks(
    conf: Conf, model: ModelSpec, devices: tuple[Device, ...], one_request: int
) -> dict[str, int]:
    fixed, most = {}, {}
    modest = conf.memory.fraction is None and len(devices) == 1
    share = devices[-1].memory * _KV_SHARE / (conf.prefill.replicas + conf.decode.replicas)
    share /= 2 if model.state_bytes else 1  # recurrent state takes as much again
    for role in engine_sizes(conf):
        engine = conf.engine_for(role)
        block_bytes = sum(_block_bytes(model, role, s) for s in _shards(conf, model, role))
        if engine.kv_cache_mb is not None:
            _check_size(
                kv_cache_key(conf, role), engine.kv_cache_mb, block_bytes, "one block of KV"
            )
            fixed[role] = int(engine.kv_cache_mb * MB // block_bytes)
            continue
        most[role] = engine.max_sequences * one_request
        if modest:
            most[role] = min(most[role], max(int(share // block_bytes), one_request))
    dealt = assign_blocks(devices, fixed, most)
    return {role: fixed.get(role) or max(dealt[role], one_request) for role in engine_sizes(conf)}


def _store_bytes(conf: Conf, model: ModelSpec, max_len: int) -> tuple[int, int | None]:
    parts = 1 if model.vision is None else 2
    if (capacity_mb := conf.transfer.capacity_mb) is None:
        rows = min(max_len, max(_STORE_ROWS, model.max_image_rows))
        full_of_images = rows * model.embedding_bytes_per_token
        return (parts - 1) * max(_DEFAULT_STORE_BYTES, 2 * full_of_images), None
    _check_size(
        "transfer.capacity_mb", capacity_mb, parts * model.kv_bytes_per_token, "one token's KV"
    )
    for state in model.text.states[:1]:
        least = parts * state.key_heads * state.head_bytes
        _check_size("transfer.capacity_mb", capacity_mb, least, "one layer's recurrent state")
    capacity = int(capacity_mb * MB)
    return capacity - capacity // parts, capacity // parts


def _staging_bytes(conf: Conf, model: ModelSpec, hand_over: HandOver) -> int:
    """The staging memory of all the engines' ranks."""
    return sum(
        conf.stages[role].replicas * hand_over.staging_bytes(model, shard)
        for role in engine_sizes(conf)
        for shard in _shards(conf, model, role)
    )


def _check_size(key: str, size_mb: float, least_bytes: int, what: str) -> None:
    if size_mb * MB < least_bytes:
        raise ConfError(f"{key} is {size_mb:g}, but {what} needs {least_bytes / MB:.3g}")
