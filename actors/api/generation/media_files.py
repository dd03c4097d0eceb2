"""Replaces each PDF of a chat with its pages, which then travel like any other image."""

from dataclasses import replace

from actors.api.inputs.decoder.messages import PdfJob
from actors.api.inputs.decoder.pool import DecoderPool, OpenFile
from actors.api.inputs.messages import MAX_IMAGES, ImagePart, Message, Part, RequestImage
from actors.api.inputs.model_rules import ModelRules
from actors.api.inputs.pages import replace_image_parts, too_many_pages
from actors.api.lifecycle.request_state import RequestState
from supervisor.process.auxiliary import Auxiliaries

_IMAGE = ImagePart(type="image")

# What stands for one file: content parts, and an image for each image part among them.
_Expansion = tuple[list[Part], list[RequestImage]]


class MediaFiles:
    def __init__(self, rules: ModelRules, auxiliaries: Auxiliaries) -> None:
        self._max_images = MAX_IMAGES if rules.max_images is None else rules.max_images
        self._decoders = DecoderPool(auxiliaries)

    async def expand(
        self, state: RequestState, messages: list[Message], files: list[RequestImage]
    ) -> tuple[list[Message], list[RequestImage]]:
        """The new messages, and their images. Raises ApiError."""
        expansions: list[_Expansion] = []
        spare = self._max_images - len(files)
        for file in files:
            if file.kind == "pdf":
                pages = await self._pages(state, file, most=spare + 1)
                spare -= len(pages) - 1
                expansions.append(([_IMAGE] * len(pages), pages))
            else:
                expansions.append(([_IMAGE], [file]))
        images = [image for _, own in expansions for image in own]
        return replace_image_parts(messages, [parts for parts, _ in expansions]), images

    async def _pages(self, state: RequestState, pdf: RequestImage, most: int) -> list[RequestImage]:
        with state.waiting_here("its PDF to be opened"):
            async with self._decoders.open(PdfJob(), pdf.data, pdf.param) as file:
                if file.opened.pictures > most:
                    raise too_many_pages(pdf.param, self._max_images)
                pages = await _pictures(state, file, "page")
        return [replace(pdf, data=page, kind="image") for page in pages]


async def _pictures(state: RequestState, file: OpenFile, noun: str) -> list[bytes]:
    pictures, count = [], file.opened.pictures
    for number in range(1, count + 1):
        state.wait_for(f"{noun} {number} of {count} to be decoded")
        pictures.append(picture := await file.next_picture())
        await state.memory.take(len(picture), f"the request's {noun}s")
    return pictures
