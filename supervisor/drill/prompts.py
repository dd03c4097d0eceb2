"""Prompts of a chosen length that no cache has seen."""

import base64
import io
import itertools
import mimetypes
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

Chat = list[dict[str, Any]]

# Each is one token in the usual vocabularies, with or without a space before it.
_COMMON_NOUNS = (
    "time year people way day man thing life child world school state family group country "
    "problem hand part place case week company system program question work number night point "
    "home water room area money story fact month book eye job word business issue side kind head "
    "house service friend power hour game line end member law car city name team idea body back "
    "face level"
)
WORDS = _COMMON_NOUNS.split()


class Prompts:
    """Makes random prompts. It is unseeded, so a second run on one server also misses the cache."""

    def __init__(self, images: Sequence[Path | bytes] = ()) -> None:
        self._random = random.Random()
        self._openers = itertools.cycle(self._random.sample(WORDS, len(WORDS)))
        self._images = itertools.cycle(list(map(_typed, images)))

    def messages(self, words: int) -> Chat:
        """A chat of `words` words (at least 2), and the next image if there are any.

        It opens with a system message, or the template's own would be a prefix that all share.
        """
        chosen = [next(self._openers), *self._random.choices(WORDS, k=words - 1)]
        system, user = " ".join(chosen[: words // 2]), " ".join(chosen[words // 2 :])
        chat: Chat = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        image = next(self._images, None)
        return with_image(chat, *image) if image else chat


def with_image(
    chat: Chat, data: bytes, media_type: str = "image/jpeg", detail: str = "auto"
) -> Chat:
    """Puts the image before the last message's text, as a file that no cache has seen."""
    # Decoders ignore bytes after the image's end, and a cache keyed by content does not.
    encoded = base64.b64encode(data + os.urandom(16)).decode()
    url = f"data:{media_type};base64,{encoded}"
    image = {"type": "image_url", "image_url": {"url": url, "detail": detail}}
    *earlier, last = chat
    return [*earlier, last | {"content": [image, {"type": "text", "text": last["content"]}]}]


def made_up_photo(edge: int = 800) -> bytes:
    """A square JPEG."""
    noise = Image.frombytes("RGB", (64, 64), random.randbytes(64 * 64 * 3))
    noise.resize((edge, edge)).save(jpeg := io.BytesIO(), "JPEG")
    return jpeg.getvalue()


def _typed(image: Path | bytes) -> tuple[bytes, str]:
    if isinstance(image, bytes):
        return image, "image/jpeg"
    return image.read_bytes(), mimetypes.guess_type(image)[0] or "image/jpeg"
