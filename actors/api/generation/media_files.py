"""Replaces a chat's PDFs and videos with pictures, which then travel like any other image."""

from dataclasses import replace

from actors.api.errors import invalid, unsupported
from actors.api.inputs.decoder.messages import FrameListJob, PdfJob, VideoJob
from actors.api.inputs.decoder.pool import DecoderPool, OpenFile
from actors.api.inputs.messages import (
    MAX_IMAGES,
    ImagePart,
    Message,
    Part,
    RequestImage,
    TextPart,
    count_images,
)
from actors.api.inputs.model_rules import ModelRules
from actors.api.inputs.pages import replace_image_parts, too_many_pages
from actors.api.inputs.request import ChatRequest
from actors.api.lifecycle.request_state import RequestState
from supervisor.process.auxiliary import Auxiliaries

MAX_VIDEOS = 16  # unless api.max_videos is set

_IMAGE = ImagePart(type="image")

# What stands for one file: content parts, and the images that belong to them.
_Expansion = tuple[list[Part], list[RequestImage]]


class MediaFiles:
    def __init__(
        self, rules: ModelRules, max_len: int, max_videos: int | None, auxiliaries: Auxiliaries
    ) -> None:
        self._rules, self._max_len = rules, max_len
        self._max_images = MAX_IMAGES if rules.max_images is None else rules.max_images
        # A server that was told to take few images takes no more videos than that.
        self._max_videos = min(MAX_VIDEOS, self._max_images) if max_videos is None else max_videos
        self._decoders = DecoderPool(auxiliaries)

    def check(self, chat: ChatRequest) -> None:
        """Raises ApiError for videos that are not worth downloading."""
        videos = [each for each in chat.images if each.kind == "video"]
        if videos and self._rules.video is None:
            raise unsupported(videos[0].param, "is a video, but this model takes only images")
        if len(videos) > self._max_videos:
            most = f"a request may have {self._max_videos} (api.max_videos)"
            raise invalid(videos[self._max_videos].param, f"is one video too many: {most}")
        if videos and chat.template_variables.get("add_vision_id"):  # it would say "Picture"
            raise unsupported("chat_template_kwargs", "cannot set add_vision_id for a video")

    async def expand(
        self,
        state: RequestState,
        chat: ChatRequest,
        messages: list[Message],
        files: list[RequestImage],
    ) -> tuple[list[Message], list[RequestImage]]:
        """The new messages, and their images. Raises ApiError."""
        expansions: list[_Expansion] = []
        spare = self._max_images - count_images(files)
        for file in files:
            if file.kind == "pdf":
                pages = await self._pages(state, file, most=spare + 1)
                spare -= len(pages) - 1
                expansions.append(([_IMAGE] * len(pages), pages))
            elif file.kind == "video":
                expansions.append(await self._frames(state, chat, file))
            else:
                expansions.append(([_IMAGE], [file]))
        images = [image for _, own in expansions for image in own]
        return replace_image_parts(messages, [parts for parts, _ in expansions]), images

    async def _pages(self, state: RequestState, pdf: RequestImage, most: int) -> list[RequestImage]:
        with state.waiting_here("its PDF to be opened"):
            async with self._decoders.open(PdfJob(), pdf.data, pdf.param, state.tenant) as file:
                if file.opened.pictures > most:
                    raise too_many_pages(pdf.param, self._max_images)
                pages = await _pictures(state, file, "page")
        return [replace(pdf, data=page, kind="image") for page in pages]

    async def _frames(
        self, state: RequestState, chat: ChatRequest, video: RequestImage
    ) -> _Expansion:
        resolution = chat.resolution or self._rules.resolution
        assert resolution is not None and self._rules.video is not None
        if video.low_detail:
            resolution = resolution.low_detail()
        share = self._max_len // sum(each.kind == "video" for each in chat.images)
        sampling = self._rules.video.narrowed(chat.video, resolution, share)
        job = (
            FrameListJob(sampling, chat.video.of_list)
            if video.is_frame_list
            else VideoJob(sampling)
        )
        with state.waiting_here("its video to be opened"):
            async with self._decoders.open(job, video.data, video.param, state.tenant) as file:
                pictures = iter(await _pictures(state, file, "frame"))
        assert file.opened.clip is not None
        parts, images = list[Part](), list[RequestImage]()
        for piece in sampling.pieces(file.opened.clip):
            if isinstance(piece, str):
                parts.append(TextPart(type="text", text=piece))
                continue
            images.append(image := RequestImage(next(pictures), video.param, framing=piece))
            if not image.continues_video:
                parts.append(_IMAGE)
        return parts, images


async def _pictures(state: RequestState, file: OpenFile, noun: str) -> list[bytes]:
    pictures, count = [], file.opened.pictures
    for number in range(1, count + 1):
        state.wait_for(f"{noun} {number} of {count} to be decoded")
        pictures.append(picture := await file.next_picture())
        await state.memory.take(len(picture), f"the request's {noun}s")
    return pictures
