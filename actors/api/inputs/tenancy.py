"""Keeps callers apart, in the caches and in the waits for the API's own workers.

A cache hit shows in `cached_tokens` and in an answer's speed, so a shared cache would let one
caller test guesses at another's prompt. A tenant is everyone who sends one API key. A cache scope
is a tenant together with a `cache_salt`, and it is part of the name of whatever is cached.
"""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec


class FairSemaphore:
    """A tenant may hold every place, but its waiters go behind those of other tenants."""

    def __init__(self, places: int) -> None:
        self._shared = asyncio.Semaphore(places)
        self._own = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(places))

    async def acquire(self, tenant: str) -> None:
        await self._own[tenant].acquire()
        try:
            await self._shared.acquire()
        except asyncio.CancelledError:
            self._own[tenant].release()
            raise

    def release(self, tenant: str) -> None:
        self._shared.release()
        self._own[tenant].release()

    @asynccontextmanager
    async def hold(self, tenant: str) -> AsyncIterator[None]:
        await self.acquire(tenant)
        try:
            yield
        finally:
            self.release(tenant)


def tenant_of_key(key: str) -> str:
    """Names a key's callers. The name does not change when other keys are added or removed."""
    return _digest("tenant", key)[:32]


def cache_scope(tenant: str, cache_salt: str | None) -> str:
    """The scope's name, which is empty for a request that has neither a key nor a salt."""
    return _digest("scope", tenant, cache_salt or "") if tenant or cache_salt else ""


def in_epoch(scope: str, epoch: int) -> str:
    """The scope as it is after `epoch` corrupt verdicts. It shares nothing with an earlier one."""
    return _digest("epoch", scope, str(epoch)) if epoch else scope


def scoped_digest(scope: str, digest: str) -> str:
    """The name under which an image's embeddings are cached and routed within `scope`."""
    return _digest("image", scope, digest) if scope else digest


def _digest(*parts: str) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()
