"""Small videos in which every frame shows its own number."""

import io
from fractions import Fraction

import av
import numpy as np

BITS = 12


def numbered(number, width=96, height=64):
    """A red top left corner, above the number's bits as bars."""
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[: height // 2, : width // 2] = 255, 0, 0
    pixels[height // 2 :] = (255 * (number >> (np.arange(width) * BITS // width) & 1))[:, None]
    return pixels


def number_of(image):
    row = np.asarray(image.convert("L"))[image.height * 3 // 4]
    return sum(int(row[(2 * i + 1) * len(row) // (2 * BITS)] > 127) << i for i in range(BITS))


def video(frames, rate=30, *, kind="mp4", codec="libx264", times=None, adjust=None, **options):
    """`frames` is a count or pixels. `times` gives each frame's, in units of 1 / `rate`."""
    frames = list(map(numbered, range(frames))) if isinstance(frames, int) else frames
    with av.open(file := io.BytesIO(), "w", format=kind) as container:
        stream = container.add_stream(codec, Fraction(rate))
        stream.height, stream.width, _ = frames[0].shape
        stream.pix_fmt = options.pop("pix_fmt", "yuv420p")
        stream.options = {"g": "24", "x265-params": "log-level=none:pools=none", **options}
        if adjust:
            adjust(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = times[index] if times else index, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
