"""How KV is cut and buffered between prefill and decode, from the model's caches and the ranks."""

from typing import NamedTuple, Self

from actors.planning.devices import MB
from conf.schema import Conf
from npu.config.spec import ModelSpec
from npu.distributed.shard import Shard

# What one rank copies at once. A chunk's messages cost little beside a copy of this size.
_RANK_CHUNK_BYTES = 16 * MB
# At the default capacity, every rank can have this many chunks in the store.
_CHUNKS_IN_STORE = 8
_LARGEST_STAGING_BYTES = 1024 * MB
_FEWEST_STAGING_CHUNKS = 2


class HandOver(NamedTuple):
    # The store's capacity for KV.
    kv_bytes: int
    chunk_tokens: int
    # The size of each rank's staging memory.
    staging_chunks: int

    @classmethod
    def of(cls, conf: Conf, model: ModelSpec, kv_bytes: int | None) -> Self:
        """`kv_bytes` is the conf's, if it sets one."""
        has_prefill, token_bytes = conf.prefill.replicas > 0, model.kv_bytes_per_token
        sizes = (conf.prefill.tensor_parallel, conf.decode.tensor_parallel)
        # The side with more ranks decides into how many slices the heads are cut.
        pieces = min(max(sizes), model.text.kv_heads) if has_prefill else 1
        kv_bytes = kv_bytes or _CHUNKS_IN_STORE * pieces * _RANK_CHUNK_BYTES
        # Several chunks fit at once, so that one is written while another is read.
        chunk_tokens = max(1, min(kv_bytes // 4, pieces * _RANK_CHUNK_BYTES) // token_bytes)
        if not has_prefill:  # scaling may still add it
            return cls(kv_bytes, chunk_tokens, _FEWEST_STAGING_CHUNKS)
        # Staging holds two prefill steps: one is sent in one job while the previous is in transit.
        tokens = 2 * conf.engine_for("prefill").batch_tokens_on(model.device)
        tokens = min(tokens, _LARGEST_STAGING_BYTES * min(*sizes, pieces) // token_bytes)
        return cls(kv_bytes, chunk_tokens, max(_FEWEST_STAGING_CHUNKS, -(-tokens // chunk_tokens)))

    def staging_bytes(self, model: ModelSpec, shard: Shard) -> int:
        """The staging memory of a rank, which also has space for one recurrent state."""
        chunk_bytes = self.chunk_tokens * len(shard.kv_heads) * model.kv_head_bytes()
        return self.staging_chunks * chunk_bytes + model.state_bytes // shard.size
