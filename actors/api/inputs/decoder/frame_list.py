"""A video that the client has sampled already, and sent as a list of images."""

import io
from collections.abc import Generator
from typing import BinaryIO

import msgspec
from PIL import Image, ImageOps

from actors.api.inputs.decoder.messages import BadFile, Opened
from actors.api.inputs.decoder.video import pictures
from npu.models.resolution import VideoSampling
from npu.multimodal.limits import MAX_PIXELS
from npu.multimodal.video import Clip, FrameTimes

_INDICES = "media_io_kwargs.video.frames_indices"


def read_frame_list(
    file: BinaryIO, sampling: VideoSampling, times: FrameTimes
) -> Generator[Opened | Image.Image, None, None]:
    """Yields Opened, and then each picture. Too many frames are thinned out. Raises BadFile."""
    files = msgspec.msgpack.decode(file.read(), type=list[bytes])
    indices = range(len(files)) if times.indices is None else times.indices
    if len(indices) != len(files):
        raise BadFile(f"has {len(files)} frames, but {_INDICES} has {len(indices)}")
    if list(indices) != sorted(indices):
        raise BadFile(f"cannot be used: {_INDICES} must not decrease")
    last, count = len(files) - 1, min(len(files), sampling.max_frames)
    kept = [round(i * last / max(count - 1, 1)) for i in range(count)]
    # Unless its length is given, the video ends one average gap after its last frame.
    gap = (indices[-1] - indices[0]) // max(last, 1)
    total = max(times.total or indices[-1] + gap, indices[-1] + 1)
    clip = Clip(total, times.fps, tuple(indices[place] for place in kept))
    yield from pictures(sampling, clip, (_decode(files[place], place + 1) for place in kept))


def _decode(data: bytes, number: int) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP"))
        if image.width * image.height <= MAX_PIXELS:
            return ImageOps.exif_transpose(image).convert("RGB")
    except Exception:  # On damaged data, Pillow's parsers raise errors of every type.
        cause = f"frame {number} of its list is not a whole JPEG, PNG or WebP image"
        raise BadFile(f"is a damaged video: {cause}") from None
    raise BadFile(f"has frames of over {MAX_PIXELS:,} pixels")
