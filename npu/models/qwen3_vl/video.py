"""Qwen3-VL's view of a video: pairs of frames, each an image of its own after its time in text.

Free of torch. The arithmetic repeats that of transformers' processor, float rounding included.
"""

import math

import msgspec

from npu.config.config_file import Config, convert, section
from npu.config.text_spec import Count, Positive
from npu.models.qwen2_5_vl.bounds import PixelBounds, require_aspect
from npu.models.qwen2_5_vl.video import FILL, FramePair
from npu.multimodal.video import Clip, VideoOptions

# The tokens around a pair: "<123.4 seconds>" and the two that open and close it.
_TEXT_TOKENS = 12
# If the context is too short to give each pair this many tokens, fewer frames are taken.
_FEWEST_PAIR_TOKENS = 8


class Qwen3Video(msgspec.Struct, frozen=True, tag=True):
    # An image's bounds, which no frame exceeds.
    bounds: PixelBounds
    frames_per_picture: int
    resample: int = 3
    # These two bound the area of all frames together.
    least_pixels: Count = msgspec.field(name="shortest_edge", default=128 * 32 * 32)
    most_pixels: Count = msgspec.field(name="longest_edge", default=768 * 32 * 32)
    fps: Positive = 2.0
    min_frames: Count = 4
    max_frames: Count = 768
    caps_frames: bool = msgspec.field(name="cap_pixels_per_frame", default=False)
    frame_cap_tokens: Count = msgspec.field(name="max_video_tokens", default=768)
    # The video's share of the context.
    max_tokens: int = 2**31

    def narrowed(self, options: VideoOptions, resolution: object, max_tokens: int) -> "Qwen3Video":
        """For one video of a request, which has `max_tokens` of the context."""
        assert isinstance(resolution, PixelBounds)
        pairs = max(int(max_tokens * FILL) // (_TEXT_TOKENS + _FEWEST_PAIR_TOKENS), 1)
        most = min(self.max_frames, pairs * self.frames_per_picture)
        return msgspec.structs.replace(
            self,
            bounds=resolution,
            fps=options.fps or self.fps,
            max_frames=min(options.max_frames or most, most),
            max_tokens=max_tokens,
        )

    def indices(self, clip: Clip) -> list[int]:
        if clip.given:
            return list(clip.given)
        wanted = max(clip.seconds * self.fps, self.min_frames)
        count, last = int(min(wanted, self.max_frames, clip.frames)), clip.frames - 1
        return [round(i * (last / max(count - 1, 1))) for i in range(count)]

    def sizes(self, width: int, height: int, frames: int) -> list[tuple[int, int]]:
        """Each resize of a frame, in order. Raises UnusableSize."""
        require_aspect(width, height)
        square = self.bounds.square
        if min(width, height) < square:
            scale = max(square / height, square / width)
            width, height = int(width * scale), int(height * scale)
        padded = frames + -frames % self.frames_per_picture
        most = self._most_pixels(frames, padded)
        least = min(self.least_pixels, padded * self.bounds.min_pixels)
        area, sides = padded * width * height, (width, height)
        columns, rows = (round(side / square) for side in sides)
        if (rounded := padded * rows * columns * square**2) > most:
            shrink = math.sqrt(area / most)
            columns, rows = (max(math.floor(side / shrink / square), 1) for side in sides)
        elif rounded < least:
            columns, rows = (math.ceil(side * math.sqrt(least / area) / square) for side in sides)
        return [(columns * square, rows * square)]

    def pieces(self, clip: Clip) -> list[str | FramePair]:
        """What stands for the video in a prompt: text, and how the tower sees each picture."""
        times, pair = [index / clip.fps for index in self.indices(clip)], self.frames_per_picture
        pieces: list[str | FramePair] = []
        for start in range(0, len(times), pair):
            own = times[start : start + pair]
            pieces += [f"<{(own[0] + own[-1]) / 2:.1f} seconds>", FramePair(0, is_first=True)]
        return pieces

    def _most_pixels(self, frames: int, padded: int) -> int:
        """The processor's bound, unless the context or the largest image allows less."""
        most, per_token, pair = self.most_pixels, self.bounds.square**2, self.frames_per_picture
        if self.caps_frames:
            each = min(self.frame_cap_tokens * per_token, most // frames)
            most = frames * max(each, int(self.least_pixels * 1.05))
        tokens = max(int(self.max_tokens * FILL) - padded // pair * _TEXT_TOKENS, 1)
        return min(most, tokens * per_token * pair, padded * self.bounds.max_pixels)


def read_video(saved: Config, bounds: PixelBounds, frames_per_picture: int) -> Qwen3Video:
    """From a video processor's `saved` settings."""
    given = {"bounds": bounds, "frames_per_picture": frames_per_picture}
    settings = saved | section(saved, "size") | given
    return convert(settings, Qwen3Video, "the model's video processor")
