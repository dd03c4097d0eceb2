"""The encoder actor: measures images, and puts their embeddings into the store."""

import asyncio
import hashlib
import logging
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import msgspec
from PIL import Image

from actors.args import EncoderArgs
from actors.encoder.images import BadImage, decode_image, image_size
from actors.failure_streak import FailureStreak, Unsound
from actors.messages import (
    Abort,
    Audit,
    Embed,
    Embedded,
    Failed,
    ImageFile,
    ImageRefused,
    Measure,
    Measured,
    Reply,
    RequestStatus,
    Started,
    StatusReport,
    ToEncoder,
    Wait,
    Work,
)
from actors.stopwatch import Stopwatch
from actors.transfer.client import StoreError, Stores
from actors.weight_watch import watch_weights
from npu.config.spec import ModelError
from npu.models.resolution import Resolution
from npu.multimodal.layout import UnusableSize
from npu.runner.progress import Abandoned
from npu.runner.vision import VisionRunner
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Down, Identity, Load, Notice, Working
from supervisor.runtime.actor import Actor, CannotStart
from supervisor.runtime.context import Context
from supervisor.runtime.work_thread import Phase

log = logging.getLogger(__name__)

# Pillow reports no progress while it decodes, so each this many pixels earn one more time-out.
_PIXELS_PER_STALL_TIMEOUT = 4e6


@dataclass(eq=False)
class _Order:
    """One Measure or Embed, until it is answered."""

    message: Measure | Embed
    owner: Identity
    link: Link
    task: asyncio.Task[None] | None = None


@dataclass(eq=False)
class _Encoding:
    """One image, and all who wait for it. Those who ask while it runs join it."""

    embed: Embed
    orders: list[_Order] = field(default_factory=list)
    watch: Stopwatch = field(default_factory=Stopwatch)


