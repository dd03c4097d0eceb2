"""Shares api.max_memory_mb among the requests. Each takes its bytes before it allocates them.

Each kind of use may fill the budget only up to its own ceiling. So large requests leave memory for
small ones, and queued requests leave memory to decode the next body.
"""

import asyncio
from bisect import insort
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from actors.api.errors import ApiError
from supervisor.runtime.clock import AwakeClock

MB = 2**20
# How long a request waits for memory, in all, before it gets 429.
WAIT_S = 2.0
SMALL_BYTES = MB
# An API key that found no memory keeps a claim to its share for this long, to cover its retries.
CLAIM_S = 30.0

# The ceilings, as parts of the budget.
_LARGE, _LARGE_DECODING, _SMALL, _SMALL_DECODING = 3 / 4, 7 / 8, 15 / 16, 1.0
_ANSWERS = 7 / 8
# The ceiling for an API key that has more than its share, while another key needs memory.
_OVER_SHARE = 1 / 2
# Answers may always hold this part, so that no flood of other requests ends them.
_ANSWERS_OWN = 1 / 16
# The connection of a waiting upload buffers up to 256 KB, which is a sixteenth of this.
_BYTES_PER_WAITER = 4 * MB


@dataclass(eq=False)
class _Waiter:
    account: "MemoryAccount"
    size: int
    # The request fits once the budget's use has fallen to this.
    most_used: int
    granted: asyncio.Future[None]


class MemoryBudget:
    def __init__(self, limit: int, clock: AwakeClock) -> None:
        self.limit = limit
        self.used = 0
        self._clock = clock
        self._accounts = 0
        self._unsent = 0
        # The easiest to satisfy is last.
        self._waiters: list[_Waiter] = []
        # By API key: the bytes that it holds, and when it last found no memory.
        self._held = Counter[str]()
        self._short_at: dict[str, float] = {}
        # The accounts that were refused at once, and are about to return their bytes.
        self._yielding: set[MemoryAccount] = set()

    @property
    def contended(self) -> bool:
        return bool(self._waiters)

    @property
    def largest_request(self) -> int:
        """The most that one request can hold while its body is decoded."""
        return int(self.limit * _LARGE_DECODING)

    def refusal(self, what: str) -> ApiError:
        message = f"The server has no memory free for {what} ({self.setting})"
        return ApiError(429, message, code="overloaded")

    def too_large(self, size: int, what: str) -> ApiError:
        needed = f"The request needs {size / MB:,.0f} MB, counting {what}"
        return ApiError(413, f"{needed}, which is more than one may have ({self.setting})")

    @property
    def setting(self) -> str:
        return f"api.max_memory_mb is {self.limit / MB:g}"

    def _is_over_share(self, account: "MemoryAccount") -> bool:
        """Whether the key already holds an equal share, and a key with less needs memory."""
        since = self._clock.now() - CLAIM_S
        keys = {key for key, at in self._short_at.items() if at > since} | {account.tenant}
        share = self.limit * _LARGE / len(keys)
        has_share = self._held[account.tenant] - account.held >= share
        return has_share and any(self._held[key] < share for key in keys)

    def _must_yield(self, account: "MemoryAccount", most_used: int) -> bool:
        """Whether `account` and a waiter each hold memory that the other needs.

        Bodies of unknown length grow a part at a time. If they all waited, they would all fail.
        """
        others = (each.account for each in self._waiters if each.account is not account)
        return (
            account.held > SMALL_BYTES
            and any(each.held > SMALL_BYTES for each in others)
            and self.used - sum(each.held for each in self._yielding) > most_used
        )

    async def _wait(
        self, account: "MemoryAccount", size: int, most_used: int, wait_s: float
    ) -> bool:
        """Adds `size` to `account` once the use is at most `most_used`. False if it is refused."""
        if self.used <= most_used:
            account.add(size)
            return True
        self._short_at[account.tenant] = self._clock.now()
        if wait_s <= 0 or self._must_yield(account, most_used):
            self._yielding.add(account)
            return False
        waiter = _Waiter(account, size, most_used, asyncio.Future())
        insort(self._waiters, waiter, key=lambda each: each.most_used)
        try:
            with suppress(TimeoutError):
                async with self._clock.timeout(wait_s):
                    await asyncio.wait([waiter.granted])
        finally:
            if not waiter.granted.done():
                self._waiters.remove(waiter)
        return waiter.granted.done()

    def _change(self, tenant: str, size: int) -> None:
        self.used += size
        self._held[tenant] += size
        while size < 0 and self._waiters and self.used <= self._waiters[-1].most_used:
            waiter = self._waiters.pop()
            waiter.account.add(waiter.size)
            waiter.granted.set_result(None)


