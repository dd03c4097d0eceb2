"""What a model is, read from its JSON files alone. Free of torch and transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, cast

import msgspec

from npu.config.config_file import Config, ModelError, convert, read_json, section
from npu.config.text_spec import TextSpec
from npu.models.family import Family
from npu.models.registry import FAMILIES, VisionSpec
from npu.multimodal.options import OptionError
from npu.platform.kinds import KINDS
from npu.quantization.config import Gptq, read_quantization

__all__ = ["ModelError", "TextSpec", "VisionSpec"]

BLOCK_SIZE = 16  # tokens in one block of the KV cache, on the CPU

DType = Literal["float32", "bfloat16", "float16"]
DeviceKind = Literal["npu", "cuda", "cpu"]
DTYPE_BYTES: Mapping[str, int] = {"float32": 4, "bfloat16": 2, "float16": 2}


class ModelSpec(msgspec.Struct, frozen=True):
    folder: str
    architecture: str
    # Never "auto". KV and image embeddings are stored in it; arithmetic may be wider.
    dtype: DType
    # Of the float weights in the files, if config.json is to be believed. Only the plan uses it.
    stored_dtype: DType
    processor: dict[str, Any]
    text: TextSpec
    vision: VisionSpec | None
    eos_tokens: tuple[int, ...]
    quantization: Gptq | None = None
    # How the conf wants it run. `device` is never "auto".
    device: DeviceKind = "cpu"
    # The memory of each visible card of a host.
    card_bytes: tuple[int, ...] = ()
    kernels: str = "auto"
    int8_at_load: bool = False
    on_self_test_failure: Literal["fall_back", "refuse"] = "fall_back"

    @property
    def family(self) -> Family:
        return FAMILIES[self.architecture]

    @property
    def image_placeholder(self) -> str | None:
        return self.family.vision.placeholder if self.family.vision else None

    @property
    def image_frame(self) -> str:
        return self.family.vision.frame if self.family.vision else "{}"

    @property
    def vision_tensors(self) -> tuple[str, ...]:
        """How their names begin."""
        return self.family.vision.tensors if self.family.vision else ()

    @property
    def block_size(self) -> int:
        return BLOCK_SIZE if self.device == "cpu" else KINDS[self.device].block_size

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
        return self.vision.max_rows if self.vision else 0


def read_spec(
    folder: str | Path, dtype: str = "auto", processor: Mapping[str, Any] = {}
) -> ModelSpec:
    """Raises ModelError for whatever we cannot serve, or would silently get wrong."""
    folder = Path(folder).absolute()
    config = read_json(folder / "config.json")
    architecture = next(iter(convert(config.get("architectures", []), list[str])), None)
    if architecture is None or architecture not in FAMILIES:
        raise ModelError(
            f"the architecture {architecture or config.get('model_type')} is not supported; "
            f"supported: {', '.join(FAMILIES)}"
        )
    try:
        quantization = read_quantization(section(config, "quantization_config"))
    except ValueError as error:
        raise ModelError(f"config.json: quantization_config: {error}") from None
    family, settings = FAMILIES[architecture], section(config, "text_config") | config
    stored = str(settings.get("dtype") or settings.get("torch_dtype") or "float32")
    return ModelSpec(
        folder=str(folder),
        architecture=architecture,
        dtype=_choose_dtype(stored if dtype == "auto" else dtype),
        stored_dtype=_choose_dtype(stored if stored in DTYPE_BYTES else "float32"),
        processor=dict(processor),
        text=family.read_text(config),
        vision=_read_vision(family, folder, config, processor),
        eos_tokens=_read_eos_tokens(folder, settings),
        quantization=quantization,
    )


def weight_files(folder: str | Path) -> list[str]:
    """The names of the safetensors files that hold the model."""
    index = Path(folder) / "model.safetensors.index.json"
    if not index.exists():
        return ["model.safetensors"]
    weight_map = convert(read_json(index).get("weight_map"), dict[str, str], index.name)
    return sorted(set(weight_map.values()))


def _read_vision(
    family: Family, folder: Path, config: Config, options: Mapping[str, Any]
) -> VisionSpec | None:
    if family.vision is None:
        for key in options:
            raise ModelError(f"model.processor.{key} is set, but the model takes no images")
        return None
    try:
        return family.vision.read(folder, config, options)
    except OptionError as error:
        raise ModelError(str(error)) from None


def _choose_dtype(asked: str) -> DType:
    if asked not in DTYPE_BYTES:
        raise ModelError(f"the dtype {asked} is not supported; supported: {', '.join(DTYPE_BYTES)}")
    return cast(DType, asked)


def _read_eos_tokens(folder: Path, config: Config) -> tuple[int, ...]:
    """Like `generate`, falls back on config.json only where there is no generation config."""
    path = folder / "generation_config.json"
    eos = read_json(path).get("eos_token_id", ()) if path.exists() else config.get("eos_token_id")
    if eos is None:
        return ()
    return (eos,) if isinstance(eos, int) else convert(eos, tuple[int, ...], "eos_token_id")
