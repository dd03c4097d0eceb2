"""vLLM's fields for a conversation, which chat, Responses and Messages all take."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from actors.api.errors import ApiError, invalid
from actors.api.inputs.model_rules import ModelRules
from actors.api.inputs.request import Length, Options
from actors.api.openai.request.options import MAX_OUTPUT_TOKENS, Number, SentOptions, read_options
from actors.api.parsing.body import whole
from actors.api.parsing.raw_fields import NULL, convert, read_field
from npu.models.resolution import Resolution
from npu.multimodal.options import OptionError
from npu.multimodal.video import FrameTimes, VideoOptions

MAX_KWARGS_BYTES = 64 * 2**10


_MOST_FPS = 1000
# What vLLM's loader takes of a video, unless the processor samples it.
_LOADER_FRAMES = 32

_Fps = Annotated[float, msgspec.Meta(ge=1e-4, le=_MOST_FPS)]
_Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _VideoIo(msgspec.Struct, forbid_unknown_fields=True):
    fps: _Fps | None = None
    num_frames: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None
    # These describe the video from which a list of frames was taken.
    frames_indices: tuple[_Index, ...] | None = None
    total_num_frames: _Index | None = None
    duration: Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None = None
    # A list's frames are never sampled again, and a file's always are.
    do_sample_frames: bool | None = None

    @property
    def frame_times(self) -> FrameTimes:
        fps = self.fps or 1.0
        total = self.total_num_frames or round((self.duration or 0) * fps)
        return FrameTimes(fps, self.frames_indices, total or None)


class _MediaIo(msgspec.Struct, forbid_unknown_fields=True):
    video: _VideoIo | None = None


class _Sampling(msgspec.Struct):
    fps: _Fps | None = None
    do_sample_frames: bool = True


class SentChatOptions(SentOptions, kw_only=True):
    chat_template_kwargs: msgspec.Raw = NULL
    mm_processor_kwargs: msgspec.Raw = NULL
    media_io_kwargs: msgspec.Raw = NULL

    def template_variables(self) -> dict[str, Any]:
        return _kwargs(self.chat_template_kwargs, "chat_template_kwargs")

    def resolution(self, rules: ModelRules) -> Resolution | None:
        kwargs = _kwargs(self.mm_processor_kwargs, "mm_processor_kwargs")
        for name in _Sampling.__struct_fields__:
            kwargs.pop(name, None)
        return _resolution(kwargs, rules)

    def video(self, defaults: VideoOptions) -> VideoOptions:
        """vLLM samples twice, in its loader and in the processor, so either may give the rate."""
        loader = read_field(self.media_io_kwargs, _MediaIo, "media_io_kwargs", MAX_KWARGS_BYTES)
        sent: _VideoIo = (loader and loader.video) or _VideoIo()
        kwargs = _kwargs(self.mm_processor_kwargs, "mm_processor_kwargs")
        sampling = convert(kwargs, _Sampling, "mm_processor_kwargs")
        loader_fps, most = sent.fps or defaults.fps, sent.num_frames or defaults.max_frames
        fps = sampling.fps or loader_fps
        if not sampling.do_sample_frames:
            fps, most = loader_fps or _MOST_FPS, most or (None if loader_fps else _LOADER_FRAMES)
        return VideoOptions(fps, None if most == -1 else most, sent.frame_times)

    def one_answer(
        self, rules: ModelRules, ceiling: Number | None, param: str, *, fewest_tokens: int = 1
    ) -> Options:
        """The options for an API without choices, where the field `param` holds `ceiling`.

        Agents send the same large ceiling in every turn, so it need not fit in the context.
        """
        if self.n not in (None, 1):
            raise invalid("n", "must be 1, since this API has one answer")
        options = read_options(self, rules, top_logprobs=None, fewest_tokens=fewest_tokens)
        if ceiling is None:
            return options
        fewest = options.length.min_tokens
        most = whole(ceiling, param, max(fewest_tokens, fewest), MAX_OUTPUT_TOKENS)
        if most == 0:
            return replace(options, length=Length(max_tokens=0, param=param))
        return replace(options, length=Length(fewest, default_tokens=most, param=param))


def _kwargs(sent: msgspec.Raw, param: str) -> dict[str, Any]:
    kwargs = read_field(sent, dict[str, Any], param, MAX_KWARGS_BYTES) or {}
    return {name: value for name, value in kwargs.items() if value is not None}


def _resolution(kwargs: dict[str, Any], rules: ModelRules) -> Resolution | None:
    if not kwargs:
        return None
    if rules.resolution is None:
        raise invalid("mm_processor_kwargs", "is set, but the model takes no images")
    try:
        resolution = rules.resolution.narrowed(kwargs)
    except OptionError as error:
        raise ApiError(400, f"mm_processor_kwargs.{error}", param="mm_processor_kwargs") from None
    return None if resolution == rules.resolution else resolution
