"""What each actor is started with. The supervisor builds these without importing the actors."""

import msgspec

from conf.schema import ApiConf, EngineConf, SupervisorConf
from npu.spec import ModelSpec


class ApiArgs(msgspec.Struct, frozen=True):
    model: ModelSpec
    names: tuple[str, ...]
    api: ApiConf
    supervisor: SupervisorConf
    resume: bool
    # By role, for the stages that the tree has.
    replicas: dict[str, int]
    max_len: int
    # The tokens that one engine's KV cache holds.
    prefill_capacity: int
    decode_capacity: int


class TransferArgs(msgspec.Struct, frozen=True):
    embedding_bytes: int
    kv_bytes: int


class EncoderArgs(msgspec.Struct, frozen=True):
    model: ModelSpec


class EngineArgs(msgspec.Struct, frozen=True):
    model: ModelSpec
    engine: EngineConf
    decodes: bool
    num_blocks: int
    chunk_tokens: int
