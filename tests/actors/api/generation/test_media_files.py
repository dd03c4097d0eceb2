from types import SimpleNamespace

import pytest
from msgspec import json

from actors.api.errors import ApiError
from actors.api.generation.media_files import MediaFiles
from actors.api.inputs.model_rules import ModelRules
from actors.api.lifecycle.request_state import RequestState
from actors.api.memory.budget import MemoryAccount, MemoryBudget
from actors.api.openai.request.chat import parse_chat
from npu.models.idefics3.tiling import Tiling
from npu.models.idefics3.video import SmolVideo
from supervisor.process.auxiliary import Auxiliaries
from supervisor.runtime.clock import AwakeClock
from tests.actors.api.inputs.decoder.files import pdf, text_page
from tests.actors.api.inputs.decoder.videos import video
from tests.e2e.media_parts import pdf_part, video_part

TILING = Tiling(96, 96, split=False)
VIDEO, PDF = video_part(video(90)), pdf_part(pdf(text_page("one"), text_page("two")))


async def expand(*parts, max_images=None, max_videos=None, memory=2**30, **fields):
    rules = ModelRules(9, TILING, max_images=max_images, video=SmolVideo(TILING, 1))
    body = {"messages": [{"role": "user", "content": parts}], **fields}
    chat = parse_chat(json.encode(body), rules)
    state, waits = RequestState("", 0, 0, set()), []
    state.memory = MemoryAccount(MemoryBudget(memory, clock := AwakeClock()))
    state.wait_for = waits.append
    files = MediaFiles(rules, 8192, max_videos, auxiliaries := Auxiliaries("api-0", clock))
    try:
        files.check(chat)
        [message], images = await files.expand(state, chat, chat.messages, chat.images)
    finally:
        await auxiliaries.close()
    text = "".join(part.get("text", "<image>") for part in message["content"])
    return SimpleNamespace(text=text, images=images, waits=waits, held=state.memory.held)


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
    ],
)
async def test_a_request_past_a_limit_is_told_which(parts, settings, words):
    with pytest.raises(ApiError, match=words):
        await expand(*parts, **settings)
