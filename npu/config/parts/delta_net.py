"""The gated delta net: a mixer that keeps a recurrent state in place of KV."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec

from npu.config.cache_spec import RecurrentState
from npu.config.parts.attention import features
from npu.config.parts.manifest import Matmul, Matrix, PartSpec, RmsNorm, Values

if TYPE_CHECKING:
    from npu.config.text_spec import TextSpec
    from npu.distributed.shard import Shard

_Count = Annotated[int, msgspec.Meta(gt=0)]


class DeltaNetTensors(NamedTuple):
    # The state of this rank's heads.
    shape: RecurrentState
    inputs: Matmul
    output: Matmul
    # The taps for the queries, for the keys and for the values.
    convolutions: tuple[Values, ...]
    log_rates: Values
    decay_biases: Values
    norm: RmsNorm


class DeltaNetSpec(PartSpec, frozen=True):
    """Fields carry config.json's names on the wire. Each rank has whole key heads."""

    key_heads: _Count = msgspec.field(name="linear_num_key_heads", default=16)
    value_heads: _Count = msgspec.field(name="linear_num_value_heads", default=32)
    key_dim: _Count = msgspec.field(name="linear_key_head_dim", default=128)
    value_dim: _Count = msgspec.field(name="linear_value_head_dim", default=128)
    conv_width: _Count = msgspec.field(name="linear_conv_kernel_dim", default=4)

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")

    def cache(self, text: "TextSpec") -> RecurrentState:
        return RecurrentState(*msgspec.structs.astuple(self))

    def tensors(self, text: "TextSpec", shard: "Shard") -> DeltaNetTensors:
        whole, own = self.cache(text), shard.share(self.key_heads)
        keys, _, values, *_ = whole.widths
        own_keys, own_heads = features(own, self.key_dim), features(own, whole.group)
        own_values, channels = features(own_heads, self.value_dim), 2 * keys + values
        # One tensor has all the queries, then all the keys, then all the values.
        shares = [
            range(first + rows.start, first + rows.stop)
            for first, rows in ((0, own_keys), (keys, own_keys), (2 * keys, own_values))
        ]

        def projection(name: str, outputs: int, rows: range) -> Matrix:
            return Matrix(f"linear_attn.in_proj_{name}", outputs, text.hidden, rows=rows)

        inputs = [projection("qkv", channels, rows) for rows in shares]
        inputs.append(projection("z", values, own_values))
        inputs += [projection(name, self.value_heads, own_heads) for name in "ba"]
        output = Matrix("linear_attn.out_proj", text.hidden, values, columns=own_values)
        taps = (channels, 1, self.conv_width)
        return DeltaNetTensors(
            whole.with_key_heads(len(own)),
            Matmul(tuple(inputs), text.norm("input_layernorm")),
            Matmul((output,), residual=True),
            tuple(Values("linear_attn.conv1d.weight", taps, rows) for rows in shares),
            Values("linear_attn.A_log", (self.value_heads,), own_heads),
            Values("linear_attn.dt_bias", (self.value_heads,), own_heads),
            # Unlike the family's other norms, it multiplies by the stored weight itself.
            RmsNorm("linear_attn.norm", self.value_dim, text.norm_eps),
        )

    def buffers(self, text: "TextSpec", shard: "Shard") -> dict[str, int]:
        widths = self.cache(text).with_key_heads(len(shard.share(self.key_heads))).widths
        # A card's operator also has the convolution's results.
        return {"delta inputs": sum(widths), "attended": widths[2], "convolved": sum(widths[:3])}

    def obstacle(self, text: "TextSpec", size: int, unit: int) -> str | None:
        if self.key_heads % size:
            return f"does not divide the {self.key_heads} key heads of the model's linear attention"
        return None
