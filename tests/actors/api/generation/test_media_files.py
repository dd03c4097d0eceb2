import base64
import io
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec import json
from PIL import Image

from actors.api.errors import ApiError
from actors.api.generation.media_files import MediaFiles
from actors.api.inputs.model_rules import ModelRules
from actors.api.lifecycle.request_state import RequestState
from actors.api.memory.budget import MemoryAccount, MemoryBudget
from actors.api.openai.request.chat import parse_chat
from npu.models.idefics3.tiling import Tiling
from npu.models.idefics3.video import SmolVideo
from npu.models.qwen2_5_vl.bounds import PixelBounds
from npu.models.qwen3_vl.video import Qwen3Video
from npu.multimodal.video import VideoOptions
from supervisor.process.auxiliary import Auxiliaries
from supervisor.runtime.clock import AwakeClock
from tests.actors.api.inputs.decoder.files import pdf, text_page
from tests.actors.api.inputs.decoder.videos import number_of, numbered, video
from tests.e2e.media_parts import pdf_part, video_part

TILING = Tiling(96, 96, split=False)
SMOL, QWEN3 = SmolVideo(TILING, 1), Qwen3Video(PixelBounds(32, 1024, 2**20), 2, 3, 4096, 2**24)
VIDEO, PDF = video_part(video(90)), pdf_part(pdf(text_page("one"), text_page("two")))


def frame_list(*frames):
    listed = ",".join(base64.b64encode(each).decode() for each in frames)
    return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{listed}"}}


def jpeg(number):
    Image.fromarray(numbered(number)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def loader(**settings):
    return {"media_io_kwargs": {"video": settings}}


THREE = frame_list(*map(jpeg, (5, 6, 7)))


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


async def expand(*parts, max_images=None, max_videos=None, memory=2**30, sampling=SMOL, **fields):
    resolution = getattr(sampling, "bounds", TILING)
    rules = ModelRules(9, resolution, max_images=max_images, video=sampling)
    body = {"messages": [{"role": "user", "content": parts}], **fields}
    chat = parse_chat(json.encode(body), rules)
    state, waits = RequestState("", 0, 0, set()), []
    state.memory = MemoryAccount(MemoryBudget(memory, clock := AwakeClock()))
    state.wait_for = waits.append
    files = MediaFiles(rules, 8192, max_videos, auxiliaries := Auxiliaries("api-0", clock))
    try:
        files.check(chat)
        [message], images = await files.expand(state, chat, chat.messages, chat.images)
        peak = peak_bytes(files._decoders._idle[0].process().pid)
    finally:
        await auxiliaries.close()
    text = "".join(part.get("text", "<image>") for part in message["content"])
    return SimpleNamespace(text=text, images=images, waits=waits, held=state.memory.held, peak=peak)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (0.5, 8)),
        ({"media_io_kwargs": {"video": {"num_frames": -1, "fps": 3}}}, (3, None)),
        ({"mm_processor_kwargs": {"fps": 4}}, (4, 8)),
        ({"mm_processor_kwargs": {"do_sample_frames": False}}, (0.5, 8)),
    ],
)
def test_a_request_overrides_the_servers_sampling_of_videos(fields, expected):
    rules = ModelRules(9, TILING, video=SMOL, video_defaults=VideoOptions(0.5, 8))
    body = {"messages": [{"role": "user", "content": [VIDEO]}], **fields}
    options = parse_chat(json.encode(body), rules).video
    assert (options.fps, options.max_frames) == expected


async def test_pages_and_frames_take_their_files_places_with_progress_and_are_paid_for():
    fields = {"media_io_kwargs": {"video": {"num_frames": 2}}}
    result = await expand(PDF, {"type": "text", "text": "and"}, VIDEO, max_images=2, **fields)
    assert result.text == (
        "<image><image>and"
        "You are provided the following series of two frames from a 0:00:03 [H:MM:SS] video.\n"
        "\nFrame from 00:00:<image>\nFrame from 00:02:<image>\n\n"
    )
    assert {"page 2 of 2 to be decoded", "frame 1 of 2 to be decoded"} < set(result.waits)
    assert result.held == sum(len(image.data) for image in result.images)


@pytest.mark.parametrize(
    ("parts", "settings", "words"),
    [
        ([PDF, PDF], {"max_images": 3}, r"content\[1\].* too many pages"),
        ([PDF], {"memory": 1000}, "counting the request's pages"),
        ([VIDEO], {"max_images": 0}, r"may have 0 \(api.max_videos"),
        ([VIDEO, VIDEO], {"max_images": 0, "max_videos": 1}, r"content\[1\].* one video too many"),
        ([VIDEO], {"mm_processor_kwargs": {"fps": 0}}, "mm_processor_kwargs.fps"),
        ([VIDEO], {"media_io_kwargs": {"video": {"backend": "x"}}}, "backend"),
        ([THREE], loader(frames_indices=[0, 1]), "has 3 frames, but .*frames_indices has 2"),
        ([THREE], loader(frames_indices=[0, 2, 1]), "must not decrease"),
        ([frame_list(jpeg(1), jpeg(2)[:400])], {}, "frame 2 of its list"),
        ([frame_list(*[b"x"] * 4097)], {}, "more than 4,096 frames"),
    ],
)
async def test_a_request_past_a_limit_is_told_which(parts, settings, words):
    with pytest.raises(ApiError, match=words):
        await expand(*parts, **settings)


def frames_in(images):
    pairs = [Image.open(io.BytesIO(each.data)) for each in images]
    return [number_of(pair.crop((0, top, 96, top + 64))) for pair in pairs for top in (0, 64)]


@pytest.mark.parametrize(
    ("part", "fields", "times", "frames"),
    [
        (THREE, {}, [0.5, 2.0], [5, 6, 7, 7]),
        (THREE, loader(fps=30, frames_indices=[0, 60, 90], duration=4), [1.0, 3.0], [5, 6, 7, 7]),
        (THREE, loader(num_frames=2), [1.0], [5, 7]),
        (VIDEO, {"mm_processor_kwargs": {"fps": 1, "do_sample_frames": True}}, [0.5, 2.5], None),
        (
            VIDEO,
            {"mm_processor_kwargs": {"do_sample_frames": False}, **loader(num_frames=7)},
            [0.2, 1.2, 2.2, 3.0],
            [0, 15, 30, 44, 59, 74, 89, 89],
        ),
    ],
)
async def test_vllms_fields_choose_the_frames_and_their_times(part, fields, times, frames):
    result = await expand(part, sampling=QWEN3, **fields)
    assert result.text == "".join(f"<{time} seconds><image>" for time in times)
    assert frames_in(result.images) == (frames or [0, 30, 59, 89])


async def test_ten_minutes_take_memory_for_their_sampled_frames_alone():
    frame = numbered(1, 320, 256)
    short, long = (video_part(video([frame] * n, 2, preset="ultrafast")) for n in (16, 1200))
    few, many = loader(num_frames=8), loader(num_frames=64)
    seconds, minutes, denser = [
        await expand(part, sampling=QWEN3, **fields)
        for part, fields in [(short, few), (long, few), (long, many)]
    ]
    assert minutes.held == pytest.approx(seconds.held, rel=0.5)
    assert denser.held <= 8 * 1.5 * minutes.held
    # The video has 1,200 frames, and the decoder never holds a twentieth of them.
    assert denser.peak - seconds.peak < 60 * frame.nbytes
