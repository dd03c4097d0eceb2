"""What every family's sampling of a video starts from. Free of torch."""

import msgspec


class Clip(msgspec.Struct, frozen=True):
    """As in transformers, frame `i` counts as shown at `i / fps`, even if the real rate varies."""

    frames: int
    fps: float

    @property
    def seconds(self) -> float:
        return self.frames / self.fps


class VideoOptions(msgspec.Struct, frozen=True):
    """A request's own. None is the model's."""

    fps: float | None = None
    max_frames: int | None = None
