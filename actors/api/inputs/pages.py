"""A file of several pages becomes several images, as if the client had sent each as a part."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from actors.api.errors import ApiError, invalid
from actors.api.inputs.messages import MAX_IMAGES, Message, RequestImage
from actors.api.inputs.tiff import DamagedTiff, is_tiff, split_pages


def may_have_pages(images: Sequence[RequestImage]) -> bool:
    return any(is_tiff(image.data) for image in images)


def expand_pages(
    messages: Sequence[Message], images: Sequence[RequestImage], max_images: int | None
) -> tuple[list[Message], list[RequestImage]]:
    """The messages with an image part for each page, and the pages. Raises ApiError."""
    limit = MAX_IMAGES if max_images is None else max_images
    pages: list[RequestImage] = []
    counts = []
    for index, image in enumerate(images):
        room = limit - len(pages) - (len(images) - index - 1)
        own = _pages_of(image, room + 1)
        if len(own) > room:
            most = f"each is an image, and a request may have {limit} (api.max_images)"
            raise invalid(image.param, f"has too many pages: {most}")
        pages += own
        counts.append(len(own))
    remaining = iter(counts)
    return [_with_parts_repeated(message, remaining) for message in messages], pages


def _pages_of(image: RequestImage, most: int) -> list[RequestImage]:
    if not is_tiff(image.data):
        return [image]
    try:
        return [replace(image, data=page) for page in split_pages(image.data, most)]
    except DamagedTiff as error:
        message = f"{image.param}: the TIFF is truncated or damaged: {error}"
        raise ApiError(400, message, code="invalid_image", param=image.param) from None


def _with_parts_repeated(message: Message, counts: Iterator[int]) -> Message:
    if isinstance(parts := message["content"], str):
        return message
    repeated = message.copy()
    repeated["content"] = [
        part for part in parts for _ in range(next(counts) if part["type"] == "image" else 1)
    ]
    return repeated
