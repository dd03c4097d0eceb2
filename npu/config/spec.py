"""What a model is, read from its JSON files alone. Free of torch and transformers."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, cast

import msgspec

from npu.config.cache_spec import PagedKv
from npu.config.config_file import Config, ModelError, convert, read_json, section
from npu.config.folder import weight_files
from npu.config.overrides import with_overrides
from npu.config.text_spec import TextSpec, with_outer_scaling
from npu.config.tokenizer_files import SavedTokenizer
from npu.models.family import Family
from npu.models.registry import FAMILIES, VisionSpec
from npu.multimodal.options import OptionError
from npu.platform.kinds import KINDS
from npu.quantization.config import read_quantization
from npu.quantization.methods import (
    AT_LOAD,
    W8A8,
    AtLoad,
    AtLoadName,
    Block,
    Quantization,
    Scheme,
    Size,
)
from npu.weights.digest import Content

__all__ = ["ModelError", "TextSpec", "VisionSpec", "weight_files"]

BLOCK_SIZE = 16  # tokens in one block of the KV cache, on the CPU

DType = Literal["float32", "bfloat16", "float16"]
DeviceKind = Literal["npu", "cuda", "cpu"]
DTYPE_BYTES: Mapping[str, int] = {"float32": 4, "bfloat16": 2, "float16": 2}


class ModelSpec(msgspec.Struct, frozen=True):
    folder: str
    architecture: str
    # Never "auto". KV and image embeddings are stored in it; arithmetic may be wider.
    dtype: DType
    # The dtype of the float weights in the files, according to config.json. Only the plan uses it.
    stored_dtype: DType
    processor: dict[str, Any]
    text: TextSpec
    vision: VisionSpec | None
    eos_tokens: tuple[int, ...]
    quantization: Quantization | None = None
    config_overrides: dict[str, Any] = {}
    # In place of the sampling defaults in generation_config.json.
    sampling: dict[str, Any] | None = None
    # How the conf wants it run. `device` is never "auto".
    device: DeviceKind = "cpu"
    # The memory of each visible card of a host.
    card_bytes: tuple[int, ...] = ()
    kernels: str = "auto"
    quantize_at_load: AtLoadName | None = None
    on_self_test_failure: Literal["fall_back", "refuse"] = "fall_back"
    # The files that the tree is pinned to, by name (npu/config/identity.py). The weights may
    # still be downloading when the tree starts, so they are filled in before the first worker does.
    descriptions: dict[str, Content] = {}
    weights: dict[str, Content] = {}
    # The operator's own chat template: its path, and what it held.
    own_template: tuple[str, Content] | None = None
    # The smaller model that guesses this one's tokens.
    draft: "ModelSpec | None" = None

    @property
    def revision(self) -> str | None:
        """The commit of a model in the hub's cache, which names the model's folder after it."""
        folder = Path(self.folder)
        return folder.name if folder.parent.name == "snapshots" else None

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
        """The prefixes of the vision tensors' names."""
        return self.family.vision.tensors if self.family.vision else ()

    @property
    def at_load(self) -> AtLoad | None:
        """A W8A8 checkpoint has chosen which of its layers are too sensitive to quantize."""
        if self.quantize_at_load is None or isinstance(self.quantization, W8A8):
            return None
        return AT_LOAD[self.quantize_at_load]

    @property
    def quantized_unit(self) -> int:
        """Ranks divide the MLP's width in multiples of this."""
        return math.lcm(*(each.unit for each in (self.quantization, self.at_load) if each))

    @property
    def quantized_schemes(self) -> tuple[Scheme, ...]:
        methods = (each for each in (self.quantization, self.at_load) if each)
        return tuple(dict.fromkeys(scheme for each in methods for scheme in each.schemes))

    def quantized_size(
        self, name: str, outputs: int, inputs: int, all_inputs: int | None = None, cut: bool = False
    ) -> Size | None:
        """The bytes of a rank's block of a projection like "layers.3.mlp.down_proj".

        None if it is in floats. `all_inputs` and `cut` are as a Block has them.
        """
        block = Block(outputs, inputs, all_inputs, cut)
        if self.quantization and self.quantization.applies_to(name):
            return self.quantization.size(block)
        method = self.at_load and self.at_load.of(name)
        return method.size(block) if method and not inputs % method.unit else None

    @property
    def block_size(self) -> int:
        return BLOCK_SIZE if self.device == "cpu" else KINDS[self.device].block_size

    def kv_head_bytes(self, *, in_cache: bool = False) -> int:
        """Of one KV head and one token, in all layers. A card's cache may pad its heads."""
        caches = [cache for cache in self.text.caches if isinstance(cache, PagedKv)]
        if in_cache and (kind := KINDS.get(self.device)):
            caches = [PagedKv(kind.page_width(cache.head_dim)) for cache in caches]
        return sum(cache.head_bytes(DTYPE_BYTES[self.dtype]) for cache in caches)

    @property
    def kv_bytes_per_token(self) -> int:
        return self.text.kv_heads * self.kv_head_bytes()

    @property
    def state_bytes(self) -> int:
        """The recurrent state of one sequence, in all layers."""
        return sum(state.key_heads * state.head_bytes for state in self.text.states)

    @property
    def embedding_bytes_per_token(self) -> int:
        return self.text.hidden * (1 + self.text.deepstack_layers) * DTYPE_BYTES[self.dtype]

    @property
    def max_image_rows(self) -> int:
        """The most embedding rows that one image can have; 0 for a text-only model."""
        return self.vision.max_rows if self.vision else 0


