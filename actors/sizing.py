"""How large the KV caches and the store are: what the conf says, or else what the model needs."""

from dataclasses import dataclass
from typing import Self

from conf.loader import ConfError
from conf.schema import Conf
from npu.memory import host_memory_bytes
from npu.spec import BLOCK_SIZE, ModelSpec

_MB = 1 << 20
# Of the host's memory, for all KV caches together. Their pages are touched only as they fill.
_KV_SHARE = 0.25
_DEFAULT_ROOM_BYTES = 128 * _MB
_LARGEST_CHUNK_BYTES = 16 * _MB


@dataclass(frozen=True)
class Sizes:
    max_len: int
    # For each engine of a role that the tree has.
    kv_blocks: dict[str, int]
    # The store's two budgets.
    embedding_bytes: int
    kv_bytes: int
    chunk_tokens: int

    @classmethod
    def of(cls, conf: Conf, model: ModelSpec) -> Self:
        """Raises ConfError for sizes with which nothing could be served."""
        max_len = conf.model.max_len or model.text.max_positions
        if max_len > model.text.max_positions:
            most = model.text.max_positions
            raise ConfError(f"model.max_len is {max_len}, but the model has {most} positions")
        if model.vision is not None and not conf.encoder.replicas:
            raise ConfError("encoder.replicas must be at least 1 for a model that takes images")
        roles = [role for role in ("prefill", "decode") if conf.stages[role].replicas]
        embedding_bytes, kv_bytes = _store_bytes(conf, model, max_len)
        # Several chunks fit at once, so that one is written while another is read.
        chunk_bytes = min(kv_bytes // 4, _LARGEST_CHUNK_BYTES)
        return cls(
            max_len,
            {role: _kv_blocks(conf, model, role, max_len) for role in roles},
            embedding_bytes,
            kv_bytes,
            max(1, chunk_bytes // model.kv_bytes_per_token),
        )


def _kv_blocks(conf: Conf, model: ModelSpec, role: str, max_len: int) -> int:
    engine, block_bytes = conf.engine_for(role), model.kv_bytes_per_token * BLOCK_SIZE
    if engine.kv_cache_mb is None:
        one_request = -(-max_len // BLOCK_SIZE)
        share = host_memory_bytes() * _KV_SHARE / (conf.prefill.replicas + conf.decode.replicas)
        return max(one_request, min(int(share // block_bytes), engine.max_sequences * one_request))
    key = "engine" if engine.kv_cache_mb == conf.engine.kv_cache_mb else role
    _check_size(f"{key}.kv_cache_mb", engine.kv_cache_mb, block_bytes, "one block of KV")
    return int(engine.kv_cache_mb * _MB // block_bytes)


def _store_bytes(conf: Conf, model: ModelSpec, max_len: int) -> tuple[int, int]:
    parts = 1 if model.vision is None else 2
    if (capacity_mb := conf.transfer.capacity_mb) is None:
        full_of_images = max_len * model.embedding_bytes_per_token
        return (parts - 1) * max(_DEFAULT_ROOM_BYTES, 2 * full_of_images), _DEFAULT_ROOM_BYTES
    _check_size(
        "transfer.capacity_mb", capacity_mb, parts * model.kv_bytes_per_token, "one token's KV"
    )
    capacity = int(capacity_mb * _MB)
    return capacity - capacity // parts, capacity // parts


def _check_size(key: str, size_mb: float, least_bytes: int, what: str) -> None:
    if size_mb * _MB < least_bytes:
        raise ConfError(f"{key} is {size_mb:g}, but {what} needs {least_bytes / _MB:.3g}")
    if size_mb * _MB > (memory := host_memory_bytes()):
        raise ConfError(f"{key} is {size_mb:g}, but this host has {memory // _MB} MB of memory")
