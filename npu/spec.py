"""What a model is, read from its JSON files alone. Free of torch and transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec

from npu.quantization import Gptq, read_quantization
from npu.tiling import OptionError, Tiling, read_tiling

BLOCK_SIZE = 16  # tokens in one block of the KV cache

DType = Literal["float32", "bfloat16", "float16"]
DTYPE_BYTES: Mapping[str, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
ARCHITECTURES = ("Idefics3ForConditionalGeneration", "LlamaForCausalLM")

_Count = Annotated[int, msgspec.Meta(gt=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]
_T = TypeVar("_T")


class ModelError(Exception):
    """The model cannot be served as asked. The message is one line for the operator."""


class TextSpec(msgspec.Struct, frozen=True):
    """Fields carry config.json's names on the wire, and transformers' defaults."""

    layers: _Count = msgspec.field(name="num_hidden_layers", default=32)
    hidden: _Count = msgspec.field(name="hidden_size", default=4096)
    intermediate: _Count = msgspec.field(name="intermediate_size", default=11008)
    heads: _Count = msgspec.field(name="num_attention_heads", default=32)
    kv_heads: int = msgspec.field(name="num_key_value_heads", default=0)
    head_dim: int = 0
    vocab: _Count = msgspec.field(name="vocab_size", default=32000)
    max_positions: _Count = msgspec.field(name="max_position_embeddings", default=2048)
    norm_eps: float = msgspec.field(name="rms_norm_eps", default=1e-6)
    rope_theta: _Positive = 10000.0
    tied_embeddings: bool = msgspec.field(name="tie_word_embeddings", default=False)
    attention_bias: bool = False
    mlp_bias: bool = False


class VisionSpec(msgspec.Struct, frozen=True):
    tiling: Tiling
    image_token: int = msgspec.field(name="image_token_id", default=128257)
    # Squares of this many patches a side are merged into one embedding row.
    merge: _Count = msgspec.field(name="scale_factor", default=2)
    layers: _Count = msgspec.field(name="num_hidden_layers", default=12)
    hidden: _Count = msgspec.field(name="hidden_size", default=1152)
    intermediate: _Count = msgspec.field(name="intermediate_size", default=3072)
    heads: _Count = msgspec.field(name="num_attention_heads", default=16)
    image_size: _Count = 224
    patch_size: _Count = 32
    norm_eps: float = msgspec.field(name="layer_norm_eps", default=1e-6)

    @property
    def tile_rows(self) -> int:
        return (self.image_size // self.patch_size // self.merge) ** 2


class ModelSpec(msgspec.Struct, frozen=True):
    folder: str
    architecture: str
    # Never "auto". KV and image embeddings are stored in it; arithmetic may be wider.
    dtype: DType
    processor: dict[str, Any]
    text: TextSpec
    vision: VisionSpec | None
    eos_tokens: tuple[int, ...]
    image_placeholder: str | None
    quantization: Gptq | None = None

    @property
    def kv_bytes_per_token(self) -> int:
        text = self.text
        return text.kv_heads * text.layers * 2 * text.head_dim * DTYPE_BYTES[self.dtype]

    @property
    def embedding_bytes_per_token(self) -> int:
        return self.text.hidden * DTYPE_BYTES[self.dtype]

    @property
    def max_image_rows(self) -> int:
        """The most embedding rows that one image can have; 0 for a text-only model."""
        return self.vision.tiling.max_tiles * self.vision.tile_rows if self.vision else 0


def read_spec(
    folder: str | Path, dtype: str = "auto", processor: Mapping[str, Any] = {}
) -> ModelSpec:
    """Raises ModelError for whatever we cannot serve, or would silently get wrong."""
    folder = Path(folder).absolute()
    config = _read_json(folder / "config.json")
    architecture = next(iter(_convert(config.get("architectures", []), list[str])), None)
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"the architecture {architecture or config.get('model_type')} is not supported; "
            f"supported: {', '.join(ARCHITECTURES)}"
        )
    try:
        quantization = read_quantization(_section(config, "quantization_config"))
    except ValueError as error:
        raise ModelError(f"config.json: quantization_config: {error}") from None
    if architecture == "LlamaForCausalLM":
        if processor:
            key = next(iter(processor))
            raise ModelError(f"model.processor.{key} is set, but the model takes no images")
        text_config, vision = config, None
    else:
        tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
        text_config = _section(config, "text_config") | tied
        vision = _read_vision(folder, config, processor)
    return ModelSpec(
        folder=str(folder),
        architecture=architecture,
        dtype=_choose_dtype(dtype, text_config | config),
        processor=dict(processor),
        text=_read_text(text_config),
        vision=vision,
        eos_tokens=_read_eos_tokens(folder, text_config | config),
        image_placeholder="<image>" if vision else None,
        quantization=quantization,
    )


def weight_files(folder: str | Path) -> list[str]:
    """The names of the safetensors files that hold the model."""
    index = Path(folder) / "model.safetensors.index.json"
    if not index.exists():
        return ["model.safetensors"]
    weight_map = _convert(_read_json(index).get("weight_map"), dict[str, str], index.name)
    return sorted(set(weight_map.values()))


def _read_text(config: dict[str, Any]) -> TextSpec:
    _require(config, "model_type", "llama")
    _require(config, "hidden_act", "silu")
    _require(config, "rope_interleaved", False)
    rope = _section(config, "rope_scaling") or _section(config, "rope_parameters")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "default":
        raise ModelError(f"config.json: rope scaling of type {kind!r} is not supported")
    _require(config | rope, "partial_rotary_factor", 1.0)
    text = _convert(config | rope, TextSpec)
    text = msgspec.structs.replace(
        text,
        kv_heads=text.kv_heads or text.heads,
        head_dim=text.head_dim or text.hidden // text.heads,
    )
    if text.kv_heads < 1 or text.heads % text.kv_heads:
        raise ModelError(f"config.json: {text.heads} heads cannot share {text.kv_heads} KV heads")
    if text.head_dim < 2 or text.head_dim % 2:
        raise ModelError(f"config.json: a head size of {text.head_dim} cannot be rotated in pairs")
    return text


def _read_vision(folder: Path, config: dict[str, Any], options: Mapping[str, Any]) -> VisionSpec:
    tower = _section(config, "vision_config")
    _require(tower, "hidden_act", "gelu_pytorch_tanh")
    _require(tower, "num_channels", 3)
    # transformers 5 saves the image processor inside the processor's file.
    outer_file = folder / "processor_config.json"
    outer = _read_json(outer_file) if outer_file.exists() else {}
    saved = _section(outer, "image_processor") or _read_json(folder / "preprocessor_config.json")
    try:
        tiling = read_tiling(saved, options, _convert(tower.get("image_size", 224), int))
    except OptionError as error:
        raise ModelError(str(error)) from None
    shared = {key: config[key] for key in ("image_token_id", "scale_factor") if key in config}
    vision = _convert(tower | shared | {"tiling": tiling}, VisionSpec)
    if vision.hidden % vision.heads or vision.image_size % (vision.patch_size * vision.merge):
        raise ModelError("config.json: the sizes in vision_config do not divide one another")
    if outer.get("image_seq_len", vision.tile_rows) != vision.tile_rows:
        raise ModelError(
            f"processor_config.json: image_seq_len is {outer['image_seq_len']}, "
            f"but the model makes {vision.tile_rows} rows of a tile"
        )
    return vision


def _choose_dtype(asked: str, config: dict[str, Any]) -> DType:
    if asked == "auto":
        asked = str(config.get("dtype") or config.get("torch_dtype") or "float32")
    if asked not in DTYPE_BYTES:
        raise ModelError(f"the dtype {asked} is not supported; supported: {', '.join(DTYPE_BYTES)}")
    return cast(DType, asked)


def _read_eos_tokens(folder: Path, config: dict[str, Any]) -> tuple[int, ...]:
    """Like `generate`, falls back on config.json only where there is no generation config."""
    path = folder / "generation_config.json"
    eos = _read_json(path).get("eos_token_id", ()) if path.exists() else config.get("eos_token_id")
    if eos is None:
        return ()
    return (eos,) if isinstance(eos, int) else _convert(eos, tuple[int, ...], "eos_token_id")


def _read_json(path: Path) -> dict[str, Any]:
    """A key whose value is null is left out, since to transformers it means the default."""
    try:
        return _section({path.name: json.loads(path.read_bytes())}, path.name)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = _convert(config.get(key, {}), dict[str, Any], key)
    return {name: value for name, value in section.items() if value is not None}


def _convert(value: Any, kind: type[_T], where: str = "config.json") -> _T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ModelError(f"{where}: {error}") from None


def _require(config: dict[str, Any], key: str, supported: object) -> None:
    if config.get(key, supported) != supported:
        only = "" if supported is None else f" {config[key]!r} (only {supported!r})"
        raise ModelError(f"config.json: {key}{only} is not supported")