def read_spec(
    folder: str | Path,
    dtype: str = "auto",
    processor: Mapping[str, Any] = {},
    overrides: Mapping[str, Any] = {},
) -> ModelSpec:
    """Raises ModelError for whatever we cannot serve, or would silently get wrong."""
    folder = Path(folder).absolute()
    config = read_json(folder / "config.json")
    config = with_outer_scaling(with_overrides(config, overrides) if overrides else config)
    architecture = _choose_architecture(config)
    quantization = read_quantization(folder, config)
    family, settings = FAMILIES[architecture], section(config, "text_config") | config
    stored = str(settings.get("dtype") or settings.get("torch_dtype") or "float32")
    text = family.read_text(config)
    return ModelSpec(
        folder=str(folder),
        architecture=architecture,
        dtype=_choose_dtype(stored if dtype == "auto" else dtype),
        stored_dtype=_choose_dtype(stored if stored in DTYPE_BYTES else "float32"),
        processor=dict(processor),
        text=text,
        vision=_read_vision(family, folder, config, processor),
        eos_tokens=_read_eos_tokens(folder, config, text.vocab),
        quantization=quantization,
        config_overrides=dict(overrides),
    )


def _choose_architecture(config: Config) -> str:
    """Trainers may leave the name out, or save a wrapper's, such as FSDPQwen2ForCausalLM."""
    named = next(iter(convert(config.get("architectures", []), list[str])), "")
    kind = config.get("model_type")
    prefix = f"{kind}for".replace("_", "")
    for architecture in FAMILIES:
        known = architecture.lower()
        if named.lower().endswith(known) if named else known.replace("_", "").startswith(prefix):
            return architecture
    raise ModelError(
        f"the architecture {named or kind} is not supported; supported: {', '.join(FAMILIES)}"
    )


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


def _read_eos_tokens(folder: Path, config: Config, vocab: int) -> tuple[int, ...]:
    """The end tokens of both configs and the tokenizer: a fine-tune often updates only one."""
    path, tokenizer = folder / "generation_config.json", SavedTokenizer(folder)
    tokens = _eos_ids(read_json(path), path.name) if path.exists() else []
    tokens += _eos_ids(config, "config.json")
    # transformers saves Llama's default of 2 in text_config, and that may be an ordinary token.
    nested = _eos_ids(section(config, "text_config"), "config.json: text_config")
    tokens += [each for each in nested if not tokens or each in tokenizer.added_tokens()]
    tokens.append(tokenizer.end_token())
    return tuple(each for each in dict.fromkeys(tokens) if each is not None and 0 <= each < vocab)


def _eos_ids(config: Config, where: str) -> list[int | None]:
    eos = config.get("eos_token_id", [])
    listed = eos if isinstance(eos, list) else [eos]
    return convert(listed, list[int | None], f"{where}: eos_token_id")