class Encoder(Actor):
    args_type = EncoderArgs
    inbox = ToEncoder
    faults = ("drop", "nan", "oom")

    def __init__(self, context: Context, args: EncoderArgs) -> None:
        super().__init__(context, args)
        self._model, self._card = args.model, args.card or 0
        self._streak = FailureStreak()
        self._worker = context.worker("vision")
        # Measuring is quick, and must not wait for the tower.
        self._measurer = context.worker("layout")
        self._stores = Stores(context)
        self._measuring: list[_Order] = []
        self._encodings: dict[tuple[Identity, str], _Encoding] = {}
        self._running: _Encoding | None = None
        self._has_work = asyncio.Event()
        self._counters = Counter(steps=0, busy_us=0, started=0, queue_us=0, images_encoded=0)
        self._options = msgspec.json.encode(args.model.processor, order="sorted")

    async def start(self) -> None:
        load = partial(VisionRunner, self._model, tick=self._tick, card=self._card)
        try:
            self._runner = await self._worker.run(load, self.context.loading)
        except ModelError as error:
            raise CannotStart(str(error)) from None
        await self._worker.run(self._runner.warm_up, self.context.warming_up)
        log.info("%s", self._runner.description)
        self.context.spawn(self._encode_in_turn())
        self.context.spawn(watch_weights(self._runner.watch, self._worker))

    def receive(self, message: ToEncoder, sender: Identity, link: Link) -> None:
        match message:
            case Measure() | Embed() if self.context.faults.take("drop"):
                pass
            case Measure():
                self._measuring.append(order := _Order(message, sender, link))
                order.task = self.context.spawn(self._measure(order, message))
            case Embed(store=store, digest=digest):
                encoding = self._encodings.setdefault((store, digest), _Encoding(message))
                encoding.orders.append(_Order(message, sender, link))
                if encoding is self._running:
                    link.post(Started(message.id))
                self._has_work.set()
            case Abort(id):
                self._drop([order for order in self._orders() if order.message.id == id])
            case Audit():
                link.post(
                    StatusReport(self._statuses(), self._counters["steps"], self._worker.busy)
                )

    def notice(self, notice: Notice) -> None:
        self._stores.notice(notice)
        if isinstance(notice, Down):
            self._drop([order for order in self._orders() if order.owner == notice.who])

    def load(self) -> Load:
        requests = {order.message.id for order in self._orders()}
        waiting = sum(encoding is not self._running for encoding in self._encodings.values())
        return Load(len(requests), waiting, dict(self._counters))

    async def _measure(self, order: _Order, measure: Measure) -> None:
        reply = await self._measurer.run(partial(self._lay_out, measure), subject=measure.id)
        self._measuring.remove(order)
        order.link.post(reply)

    def _lay_out(self, measure: Measure) -> Measured | ImageRefused:
        images = []
        for index, file in enumerate(measure.images):
            resolution = self._resolution(file)
            try:
                layout = self._runner.layout(*image_size(file.data), resolution)
            except (BadImage, UnusableSize) as error:
                return ImageRefused(measure.id, index, str(error))
            digest = hashlib.sha256(self._options + msgspec.json.encode(resolution))
            digest.update(file.data)
            images.append((digest.hexdigest(), layout))
            self._measurer.tick("layout")
        return Measured(measure.id, images)

    def _resolution(self, file: ImageFile) -> Resolution:
        assert self._model.vision is not None
        resolution = file.resolution or self._model.vision.resolution
        return resolution.low_detail() if file.low_detail else resolution

    async def _encode_in_turn(self) -> None:
        while True:
            while not self._encodings:
                self._has_work.clear()
                await self._has_work.wait()
            self._running = min(
                self._encodings.values(),
                key=lambda encoding: min(order.message.arrival for order in encoding.orders),
            )
            watch = self._running.watch
            self._counters.update(started=1, queue_us=watch.lap_us())
            is_sound = await self._encode(self._running)
            self._running = None
            if not is_sound and self._streak.failed():
                await self._worker.run(self._require_sound)
            self.context.tell_supervisor(Working([]))
            self._counters.update(steps=1, busy_us=watch.lap_us())

    async def _encode(self, encoding: _Encoding) -> bool:
        """False if it failed in a way that may be this actor's own fault."""
        embed, store = encoding.embed, self._stores[encoding.embed.store]
        # The store's word holds only for those who asked before it was spoken to. Whoever joins
        # later stays in the queue, and as a rule finds the embeddings there.
        orders = list(encoding.orders)
        for order in orders:
            order.link.post(Started(order.message.id))
        try:
            if not await store.has(embed.digest):
                rows = await self._embed(embed, encoding.orders)
                orders = list(encoding.orders)
                await store.put(embed.digest, rows)
        except Abandoned:
            pass
        except (BadImage, StoreError) as error:
            self._answer(encoding, orders, error)
        except Exception as error:  # the tower keeps no state, so only these requests are harmed
            log.exception("an image could not be encoded")
            self._answer(encoding, encoding.orders, error)
            return False
        else:
            self._answer(encoding, orders, None)
        return True

    def _answer(self, encoding: _Encoding, orders: list[_Order], error: Exception | None) -> None:
        orders = [order for order in orders if order in encoding.orders]
        self._drop(orders)
        for order in orders:
            assert isinstance(order.message, Embed)
            order.link.post(self._reply(order.message, error))

    async def _embed(self, embed: Embed, orders: list[_Order]) -> memoryview:
        if not orders:
            raise Abandoned
        run = partial(self._worker.run, subject=orders[0].message.id)
        width, height = await run(partial(image_size, embed.image.data))
        resolution = self._resolution(embed.image)
        layout = self._runner.layout(width, height, resolution)
        batch = [
            Work(each.message.id, layout.rows, 0, layout.rows, (layout.grid,)) for each in orders
        ]
        self.context.tell_supervisor(Working(batch))
        timeouts = 1 + width * height / _PIXELS_PER_STALL_TIMEOUT
        decoding = Phase("image decoding", timeouts * self.context.timeouts.stall_timeout_s)
        image = await run(partial(decode_image, embed.image.data), decoding)
        rows = await run(partial(self._run_tower, image, resolution))
        self._counters["images_encoded"] += 1
        self._streak.succeeded()
        return rows

    def _run_tower(self, image: Image.Image, resolution: Resolution | None) -> memoryview:
        if self.context.faults.take("oom"):
            raise MemoryError("out of memory (injected)")
        rows = self._runner.embed(image, resolution)
        if self.context.faults.take("nan"):
            rows = memoryview(bytearray(b"\xff") * rows.nbytes)
        # In the cache, they would spoil every later request for this image.
        if not self._runner.is_finite(rows):
            raise FloatingPointError("the embeddings were NaN")
        return rows

    def _require_sound(self) -> None:
        """Whatever this raises ends the actor."""
        if not self._runner.is_finite(self._runner.try_blank()):
            raise Unsound("its images keep failing, and a blank one's embeddings were NaN")

    def _tick(self, where: str) -> None:
        self._worker.tick(where)
        if (running := self._running) is not None and not running.orders:
            raise Abandoned

    def _reply(self, embed: Embed, error: Exception | None) -> Reply:
        match error:
            case None:
                return Embedded(embed.id)
            case BadImage():
                return ImageRefused(embed.id, embed.index, str(error))
            case StoreError():
                return error.failure(embed.id)
        return Failed.on_device(self.context.who, error, embed.id)

    def _orders(self) -> list[_Order]:
        embeds = (order for encoding in self._encodings.values() for order in encoding.orders)
        return [*self._measuring, *embeds]

    def _drop(self, orders: list[_Order]) -> None:
        for order in orders:
            if isinstance(order.message, Measure):
                assert order.task is not None
                order.task.cancel()
                self._measuring.remove(order)
                continue
            key = order.message.store, order.message.digest
            self._encodings[key].orders.remove(order)
            if not self._encodings[key].orders:
                del self._encodings[key]

    def _statuses(self) -> list[RequestStatus]:
        working = set(self._measuring)
        if self._running is not None and self._worker.busy:
            working.update(self._running.orders)
        orders = self._orders()
        left = Counter(order.message.id for order in orders)
        at_work = {order.message.id for order in working}
        arrivals = {order.message.id: order.message.arrival for order in orders}
        return [
            RequestStatus(id, arrival, Wait.TURN, left[id], id in at_work)
            for id, arrival in arrivals.items()
        ]
