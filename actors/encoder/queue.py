"""The images that an encoder has been asked for, and which of them moves next. Pure.

An image is first prepared (decoded and scaled) and then goes through the tower. The two stages have
a thread each, so the next images are prepared while the tower runs. What is prepared and waiting is
one batch: a single image of any size, or several small ones. That bounds the encoder's memory.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, TypeVar

from actors.messages import Embed
from actors.stopwatch import Stopwatch
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Identity

# Attention pads each image to whole blocks, so many tiny ones cost more than their rows.
MAX_BATCH_IMAGES = 16

Pixels = TypeVar("Pixels")


class Stage(Enum):
    QUEUED = auto()
    PREPARING = auto()
    PREPARED = auto()
    RUNNING = auto()


@dataclass(eq=False)
class Waiter:
    """An Embed message that has not been answered yet."""

    embed: Embed
    owner: Identity
    link: Link


@dataclass(eq=False)
class Encoding(Generic[Pixels]):
    """One image, and the requests that wait for it. More can join while it is under way."""

    embed: Embed
    waiters: list[Waiter] = field(default_factory=list)
    stage: Stage = Stage.QUEUED
    pixels: Pixels | None = None
    watch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def arrival(self) -> int:
        return min(waiter.embed.arrival for waiter in self.waiters)

    @property
    def is_alone(self) -> bool:
        return any(waiter.embed.alone for waiter in self.waiters)


class EncodingQueue(Generic[Pixels]):
    def __init__(self, batch_rows: int) -> None:
        self._batch_rows = batch_rows
        self._encodings: dict[tuple[Identity, str], Encoding[Pixels]] = {}
        # These stay until their thread is done with them, even if all their requests have ended.
        self.preparing: Encoding[Pixels] | None = None
        self.running: list[Encoding[Pixels]] = []

    def add(self, waiter: Waiter) -> Encoding[Pixels]:
        key = waiter.embed.store, waiter.embed.digest
        encoding = self._encodings.setdefault(key, Encoding(waiter.embed))
        encoding.waiters.append(waiter)
        return encoding

    def remove(self, waiter: Waiter) -> None:
        key = waiter.embed.store, waiter.embed.digest
        self._encodings[key].waiters.remove(waiter)
        if not self._encodings[key].waiters:
            del self._encodings[key]

    def at(self, *stages: Stage) -> list[Encoding[Pixels]]:
        return [each for each in self._encodings.values() if each.stage in stages]

    def next_to_prepare(self) -> Encoding[Pixels] | None:
        """The earliest request's image. No other goes ahead of it, however small."""
        return min(self.at(Stage.QUEUED), key=lambda each: each.arrival, default=None)

    def start_preparing(self) -> Encoding[Pixels] | None:
        """None if the next image must wait for the tower."""
        if (encoding := self.next_to_prepare()) is None:
            return None
        prepared = self.at(Stage.PREPARED)
        batch, ahead = [*prepared, encoding], [*self.running, *prepared]
        rows = sum(each.embed.rows for each in batch)
        if prepared and (rows > self._batch_rows or len(batch) > MAX_BATCH_IMAGES):
            return None
        # A crash proves a quarantined suspect guilty only if nothing else was running.
        if ahead and any(each.is_alone for each in (*ahead, encoding)):
            return None
        encoding.stage, self.preparing = Stage.PREPARING, encoding
        return encoding

    def finish_preparing(self, pixels: Pixels | None) -> None:
        """Ends the preparation. Without pixels, the image is queued again if a request waits."""
        assert self.preparing is not None
        self.preparing.stage = Stage.QUEUED if pixels is None else Stage.PREPARED
        self.preparing.pixels, self.preparing = pixels, None

    def start_batch(self) -> list[Encoding[Pixels]]:
        """Takes every prepared image. An idle tower never waits for a batch to fill."""
        self.running = self.at(Stage.PREPARED)
        for encoding in self.running:
            encoding.stage = Stage.RUNNING
        return self.running

    def finish_batch(self) -> None:
        """Ends the batch. Requests that joined too late to be answered are queued again."""
        for encoding in self.running:
            encoding.stage, encoding.pixels = Stage.QUEUED, None
        self.running = []
