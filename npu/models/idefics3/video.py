"""SmolVLM2's view of a video: frames of one tile each, every one after its time in words.

Free of torch. The arithmetic and the wording repeat those of transformers' processor.
"""

from datetime import timedelta
from typing import Annotated, ClassVar

import msgspec

from npu.config.config_file import Config, convert, section
from npu.models.idefics3.tiling import Tiling
from npu.multimodal.video import Clip, VideoOptions

# A long video loses this many seconds at each end.
_SKIP_S = 1
_ONES = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


class SmolVideo(msgspec.Struct, frozen=True, tag=True):
    frames_per_picture: ClassVar[int] = 1

    tiling: Tiling
    resample: int
    fps: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    max_frames: Annotated[int, msgspec.Meta(ge=1, lt=1000)] = 64

    def narrowed(self, options: VideoOptions, resolution: object, max_tokens: int) -> "SmolVideo":
        """For one video of a request. A frame is one tile whatever the resolution."""
        most = min(options.max_frames or self.max_frames, self.max_frames)
        return SmolVideo(self.tiling, self.resample, options.fps or self.fps, most)

    def indices(self, clip: Clip) -> list[int]:
        if clip.given:
            return list(clip.given)
        count = max(min(round(self.fps * clip.seconds), self.max_frames), 1)
        first, last = 0, clip.frames - 1
        if clip.seconds - 2 * _SKIP_S > self.max_frames * self.fps:
            inner = int(_SKIP_S * clip.fps), min(int(clip.frames - _SKIP_S * clip.fps), last)
            first, last = inner if inner[0] < inner[1] else (first, last)
        if count == 1:
            return [first]
        step = (last - first) / (count - 1)
        return sorted({int(i * step + first) for i in range(count - 1)} | {last})

    def sizes(self, width: int, height: int, frames: int) -> list[tuple[int, int]]:
        """Each resize of a frame, in order."""
        return [self.tiling.scaled(width, height), (self.tiling.tile, self.tiling.tile)]

    def pieces(self, clip: Clip) -> list[str | Tiling]:
        """What stands for the video in a prompt: text, and how the tower sees each picture."""
        indices, duration = self.indices(clip), timedelta(seconds=int(clip.seconds))
        intro = f"{in_words(len(indices))} frames from a {duration} [H:MM:SS] video.\n"
        text = f"You are provided the following series of {intro}"
        pieces: list[str | Tiling] = []
        for index in indices:
            minutes, seconds = divmod(int(index / clip.fps), 60)
            pieces.append(f"{text}\nFrame from {minutes:02}:{seconds:02}:")
            pieces.append(Tiling(self.tiling.tile, None, split=False))
            text = ""
        return [*pieces, "\n\n"]


def read_video(saved: Config, tile: int, resample: int) -> SmolVideo:
    """From a processor's `saved` settings. `size` overrides `video_sampling.video_size` there."""
    where = "the model's video processor"
    edge = convert(section(saved, "size").get("longest_edge", 4 * 364), int, where)
    given = {"tiling": Tiling(tile, edge, split=False), "resample": resample}
    return convert(section(saved, "video_sampling") | given, SmolVideo, where)


def in_words(number: int) -> str:
    """Below a thousand, as num2words writes it."""
    if number < 20:
        return _ONES[number]
    if number < 100:
        head, joint, rest = _TENS[number // 10 - 2], "-", number % 10
    else:
        head, joint, rest = f"{_ONES[number // 100]} hundred", " and ", number % 100
    return f"{head}{joint}{in_words(rest)}" if rest else head
