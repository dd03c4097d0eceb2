"""How a checkpoint says that it is quantized, and which of those ways we serve. Free of torch."""

from typing import Any

import msgspec

PACKED = 4  # 8-bit values in one int32 word of the checkpoint


class Gptq(msgspec.Struct, frozen=True):
    """8-bit weights, with a scale and a zero for each output and each group of inputs."""

    # None: all of a projection's inputs are one group.
    group_size: int | None
    # A group's inputs are scattered, as `g_idx` says, and not adjacent.
    desc_act: bool
    # What to add to a stored zero: the first format keeps each as one less than it is.
    zero_offset: int

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group_size or inputs))


class _Config(msgspec.Struct):
    bits: int
    group_size: int = 128
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"  # the newer name of checkpoint_format
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, dict[str, Any]] = {}


_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}


def read_quantization(section: dict[str, Any]) -> Gptq | None:
    """Reads config.json's `quantization_config`. Raises ValueError for what we cannot serve."""
    if not section:
        return None
    if (method := section.get("quant_method")) != "gptq":
        raise ValueError(f"the method {method!r} is not supported (only 'gptq', in 8 bits)")
    config = msgspec.convert(section, _Config)
    layout = "marlin" if config.is_marlin_format else config.checkpoint_format or config.format
    if config.bits != 8:
        raise ValueError(f"GPTQ in {config.bits} bits is not supported (only in 8)")
    if layout not in _ZERO_OFFSETS:
        raise ValueError(f"the format {layout!r} is not supported (only 'gptq' and 'gptq_v2')")
    if config.pack_dtype != "int32":
        raise ValueError(f"pack_dtype {config.pack_dtype!r} is not supported (only 'int32')")
    if any(config.dynamic.values()):
        raise ValueError("`dynamic` settings that differ from layer to layer are not supported")
    if config.group_size == -1:
        return Gptq(None, False, _ZERO_OFFSETS[layout])
    if config.group_size < 1 or config.group_size % PACKED:
        raise ValueError(f"group_size {config.group_size} is neither -1 nor a multiple of {PACKED}")
    return Gptq(config.group_size, config.desc_act, _ZERO_OFFSETS[layout])
