"""Decodes bodies on threads, each within memory that it has taken from the budget."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import TypeVar

from actors.api.inputs.tenancy import FairSemaphore
from actors.api.memory.budget import MemoryAccount
from actors.api.memory.footprint import measure_body

# More threads would only fight over the GIL.
_THREADS = 2

T = TypeVar("T")


class DecodingPool:
    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="preprocess")
        # A body that waits for a thread holds no working memory yet.
        self._slots = FairSemaphore(_THREADS)

    async def decode(
        self, account: MemoryAccount, work: Callable[[bytes], T], body: bytes, max_tokens: int
    ) -> T:
        """Returns `work(body)`, which `account` then pays for. Raises ApiError."""
        with ExitStack() as held:
            await self._slots.acquire(account.tenant)
            held.callback(self._slots.release, account.tenant)
            footprint = await measure_body(body, max_tokens)
            working = held.enter_context(closing(MemoryAccount(account.budget, account.tenant)))
            await working.take_for_decoding(footprint.copies, footprint.working, account)
            result = asyncio.get_running_loop().run_in_executor(self.threads, work, body)
            # A thread cannot be cancelled, so it keeps its memory even if its client leaves.
            until_done = held.pop_all()
        result.add_done_callback(lambda _: until_done.close())
        try:
            value = await asyncio.shield(result)
        finally:
            del result  # its error's traceback holds this frame, and so the body, in a cycle
        account.add(footprint.decoded)
        return value
