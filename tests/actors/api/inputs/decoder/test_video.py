import io
from fractions import Fraction

import av
import numpy as np
import pytest

from actors.api.inputs.decoder.messages import BadFile
from actors.api.inputs.decoder.video import read_video
from npu.models.idefics3.tiling import Tiling
from npu.models.idefics3.video import SmolVideo
from npu.models.qwen2_5_vl.bounds import PixelBounds
from npu.models.qwen2_5_vl.video import QwenVideo
from npu.multimodal.video import Clip
from tests.actors.api.inputs.decoder.videos import number_of, numbered, video

SMOL = SmolVideo(Tiling(96, 96, split=False), resample=1)


def read(data, sampling=SMOL, tick=lambda: None):
    opened, *pictures = read_video(io.BytesIO(data), sampling, tick)
    assert opened.pictures == len(pictures)
    return opened.clip, pictures


@pytest.mark.parametrize(
    ("kind", "codec", "options"),
    [
        ("mp4", "libx264", {}),
        ("mp4", "libx264", {"x264-params": "open-gop=1:scenecut=0:b-adapt=0:bframes=4"}),
        ("mov", "libx265", {"pix_fmt": "yuv420p10le"}),
        ("webm", "libvpx", {"auto-alt-ref": "1", "lag-in-frames": "16"}),
        ("webm", "libvpx-vp9", {"deadline": "realtime"}),
        ("matroska", "libx264", {}),
    ],
    ids=str,
)
def test_the_sampled_frames_are_the_right_ones_in_each_format(kind, codec, options):
    data = video(150, kind=kind, codec=codec, **options)
    for fps in (0.6, 1, 1.3, 7):
        clip, pictures = read(data, sampling := SmolVideo(SMOL.tiling, 1, fps))
        assert clip == Clip(150, 30)
        assert list(map(number_of, pictures)) == sampling.indices(clip)


def test_ten_minutes_are_decoded_only_near_their_sampled_frames():
    decoded, data = [], video(3600, 6, g="6", preset="ultrafast")
    clip, pictures = read(data, tick=lambda: decoded.append(1))
    assert clip.seconds == 600
    assert list(map(number_of, pictures)) == SMOL.indices(clip)
    assert len(pictures) == 64 <= len(decoded) <= 64 * 7


@pytest.mark.parametrize("kind", ["mp4", "webm"])
def test_a_variable_rate_counts_as_its_average(kind):
    times = [*range(60), *range(60, 240, 6), 239]
    clip, pictures = read(video(91, kind=kind, codec="libvpx-vp9", times=times))
    assert (clip.frames, clip.seconds) == (91, pytest.approx(8, abs=0.05))
    assert list(map(number_of, pictures)) == SMOL.indices(clip)


def test_a_trimmed_video_starts_where_its_edit_list_says():
    clip, pictures = read(video(100, times=list(range(-10, 90))))
    assert clip == Clip(90, 30)
    assert list(map(number_of, pictures)) == [10, 54, 99]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_video_is_turned_upright(turns, mirrored):
    upright = numbered(5)
    stored = np.rot90(upright[:, ::-1] if mirrored else upright, -turns).copy()
    data = video([stored], adjust=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored))
    [picture] = read(data)[1]
    red, green, _ = picture.getpixel((9, 9))
    assert (number_of(picture), red > 200, green < 50) == (5, True, True)


def test_odd_sizes_are_scaled_to_whole_squares_and_paired():
    frames = [numbered(number, 143, 85) for number in range(8)]
    sampling = QwenVideo(PixelBounds(28, 3136, 10**6), 3, 2, 2)
    _, pairs = read(video(frames, kind="webm", codec="libvpx-vp9"), sampling)
    assert [pair.size for pair in pairs] == [(140, 2 * 84)] * 2
    halves = [pair.crop((0, top, 140, top + 84)) for pair in pairs for top in (0, 84)]
    assert list(map(number_of, halves)) == [0, 2, 4, 6]
    [repeated] = read(video(1), sampling)[1]
    assert np.array_equal(*np.split(np.asarray(repeated), 2))


def sound_only():
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts, frame.time_base = 8000, 0, Fraction(1, 8000)
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def test_an_unusable_file_is_refused_with_its_cause():
    mp4, mkv = video(150), video(150, kind="matroska")
    middle = mp4.index(b"moov") // 2
    for data, words in [
        (b"", "not an MP4"),
        (mp4[: len(mp4) // 2], "cut short"),
        (mkv[: len(mkv) // 2], "cut short"),
        (mp4[:middle] + bytes(middle - 8) + mp4[2 * middle - 8 :], "damaged"),
        (sound_only(), "no video track"),
    ]:
        with pytest.raises(BadFile, match=words):
            read(data)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    (tmp_path / "own.mp4").write_bytes(video(3))
    monkeypatch.chdir(tmp_path)
    playlist = b"ffconcat version 1.0\nfile own.mp4\n"
    (tmp_path / "list").write_bytes(playlist)
    with av.open("list") as unguarded:
        assert len(list(unguarded.decode(video=0))) == 3
    with pytest.raises(BadFile, match="not an MP4"):
        read(playlist)
