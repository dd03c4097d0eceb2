"""Qwen2.5-VL's view of a video: pairs of frames, whose time is in their positions alone.

The tower never attends across pairs, so each is encoded and stored like an image of its own.
Free of torch. The arithmetic repeats that of transformers' processor, float rounding included.
"""

from ctypes import c_float

import msgspec

from npu.models.qwen2_5_vl.bounds import PixelBounds
from npu.multimodal.video import Clip, VideoOptions

_MIN_FRAMES = 4
# Qwen's own tools keep a pair of frames and a whole video within these many tokens.
_PAIR_TOKENS, _VIDEO_TOKENS = 768, 24_576
# The part of its allowance that a video may fill.
FILL = 0.9


class FramePair(msgspec.Struct, frozen=True, tag=True):
    """Marks a picture as frames of a video, one above the other, already at the tower's size."""

    # Its time position, counted from the video's start.
    time: int
    is_first: bool

    def low_detail(self) -> "FramePair":
        return self


class QwenVideo(msgspec.Struct, frozen=True, tag=True):
    bounds: PixelBounds
    resample: int
    frames_per_picture: int
    tokens_per_second: float
    fps: float = 2.0
    max_frames: int = 768
    max_tokens: int = _VIDEO_TOKENS

    def narrowed(self, options: VideoOptions, resolution: object, max_tokens: int) -> "QwenVideo":
        """For one video of a request, which has `max_tokens` of the context."""
        assert isinstance(resolution, PixelBounds)
        return msgspec.structs.replace(
            self,
            bounds=resolution,
            fps=options.fps or self.fps,
            max_frames=min(options.max_frames or self.max_frames, self.max_frames),
            max_tokens=min(max_tokens, self.max_tokens),
        )

    def indices(self, clip: Clip) -> list[int]:
        """A whole number of pairs. Only a video of one frame repeats it."""
        if clip.given:
            return list(clip.given)
        pair = self.frames_per_picture
        wanted = min(max(clip.seconds * self.fps, _MIN_FRAMES), self.max_frames, clip.frames)
        count = max(int(wanted // pair), 1) * pair
        return [int(_float32(i * (clip.frames / count))) for i in range(count)]

    def sizes(self, width: int, height: int, frames: int) -> list[tuple[int, int]]:
        """Each resize of a frame, in order. Raises UnusableSize."""
        square, least, most = self.bounds.square, self.bounds.min_pixels, self.bounds.max_pixels
        share = int(self.max_tokens * square * square * FILL) * self.frames_per_picture // frames
        most = min(max(min(_PAIR_TOKENS * square**2, share), int(least * 1.05)), most)
        rows, columns = PixelBounds(square, least, most).grid(width, height)
        return [(columns * square, rows * square)]

    def pieces(self, clip: Clip) -> list[FramePair]:
        """What stands for the video in a prompt: how the tower sees each picture."""
        count, pair = len(self.indices(clip)), self.frames_per_picture
        pair_s = _float32(pair / (count / clip.frames * clip.fps))
        step = _float32(self.tokens_per_second * pair_s)
        return [FramePair(int(_float32(i * step)), i == 0) for i in range(-(-count // pair))]


def _float32(value: float) -> float:
    return c_float(value).value
