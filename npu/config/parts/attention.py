"""The mixer of most layers: attention with grouped queries, over paged KV."""

from typing import TYPE_CHECKING, NamedTuple

from npu.config.cache_spec import PagedKv
from npu.config.parts.manifest import Matmul, Matrix, PartSpec, RmsNorm

if TYPE_CHECKING:
    from npu.config.text_spec import TextSpec
    from npu.distributed.shard import Shard


class AttentionTensors(NamedTuple):
    qkv: Matmul
    output: Matmul
    # The norm of each query head and then of each key head, or none.
    head_norms: tuple[RmsNorm, ...]
    gates: Matmul | None = None


class AttentionSpec(PartSpec, frozen=True):
    qkv_bias: bool = False
    output_bias: bool = False
    # Each query and key head has an RMSNorm before it is rotated.
    qk_norm: bool = False
    # Each head's rows in `q_proj` are followed by as many gates, which scale that head's result.
    is_gated: bool = False

    def cache(self, text: "TextSpec") -> PagedKv:
        return PagedKv(text.head_dim)

    def tensors(self, text: "TextSpec", shard: "Shard") -> AttentionTensors:
        hidden, head_dim = text.hidden, text.head_dim

        def to_heads(name: str, total: int, own: range) -> Matrix:
            rows = features(own, head_dim)
            return Matrix(f"self_attn.{name}", total * head_dim, hidden, self.qkv_bias, rows)

        query = to_heads("q_proj", text.heads, shard.heads)
        key, value = (to_heads(f"{name}_proj", text.kv_heads, shard.kv_heads) for name in "kv")
        output = Matrix(
            "self_attn.o_proj", hidden, query.outputs, self.output_bias, columns=query.rows
        )
        heads = "q" * len(shard.heads) + "k" * len(shard.kv_heads) if self.qk_norm else ""
        norm, queries, gates = text.norm("input_layernorm"), [query], []
        if self.is_gated:
            halves = range(2 * shard.heads.start, 2 * shard.heads.stop)
            parts = [to_heads("q_proj", 2 * text.heads, range(at, at + 1)) for at in halves]
            queries, gates = parts[::2], parts[1::2]
        return AttentionTensors(
            Matmul((*queries, key, value), norm),
            Matmul((output,), residual=True),
            tuple(text.norm(f"self_attn.{head}_norm", head_dim) for head in heads),
            Matmul(tuple(gates), norm) if gates else None,
        )

    def buffers(self, text: "TextSpec", shard: "Shard") -> dict[str, int]:
        queries, keys = (len(heads) * text.head_dim for heads in (shard.heads, shard.kv_heads))
        return {"qkv": queries + 2 * keys, "attended": queries, "gates": queries * self.is_gated}

    def obstacle(self, text: "TextSpec", size: int, unit: int) -> str | None:
        if text.heads % size:
            return f"does not divide the model's {text.heads} attention heads"
        if text.kv_heads % size and size % text.kv_heads:
            return f"neither divides the model's {text.kv_heads} KV heads nor is a multiple of them"
        return None


def features(heads: range, head_dim: int) -> range:
    """The rows or columns of a projection that belong to `heads`."""
    return range(heads.start * head_dim, heads.stop * head_dim)
