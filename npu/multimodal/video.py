"""What every family's sampling of a video starts from. Free of torch."""

import msgspec


class Clip(msgspec.Struct, frozen=True):
    """As in transformers, frame `i` counts as shown at `i / fps`, even if the real rate varies."""

    frames: int
    fps: float
    # The frames' indexes, if the client has done the sampling.
    given: tuple[int, ...] = ()

    @property
    def seconds(self) -> float:
        return self.frames / self.fps


class FrameTimes(msgspec.Struct, frozen=True):
    """Where the frames of a list were in the video that the client took them from."""

    fps: float = 1.0
    # By default, the list is the whole video.
    indices: tuple[int, ...] | None = None
    total: int | None = None


class VideoOptions(msgspec.Struct, frozen=True):
    """A request's own. None is the model's."""

    fps: float | None = None
    max_frames: int | None = None
    of_list: FrameTimes = FrameTimes()
