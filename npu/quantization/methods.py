"""One object for each way that weights are quantized. Free of torch.

A method knows which projections it applies to, where ranks may cut them and how large they are.
Its `reader` turns a checkpoint's tensors into a matrix of npu.quantization.matrices, which
defines the arithmetic.
"""

import re
from typing import ClassVar, Literal, NamedTuple

import msgspec

_FLOAT = _INDEX = 4  # the bytes of a scale, and of a group's number
_MODEL_PREFIX = re.compile(r"^((model|language_model|text_model)\.)+")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
# Quantizers leave a mixture's routers in floats, whether or not their config says so.
_ROUTERS = (".mlp.gate", ".shared_expert_gate")


class Size(NamedTuple):
    total: int
    # The bytes that the CPU maps from a file, and so shares with other processes.
    mapped: int


class Block(NamedTuple):
    """One rank's block of a projection."""

    outputs: int
    inputs: int
    # Given if the ranks divide the inputs. Otherwise they divide the outputs.
    all_inputs: int | None = None
    # Whether there is more than one rank.
    is_cut: bool = False


class Scheme(NamedTuple):
    """A kind of integer product, which the self-test must check."""

    bits: int
    # The inputs that share a scale: 0 for all of them.
    group_size: int = 0
    activations: Literal["floats", "static", "dynamic"] = "floats"


class Method(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    # The function that reads a projection: see npu.quantization.source.
    reader: ClassVar[str]
    # Whether the quantizer may give a bias to a norm or a projection that had none.
    adds_biases: ClassVar[bool] = False
    # Patterns for the names of the projections that stay in floats.
    skipped: tuple[str, ...] = ()

    @property
    def unit(self) -> int:
        """Ranks divide a projection's inputs in multiples of this."""
        raise NotImplementedError

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        raise NotImplementedError

    def size(self, block: Block) -> Size:
        raise NotImplementedError

    def applies_to(self, name: str) -> bool:
        """For the plan, which has no weight files. `name` is like "layers.3.mlp.down_proj"."""
        names = (f"model.{name}", f"model.language_model.{name}")
        is_skipped = any(re.match(pattern, each) for pattern in self.skipped for each in names)
        return name.startswith("layers.") and not name.endswith(_ROUTERS) and not is_skipped


class WeightOnly(Method, frozen=True, kw_only=True):
    """Levels of 8 or 4 bits, with a scale and a zero for each output and each group of inputs."""

    bits: int
    # None: all of a projection's inputs are one group.
    group_size: int | None
    # A group's inputs are scattered, as a tensor of the checkpoint says, and not adjacent.
    desc_act: bool = False

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def unit(self) -> int:
        return self.group_size or self.per_word

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return (Scheme(self.bits, self.group_size or 0),)

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group_size or inputs))

    def size(self, block: Block) -> Size:
        groups = self.groups((block.all_inputs or block.inputs) if self.desc_act else block.inputs)
        levels = block.outputs * block.inputs * self.bits // 8
        tables = groups * block.outputs * (1 + _FLOAT) + block.inputs * _INDEX
        return Size(levels + tables, levels if self._is_mapped(block) else 0)

    def _is_mapped(self, block: Block) -> bool:
        return False


class Gptq(WeightOnly, frozen=True, kw_only=True):
    reader = "npu.quantization.packed:read_gptq"
    # What to add to a stored zero: the first format keeps each as one less than it is.
    zero_offset: int

    def _is_mapped(self, block: Block) -> bool:
        """Only a slice of a file's whole rows is mapped, and GPTQ's rows are inputs."""
        return block.all_inputs is not None or not block.is_cut


class Awq(WeightOnly, frozen=True, kw_only=True):
    reader = "npu.quantization.packed:read_awq"


class CompressedWeightOnly(WeightOnly, frozen=True, kw_only=True):
    """compressed-tensors' format "pack-quantized"."""

    reader = "npu.quantization.packed:read_compressed"
    symmetric: bool


class W8A8(Method, frozen=True, kw_only=True):
    """Signed 8-bit weights with a scale for each output, and activations in 8 bits too."""

    activations: tuple[Literal["static", "dynamic"], ...]

    @property
    def unit(self) -> int:
        return 1

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return tuple(Scheme(8, 0, each) for each in self.activations)

    def size(self, block: Block) -> Size:
        levels = block.outputs * block.inputs
        vectors = block.outputs * _FLOAT * (2 if "static" in self.activations else 1)
        return Size(levels + vectors, 0 if block.is_cut and block.all_inputs else levels)


class CompressedW8A8(W8A8, frozen=True, kw_only=True):
    """compressed-tensors' format "int-quantized"."""

    reader = "npu.quantization.w8a8:read_compressed"


class ModelSlim(W8A8, frozen=True, kw_only=True):
    reader = "npu.quantization.w8a8:read_modelslim"
    adds_biases = True
    # Whether each quantized projection is static, by its `common_name`.
    is_static: dict[str, bool]

    def applies_to(self, name: str) -> bool:
        return common_name(name) in self.is_static


Quantization = Gptq | Awq | CompressedWeightOnly | CompressedW8A8 | ModelSlim
AtLoadName = Literal["int8", "int4"]


class AtLoad(NamedTuple):
    """Rounds a checkpoint's float projections while they are loaded, into the weight cache."""

    bits: int
    group_size: int  # 0: all of a projection's inputs are one group
    # The class that rounds and lays out one projection: see npu.quantization.int8.
    form: str
    # The name of another method for the output head, whose errors go straight into the logits.
    for_head: AtLoadName | None = None

    def of(self, name: str) -> "AtLoad":
        """The method for a projection. A tied head has the embedding table's name."""
        is_head = name.endswith(("lm_head", "embed_tokens"))
        return AT_LOAD[self.for_head] if self.for_head and is_head else self

    @property
    def unit(self) -> int:
        """A block stays in floats unless its inputs are a multiple of this."""
        return self.group_size or 32 // self.bits

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return tuple({Scheme(m.bits, m.group_size): None for m in (self, self.of("lm_head"))})

    def size(self, block: Block) -> Size:
        entries = block.outputs * (block.inputs // (self.group_size or block.inputs))
        mapped = block.outputs * block.inputs * self.bits // 8 + entries * _FLOAT
        return Size(mapped + entries + block.inputs * _INDEX, mapped)


AT_LOAD: dict[str, AtLoad] = {
    "int8": AtLoad(8, 0, "npu.quantization.int8:Int8Form"),
    "int4": AtLoad(4, 32, "npu.quantization.int4:Int4Form", for_head="int8"),
}


def common_name(name: str) -> str:
    """A projection's name without the model's prefix, and the same for all of a layer's experts."""
    return _EXPERT.sub("*", _MODEL_PREFIX.sub("", name))
