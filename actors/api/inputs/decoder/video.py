"""Takes from a video the frames that a model wants: upright, and at the size of its tower.

The file is read twice. The first pass only lists the packets, since WebM states no number of
frames, and a trimmed MP4 states a wrong one. The second decodes the packets that the wanted frames
depend on, and keeps no other frame.
"""

import struct
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO, NoReturn

import av
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideData
from av.video.stream import VideoStream
from PIL import Image

from actors.api.inputs.decoder.messages import BadFile, Opened
from npu.models.resolution import VideoSampling
from npu.multimodal.layout import UnusableSize
from npu.multimodal.limits import MAX_PIXELS
from npu.multimodal.video import Clip

# Playlists and other formats that name further files are never recognised, and no protocol may
# open one.
_OPTIONS = {"format_whitelist": "mov,matroska", "protocol_whitelist": "none"}
# By the signs of the display matrix's upper left corner.
_UPRIGHT: dict[tuple[int, ...], Image.Transpose] = {
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
# A sound file's packets end no earlier than this before its stated duration.
_SHORTFALL_S = 1.0

_Tick = Callable[[], None]


@dataclass(frozen=True, slots=True)
class _Packet:
    pts: int
    # Places in the file's order: its own, and that of the keyframe from which it can be decoded.
    place: int
    keyframe: int


def read_video(
    file: BinaryIO, sampling: VideoSampling, tick: _Tick
) -> Generator[Opened | Image.Image, None, None]:
    """Yields Opened, and then each picture. Raises BadFile."""
    try:
        clip, shown = _survey(file)
        wanted = [shown[index] for index in sampling.indices(clip)]
        yield from pictures(sampling, clip, _decode(file, wanted, tick))
    except av.FFmpegError as error:
        raise BadFile(f"is a damaged video: {error.strerror}") from None


def pictures(
    sampling: VideoSampling, clip: Clip, frames: Iterable[Image.Image]
) -> Iterator[Opened | Image.Image]:
    """Yields Opened, and then the clip's sampled `frames` as the tower's pictures."""
    count, per_picture = len(sampling.indices(clip)), sampling.frames_per_picture
    yield Opened(-(-count // per_picture), clip)
    sizes: list[tuple[int, int]] = []
    group: list[Image.Image] = []
    for number, image in enumerate(frames, 1):
        try:
            # A recording of a call may change its size, and the first frame decides for all.
            sizes = sizes or sampling.sizes(*image.size, count)
        except UnusableSize as error:
            raise BadFile(f"cannot be used: {error}") from None
        for size in sizes:
            image = image.resize(size, sampling.resample)
        # The last frame is repeated to fill the last picture.
        group += [image] * (per_picture - len(group) if number == count else 1)
        if len(group) == per_picture:
            yield _stacked(group)
            group = []


@contextmanager
def _open(file: BinaryIO) -> Iterator[tuple[InputContainer, VideoStream]]:
    file.seek(0)
    try:
        container = av.open(
            file, "r", container_options=_OPTIONS, metadata_errors="ignore", io_open=_refuse
        )
    except (av.FFmpegError, OSError):
        raise BadFile("is not an MP4, MOV, WebM or MKV video, or it is cut short") from None
    with container:
        cover = av.stream.Disposition.attached_pic
        stream = next((s for s in container.streams.video if not s.disposition & cover), None)
        if stream is None:
            raise BadFile("has no video track")
        if stream.codec_context is None:
            raise BadFile("has a video track whose codec is not known here")
        if stream.width * stream.height > MAX_PIXELS:
            raise BadFile(f"has frames of over {MAX_PIXELS:,} pixels")
        yield container, stream


def _refuse(*_: object) -> NoReturn:
    raise BadFile("refers to another file")


def _survey(file: BinaryIO) -> tuple[Clip, list[_Packet]]:
    """The clip, and the packet of each of its frames, in the order in which they are shown."""
    shown, keyframes = list[_Packet](), list[tuple[int, int]]()
    place, file_end_s, video_end = 0, 0.0, 0
    with _open(file) as (container, stream):
        for packet in container.demux():
            if not packet.size or (pts := packet.pts) is None:
                continue
            if packet.is_corrupt:
                raise BadFile("is a damaged video: it is cut short")
            end = pts + (packet.duration or 0)
            file_end_s = max(file_end_s, float(end * packet.time_base))
            if packet.stream.index != stream.index:
                continue
            if packet.is_keyframe:
                keyframes.append((pts, place))
            # A frame that is shown before its keyframe also needs the keyframe before that.
            keyframe = next((at for time, at in keyframes[:-3:-1] if time <= pts), None)
            if keyframe is not None and not packet.is_discard:
                shown.append(_Packet(pts, place, keyframe))
                video_end = max(video_end, end)
            place += 1
        if file_end_s < (container.duration or 0) / av.time_base - _SHORTFALL_S:
            raise BadFile("is a damaged video: it is cut short")
        if not shown or stream.time_base is None:
            raise BadFile("is a damaged video: it has no frames")
        shown.sort(key=lambda each: each.pts)
        count, stated = len(shown), float(stream.average_rate or 0)
        span = shown[-1].pts - shown[0].pts
        last = video_end - shown[-1].pts or span / max(count - 1, 1)
        seconds = float((span + last) * stream.time_base)
    # The stated rate is exact where time stamps are rounded, but WebM's may be a mere guess.
    if stated and abs(seconds * stated - count) <= 1:
        return Clip(count, stated), shown
    return Clip(count, count / seconds if seconds else 1.0), shown


def _decode(file: BinaryIO, wanted: list[_Packet], tick: _Tick) -> Iterator[Image.Image]:
    """The frame of each of `wanted`, which are in the order in which they are shown."""
    left = Counter(each.pts for each in wanted)
    for frame in _frames(file, wanted, tick):
        if frame.is_corrupt:
            raise BadFile("is a damaged video: a frame cannot be decoded")
        # A packet may show nothing, as VP8's hidden frames do. The next frame stands in for it.
        while left and frame.pts is not None and (pts := next(iter(left))) <= frame.pts:
            if (frame.pts - pts) * (frame.time_base or 0) > _SHORTFALL_S:
                raise BadFile("is a damaged video: a frame cannot be decoded")
            yield from [_upright(frame)] * left.pop(pts)
        if not left:
            return
    raise BadFile("is a damaged video: a frame cannot be decoded")


def _frames(file: BinaryIO, wanted: list[_Packet], tick: _Tick) -> Iterator[av.VideoFrame]:
    """Decodes from each wanted packet's keyframe to the packet after it, and skips the rest."""
    needed: set[int] = set()
    for keyframe, last in {p.keyframe: p.place for p in sorted(wanted, key=_place)}.items():
        needed.update(range(keyframe, last + 2))
    with _open(file) as (container, stream):
        decoder = stream.codec_context
        decoder.thread_count, decoder.options = 1, {"max_pixels": str(MAX_PIXELS)}
        packets = (p for p in container.demux(stream) if p.size and p.pts is not None)
        for place, packet in enumerate(packets):
            if place in needed:
                tick()
                yield from decoder.decode(packet)
            elif place - 1 in needed:
                yield from decoder.decode(None)
                decoder.flush_buffers()
        yield from decoder.decode(None)


def _place(packet: _Packet) -> int:
    return packet.place


def _upright(frame: av.VideoFrame) -> Image.Image:
    image: Image.Image = frame.to_image(threads=1)  # type: ignore[no-untyped-call]
    if (matrix := frame.side_data.get(SideData.DISPLAYMATRIX)) is None:
        return image
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    signs = ((each > 0) - (each < 0) for each in (a, b, c, d))
    turn = _UPRIGHT.get(tuple(signs))
    return image if turn is None else image.transpose(turn)


def _stacked(frames: list[Image.Image]) -> Image.Image:
    width, height = frames[0].size
    picture = Image.new("RGB", (width, height * len(frames)))
    for index, frame in enumerate(frames):
        picture.paste(frame, (0, index * height))
    return picture
