"""The blocks of the KV cache, and the prefix cache over them. Pure integers and hashes."""

import hashlib
from array import array
from bisect import bisect, bisect_left
from collections import OrderedDict
from collections.abc import Sequence

from actors.messages import Image


def root_hash(cache_key: str, cache_scope: str) -> bytes:
    """The parent of a prompt's first block. Different models or scopes share no block."""
    return hashlib.sha256(f"{cache_key}/scope/{cache_scope}".encode()).digest()


def block_hash(parent: bytes, tokens: Sequence[int], start: int, images: Sequence[Image]) -> bytes:
    """Names the KV of `tokens` at position `start`, after the block named `parent`.

    It is cryptographic, since a collision would answer one user from another's prompt.
    """
    digest = hashlib.sha256(parent + array("q", tokens).tobytes())
    first = bisect(images, start, key=lambda image: image.end)  # a video has hundreds
    for image in images[first : bisect_left(images, start + len(tokens), key=lambda it: it.start)]:
        digest.update(f"/{image.digest}@{image.start - start}".encode())
    return digest.digest()


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that the same few pages of a large cache stay resident.
        self._empty = list(reversed(range(size)))
        # Cached blocks that nobody uses, least recently used first. A plain dict would scan past
        # every evicted entry to find its first key.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._users = [0] * size
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        # Cached blocks that come from work which no integrity check has covered, or ever will.
        self.doubted: set[int] = set()

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self) -> int:
        if not self._empty:
            self.forget(next(iter(self._evictable)))
        block = self._empty.pop()
        self._users[block] = 1
        return block

    def find(self, hash: bytes) -> int | None:
        return self._by_hash.get(hash)

    def users(self, block: int) -> int:
        return self._users[block]

    def share(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._users[block] += 1

    def release(self, block: int) -> None:
        assert self._users[block] > 0
        self._users[block] -= 1
        if self._users[block] == 0:
            if block in self._hashes:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def remember(self, block: int, hash: bytes, *, is_doubted: bool = False) -> None:
        """Offers a full, verified block to later requests."""
        if hash not in self._by_hash and block not in self._hashes:
            self._by_hash[hash], self._hashes[block] = block, hash
            if is_doubted:
                self.doubted.add(block)

    def forget(self, block: int) -> None:
        if block in self._hashes:
            del self._by_hash[self._hashes.pop(block)]
            self.doubted.discard(block)
        if block in self._evictable:
            del self._evictable[block]
            self._empty.append(block)