class MemoryAccount:
    """What one HTTP request holds of the budget. `close` returns all of it."""

    def __init__(self, budget: MemoryBudget, tenant: str = "") -> None:
        self.budget = budget
        self.tenant = tenant
        self.held = 0
        # The part of `held` that is unsent answer.
        self._unsent = 0
        self._wait_left_s = WAIT_S
        budget._accounts += 1

    def close(self) -> None:
        self.sent(self._unsent)
        self.add(-self.held)
        self.budget._accounts -= 1
        self.budget._yielding.discard(self)

    def add(self, size: int) -> None:
        """Counts bytes that exist already. A negative size returns them."""
        self.held += size
        self.budget._change(self.tenant, size)

    async def take(self, size: int, what: str, *, spare: int = 0) -> None:
        """Waits until `size` more bytes fit, with `spare` bytes free to decode them.

        Raises ApiError: 429 after WAIT_S, or 413 if an idle server could not take them either.
        """
        budget, is_small = self.budget, self.held + size <= SMALL_BYTES
        kept, decoding = (_SMALL, _SMALL_DECODING) if is_small else (_LARGE, _LARGE_DECODING)
        most_used = int(min(budget.limit * kept, budget.limit * decoding - spare)) - size
        if most_used < self.held:
            raise budget.too_large(self.held + size + spare, what)
        if budget.used + size > budget.limit * _OVER_SHARE and budget._is_over_share(self):
            raise budget.refusal(f"{what} within this API key's share")
        may_wait = is_small or len(budget._waiters) < budget.limit // _BYTES_PER_WAITER
        since, left_s = budget._clock.now(), self._wait_left_s
        if not await budget._wait(self, size, most_used, left_s if may_wait else 0):
            raise budget.refusal(what)
        self._wait_left_s = left_s - (budget._clock.now() - since)

    async def resize(self, size: int, what: str) -> None:
        """Holds `size` bytes in all from now on. Raises ApiError, as `take` does."""
        if size > self.held:
            await self.take(size - self.held, what)
        else:
            self.add(size - self.held)

    async def take_for_decoding(self, least: int, most: int, owner: "MemoryAccount") -> None:
        """Takes the working memory to decode `owner`'s body. Raises ApiError, as `take` does.

        `most` is an upper estimate, so it is cut to what a server can give beside small requests.
        """
        budget, what = self.budget, "decoding the request's body"
        if owner.held + least > budget.largest_request:
            raise budget.too_large(owner.held + least, what)
        size = max(least, min(most, int(budget.limit * _LARGE) - owner.held))
        ceiling = _SMALL_DECODING if owner.held <= SMALL_BYTES else _LARGE_DECODING
        most_used = int(budget.limit * ceiling) - size
        if not await budget._wait(self, size, most_used, WAIT_S):
            raise budget.refusal(what)

    def generated(self, size: int) -> None:
        """Counts more of the answer, until it is `sent`.

        Engines do not wait for clients. So if answers fill the budget, this raises ApiError for
        those that hold more than the average.
        """
        budget = self.budget
        self._unsent += size
        budget._unsent += size
        self.add(size)
        if (
            budget.used > budget.limit * _ANSWERS
            and budget._unsent > budget.limit * _ANSWERS_OWN
            and self._unsent * budget._accounts >= budget._unsent
        ):
            unsent = f"{self._unsent / MB:,.0f} MB of unsent answer"
            raise budget.refusal(
                f"over {unsent}; stream it and read it as it comes, or ask for less"
            )

    def sent(self, size: int) -> None:
        self._unsent -= size
        self.budget._unsent -= size
        self.add(-size)
