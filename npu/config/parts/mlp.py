"""The dense MLP: a SwiGLU, whose width is divided among the ranks."""

from typing import TYPE_CHECKING, NamedTuple

from npu.config.parts.manifest import Matmul, Matrix, PartSpec

if TYPE_CHECKING:
    from npu.config.text_spec import TextSpec
    from npu.distributed.shard import Shard


class MlpTensors(NamedTuple):
    up: Matmul
    down: Matmul


class MlpSpec(PartSpec, frozen=True):
    bias: bool = False

    def tensors(self, text: "TextSpec", shard: "Shard") -> MlpTensors:
        hidden, width, own = text.hidden, text.intermediate, shard.intermediate
        gate, up = (Matrix(f"mlp.{n}_proj", width, hidden, self.bias, own) for n in ("gate", "up"))
        down = Matrix("mlp.down_proj", hidden, width, self.bias, columns=own)
        norm = text.norm("post_attention_layernorm")
        return MlpTensors(Matmul((gate, up), norm, "swiglu"), Matmul((down,), residual=True))

    def buffers(self, text: "TextSpec", shard: "Shard") -> dict[str, int]:
        return {"inner": len(shard.intermediate)}

    def obstacle(self, text: "TextSpec", size: int, unit: int) -> str | None:
        if (units := -(-text.intermediate // unit)) < size:
            return f"is more than the {units} parts that the model's MLP can be cut into"
        return None
