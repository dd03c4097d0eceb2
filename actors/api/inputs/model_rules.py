"""What the served model decides about a request: its bounds, and its own defaults."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec import Meta

from npu.config.spec import ModelError, ModelSpec
from npu.models.resolution import Resolution

Temperature = Annotated[float, Meta(ge=0, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
# Beyond these bounds a penalized logit could overflow.
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]


class Defaults(msgspec.Struct, frozen=True):
    """generation_config.json, over OpenAI's defaults."""

    do_sample: bool = True
    temperature: Temperature = 1.0
    top_p: Probability = 1.0
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0
    min_p: Probability = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    max_new_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None


@dataclass(frozen=True, slots=True)
class ModelRules:
    # The width of the logits, which a tokenizer's size need not match.
    vocab: int
    # None if it takes no images.
    resolution: Resolution | None = None
    defaults: Defaults = field(default_factory=Defaults)
    # api.max_images
    max_images: int | None = None

    @classmethod
    def of(cls, model: ModelSpec, max_images: int | None = None) -> Self:
        """Raises ModelError if generation_config.json cannot be used."""
        resolution = model.vision.resolution if model.vision else None
        return cls(model.text.vocab, resolution, _read_defaults(Path(model.folder)), max_images)


def _read_defaults(folder: Path) -> Defaults:
    file = folder / "generation_config.json"
    try:
        saved = msgspec.convert(json.loads(file.read_bytes()), dict[str, object])
        return msgspec.convert({k: v for k, v in saved.items() if v is not None}, Defaults)
    except FileNotFoundError:
        return Defaults()
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise ModelError(f"cannot use {file}: {error}") from None
