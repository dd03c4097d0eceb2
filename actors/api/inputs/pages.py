"""A file of several pages becomes several images, as if the client had sent each as a part."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from actors.api.errors import ApiError, invalid
from actors.api.inputs.messages import (
    MAX_IMAGES,
    ImagePart,
    Message,
    Part,
    RequestImage,
    count_images,
)
from actors.api.inputs.tiff import DamagedTiff, is_tiff, split_pages


def may_have_pages(images: Sequence[RequestImage]) -> bool:
    return any(map(_is_tiff, images))


def expand_pages(
    messages: Sequence[Message], images: Sequence[RequestImage], max_images: int | None
) -> tuple[list[Message], list[RequestImage]]:
    """The messages with an image part for each page, and the pages. Raises ApiError."""
    limit = MAX_IMAGES if max_images is None else max_images
    pages: list[RequestImage] = []
    counts = []
    spare = limit - count_images(images)
    for image in images:
        own = _pages_of(image, spare + 2)
        if (spare := spare - (len(own) - 1)) < 0:
            raise too_many_pages(image.param, limit)
        pages += own
        counts.append(len(own))
    parts = ([ImagePart(type="image")] * count for count in counts)
    return replace_image_parts(messages, parts), pages


def too_many_pages(param: str, limit: int) -> ApiError:
    most = f"each is an image, and a request may have {limit} (api.max_images)"
    return invalid(param, f"has too many pages: {most}")


def replace_image_parts(
    messages: Sequence[Message], replacements: Iterable[Sequence[Part]]
) -> list[Message]:
    """`replacements` has the new parts for each image part, in order."""
    remaining = iter(replacements)
    return [_with_parts_replaced(message, remaining) for message in messages]


def _is_tiff(image: RequestImage) -> bool:
    return image.kind == "image" and is_tiff(image.data)


def _pages_of(image: RequestImage, most: int) -> list[RequestImage]:
    if not _is_tiff(image):
        return [image]
    try:
        return [replace(image, data=page) for page in split_pages(image.data, most)]
    except DamagedTiff as error:
        message = f"{image.param}: the TIFF is truncated or damaged: {error}"
        raise ApiError(400, message, code="invalid_image", param=image.param) from None


def _with_parts_replaced(message: Message, replacements: Iterator[Sequence[Part]]) -> Message:
    if isinstance(parts := message["content"], str):
        return message
    replaced = message.copy()
    replaced["content"] = [
        new for part in parts for new in (next(replacements) if part["type"] == "image" else [part])
    ]
    return replaced
