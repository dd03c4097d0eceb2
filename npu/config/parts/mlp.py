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
        up, down = swiglu("mlp", text.hidden, text.intermediate, shard.intermediate, self.bias)
        norm = text.norm("post_attention_layernorm")
        return MlpTensors(up._replace(norm=norm), down._replace(residual=True))

    def buffers(self, text: "TextSpec", shard: "Shard") -> dict[str, int]:
        return {"inner": len(shard.intermediate)}

    def obstacle(self, text: "TextSpec", size: int, unit: int) -> str | None:
        if (units := -(-text.intermediate // unit)) < size:
            return f"is more than the {units} parts that the model's MLP can be cut into"
        return None


def swiglu(name: str, hidden: int, width: int, own: range, bias: bool = False) -> MlpTensors:
    """Declares an MLP without a norm or a residual add. This rank has `own` of its width."""
    gate, up = (Matrix(f"{name}.{each}_proj", width, hidden, bias, own) for each in ("gate", "up"))
    down = Matrix(f"{name}.down_proj", hidden, width, bias, columns=own)
    return MlpTensors(Matmul((gate, up), activation="swiglu"), Matmul((down,)))
