"""Uses a server's own tokenizer, so that a scenario fits any model."""

import random
from collections.abc import Callable
from typing import Any

import aiohttp

from supervisor.drill.client import LoadError
from supervisor.drill.prompts import WORDS, Chat

_TIMEOUT = aiohttp.ClientTimeout(total=120)
_ONE_TOKEN = " the"


async def tokenize(session: aiohttp.ClientSession, url: str, **body: Any) -> list[int]:
    try:
        async with session.post(f"{url}/tokenize", json=body, timeout=_TIMEOUT) as response:
            if response.status != 200:
                raise LoadError(f"/tokenize gave {response.status}: {await response.text()}")
            return list((await response.json())["tokens"])
    except (aiohttp.ClientError, TimeoutError) as error:
        raise LoadError(f"/tokenize gave no answer: {error!r}") from None


async def chat_of_length(
    session: aiohttp.ClientSession, url: str, around: Callable[[str], Chat], tokens: int
) -> Chat:
    """The chat that `around` makes of random words, with exactly the given number of tokens."""
    draw, text = random.Random(0), "Notes:"
    while (missing := tokens - len(await tokenize(session, url, messages=around(text)))) > 0:
        # A word has no more tokens than bytes, so these words cannot overshoot.
        words = draw.choices(WORDS, k=missing // (1 + max(map(len, WORDS))))
        text += "".join(f" {word}" for word in words) or _ONE_TOKEN * missing
    if missing:
        raise LoadError(f"the nearest prompt to {tokens} tokens has {tokens - missing}")
    return around(text)
