"""How a checkpoint says that it is quantized, and which of those ways we serve. Free of torch."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec

from npu.config.config_file import Config, ModelError, read_json, section
from npu.config.folder import MODELSLIM
from npu.quantization.methods import (
    Awq,
    CompressedW8A8,
    CompressedWeightOnly,
    Gptq,
    ModelSlim,
    Quantization,
    common_name,
)

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
# Whether each of ModelSlim's types is static. W8A8_MIX has the tensors for both, and is served
# as dynamic, so that an answer does not depend on which stage computed a token.
_MODELSLIM_TYPES = {"W8A8": True, "W8A8_DYNAMIC": False, "W8A8_MIX": False}


class _Gptq(msgspec.Struct):
    bits: int
    group_size: int = 128
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"  # the newer name of checkpoint_format
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, dict[str, Any]] = {}


class _Awq(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str = "gemm"
    modules_to_not_convert: list[str] = []


class _Arguments(msgspec.Struct, frozen=True):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    dynamic: bool | str = False
    actorder: bool | str | None = None


class _Group(msgspec.Struct):
    weights: _Arguments
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None


class _Compressed(msgspec.Struct):
    format: str
    config_groups: dict[str, _Group] = {}
    ignore: list[str] = []
    kv_cache_scheme: dict[str, Any] = {}
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}


def read_quantization(folder: Path, config: Config) -> Quantization | None:
    """`config` is config.json. Raises ModelError for what we cannot serve."""
    where = "config.json: quantization_config"
    try:
        if (folder / MODELSLIM).exists():
            where = MODELSLIM
            return _modelslim(read_json(folder / MODELSLIM))
        if not (given := section(config, "quantization_config")):
            return None
        method = str(given.get("quant_method")).lower()
        if method == "ascend":
            raise ValueError(f"ModelSlim's {MODELSLIM} is missing; download or copy it too")
        _require("the method", method, *_READERS)
        return _READERS[method]({key: each for key, each in given.items() if each is not None})
    except (ValueError, re.error) as error:
        raise ModelError(f"{where}: {error}") from None


def _gptq(given: Config) -> Gptq:
    config = msgspec.convert(given, _Gptq)
    layout = "marlin" if config.is_marlin_format else config.checkpoint_format or config.format
    _require("GPTQ with bits", config.bits, 4, 8)
    _require("the format", layout, *_ZERO_OFFSETS)
    _require("pack_dtype", config.pack_dtype, "int32")
    if any(config.dynamic.values()):
        raise ValueError("`dynamic` settings that differ from layer to layer are not supported")
    group_size = _group_size(config.group_size, config.bits)
    return Gptq(
        bits=config.bits,
        group_size=group_size,
        desc_act=config.desc_act and group_size is not None,
        zero_offset=_ZERO_OFFSETS[layout],
        skipped=_patterns([each[2:] for each in config.dynamic if each.startswith("-:")]),
    )


def _awq(given: Config) -> Awq:
    config = msgspec.convert(given, _Awq)
    _require("AWQ with bits", config.bits, 4)
    _require("AWQ's version", config.version.lower(), "gemm")
    _require("AWQ with zero_point", config.zero_point, True)
    skipped = tuple(f".*{re.escape(each)}(?!_proj)" for each in config.modules_to_not_convert)
    return Awq(bits=4, group_size=_group_size(config.group_size, 4), skipped=skipped)


def _compressed(given: Config) -> CompressedW8A8 | CompressedWeightOnly:
    config = msgspec.convert(given, _Compressed)
    groups = list(config.config_groups.values())
    for group in groups:
        _require("weights of the type", group.weights.type, "int")
    _require("the format", config.format, "int-quantized", "pack-quantized")
    _require("the sparse format", config.sparsity_config.get("format", "dense"), "dense")
    for what, is_used in {
        "a quantized KV cache (kv_cache_scheme)": config.kv_cache_scheme,
        "transform_config": config.transform_config,
        "output_activations": any(group.output_activations for group in groups),
        "a checkpoint without config_groups": not groups,
    }.items():
        if is_used:
            raise ValueError(f"{what} is not supported")
    skipped = _patterns(
        [each[3:] if each.startswith("re:") else f"{re.escape(each)}$" for each in config.ignore]
    )
    if config.format == "pack-quantized":
        return _compressed_weight_only(groups, skipped)
    activations = sorted({_w8a8_activations(group) for group in groups})
    return CompressedW8A8(activations=tuple(activations), skipped=skipped)


def _w8a8_activations(group: _Group) -> Literal["static", "dynamic"]:
    weights, inputs = group.weights, group.input_activations
    if inputs is None:
        raise ValueError("the format 'int-quantized' without input_activations is not supported")
    scheme = f"W{weights.num_bits}A{inputs.num_bits}"
    _require("'int-quantized' in the scheme", scheme, "W8A8")
    _require("activations of the type", inputs.type, "int")
    _require("W8A8 with the weights' strategy", weights.strategy, "channel", "tensor")
    _require("W8A8 with the weights' symmetric", weights.symmetric, True)
    if not inputs.dynamic:
        _require("the static activations' strategy", inputs.strategy, "tensor")
        return "static"
    _require("the dynamic activations' strategy", inputs.strategy, "token")
    _require("the dynamic activations' symmetric", inputs.symmetric, True)
    return "dynamic"


def _compressed_weight_only(groups: list[_Group], skipped: tuple[str, ...]) -> CompressedWeightOnly:
    if any(group.input_activations for group in groups):
        raise ValueError("the format 'pack-quantized' with input_activations is not supported")
    weights, *others = {group.weights for group in groups}
    if others:
        raise ValueError("config_groups whose weights differ in bits or groups are not supported")
    _require("weights with num_bits", weights.num_bits, 4, 8)
    _require("the weights' strategy", weights.strategy, "group", "channel")
    size = (weights.group_size or 0) if weights.strategy == "group" else -1
    return CompressedWeightOnly(
        bits=weights.num_bits,
        group_size=_group_size(size, weights.num_bits),
        desc_act=weights.actorder in (True, "group", "dynamic"),
        symmetric=weights.symmetric,
        skipped=skipped,
    )


def _modelslim(description: Config) -> ModelSlim:
    """The description gives each tensor's type, beside a few keys about the whole checkpoint."""
    for key in ("kv_cache_type", "kv_quant_type", "fa_quant_type"):
        if description.get(key):
            raise ValueError(f"quantized attention ({key} {description[key]}) is not supported")
    is_static: dict[str, bool] = {}
    for tensor, kind in description.items():
        if tensor.endswith(".weight") and kind != "FLOAT":
            _require(f"in {tensor}, the type", str(kind), "FLOAT", *_MODELSLIM_TYPES)
            name, static = common_name(tensor.removesuffix(".weight")), _MODELSLIM_TYPES[kind]
            if is_static.setdefault(name, static) != static:
                raise ValueError(f"{name} is static in some experts and dynamic in others")
    kinds: set[Literal["static", "dynamic"]] = {
        "static" if each else "dynamic" for each in is_static.values()
    }
    return ModelSlim(activations=tuple(sorted(kinds)), is_static=is_static)


def _group_size(size: int, bits: int) -> int | None:
    if size != -1 and (size < 1 or size % (32 // bits)):
        raise ValueError(f"group_size {size} is neither -1 nor a multiple of {32 // bits}")
    return None if size == -1 else size


def _patterns(patterns: list[str]) -> tuple[str, ...]:
    return tuple(re.compile(each).pattern for each in patterns)


def _require(what: str, value: object, *served: object) -> None:
    if value not in served:
        raise ValueError(f"{what} {value!r} is not supported (only {', '.join(map(repr, served))})")


_READERS: dict[str, Callable[[Config], Quantization]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed,
}
