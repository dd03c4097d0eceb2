"""What the served model decides about a request: its bounds, and its own defaults."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec import Meta

from actors.api.errors import invalid
from conf.schema import ApiConf
from npu.config.config_file import convert, read_json
from npu.config.spec import ModelSpec
from npu.models.resolution import Resolution, VideoSampling
from npu.multimodal.video import VideoOptions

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
    # None if the model takes no images.
    resolution: Resolution | None = None
    defaults: Defaults = field(default_factory=Defaults)
    # api.max_images
    max_images: int | None = None
    # None if it takes no video.
    video: VideoSampling | None = None
    # api.video_fps and api.video_frames
    video_defaults: VideoOptions = field(default_factory=VideoOptions)

    @classmethod
    def of(cls, model: ModelSpec, api: ApiConf | None = None) -> Self:
        """Raises ModelError if generation_config.json cannot be used."""
        resolution = model.vision.resolution if model.vision else None
        video = model.vision.video if model.vision else None
        api, defaults = api or ApiConf(), _read_defaults(model)
        sampling = VideoOptions(api.video_fps, api.video_frames)
        return cls(model.text.vocab, resolution, defaults, api.max_images, video, sampling)


def check_tokens(tokens: Sequence[int], rules: ModelRules, param: str) -> None:
    if tokens and not (min(tokens) >= 0 and max(tokens) < rules.vocab):
        at = next(i for i, token in enumerate(tokens) if not 0 <= token < rules.vocab)
        raise no_such_token(param, f"{reprlib.repr(tokens[at])} at position {at}", rules)


def no_such_token(param: str, what: str, rules: ModelRules) -> Exception:
    return invalid(param, f"has {what}, but the model's token ids are 0 to {rules.vocab - 1}")


def _read_defaults(model: ModelSpec) -> Defaults:
    if model.sampling is not None:
        return convert(model.sampling, Defaults, "model.generation_config with model.sampling")
    file = Path(model.folder) / "generation_config.json"
    return convert(read_json(file), Defaults, f"cannot use {file}") if file.exists() else Defaults()
