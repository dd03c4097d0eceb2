"""What each actor is started with. The supervisor builds these without importing the actors."""

from typing import Any

import msgspec

from conf.schema import (
    ApiConf,
    EngineConf,
    RouterConf,
    SpeculationConf,
    SupervisorConf,
    TransferConf,
)
from npu.batch import SPECULATIVE_ROWS
from npu.config.spec import ModelSpec


class ApiArgs(msgspec.Struct, frozen=True):
    model: ModelSpec
    names: tuple[str, ...]
    api: ApiConf
    supervisor: SupervisorConf
    router: RouterConf
    # By role, for the stages that the tree has.
    replicas: dict[str, int]
    max_len: int
    # The tokens that one engine's KV cache holds.
    prefill_capacity: int
    decode_capacity: int
    # Each transfer actor's space for embeddings.
    embedding_bytes: int
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    otlp_endpoint: str | None = None
    # Whether tensors cross an outside store, and not shared memory alone.
    uses_store: bool = False
    # In a reload: it accepts no connection until the supervisor sends TakeOver.
    takes_over: bool = False
    # Whether a decode replica's successor inherits its KV.
    keeps_kv: bool = False


class TransferArgs(msgspec.Struct, frozen=True):
    embedding_bytes: int
    kv_bytes: int
    conf: TransferConf
    # How many transfer actors share the store's capacity, this one included.
    peers: int = 1


class KeeperArgs(msgspec.Struct, frozen=True):
    device: str
    # The index among the visible cards. None on the CPU.
    card: int | None = None


class EncoderArgs(msgspec.Struct, frozen=True):
    model: ModelSpec
    # The index among the visible cards. None on the CPU.
    card: int | None = None
    integrity_interval_s: float = 0.0
    has_keeper: bool = False


def runner_slots(engine: EngineConf, speculation: SpeculationConf) -> int:
    """A runner sizes its graphs and its sampler by its slots, and each guess takes a row there."""
    return max(engine.max_sequences, 0 if speculation.method == "none" else SPECULATIVE_ROWS)


class EngineArgs(msgspec.Struct, frozen=True):
    model: ModelSpec
    engine: EngineConf
    decodes: bool
    num_blocks: int
    chunk_tokens: int
    # With tensor parallel: the names of the replica's ranks, and which of them this is.
    ranks: tuple[str, ...] = ()
    rank: int = 0
    # The tensor-parallel size of the stage at the other end of a hand-over.
    other_size: int = 1
    # The index among the visible cards. None on the CPU.
    card: int | None = None
    # How many chunks of KV this rank's staging memory holds.
    staging_chunks: int = 2
    integrity_interval_s: float = 0.0
    # The pages of recurrent state, for a model that has one.
    state_pages: int = 0
    has_keeper: bool = False
    speculation: SpeculationConf = SpeculationConf("none")
    # Whether its requests are resumed after its death.
    is_resumed: bool = False

    @property
    def slots(self) -> int:
        return runner_slots(self.engine, self.speculation)

    @property
    def size(self) -> int:
        return len(self.ranks) or 1
