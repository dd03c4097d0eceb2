"""The encoder actor: measures images, and puts their embeddings into the store."""

import asyncio
import hashlib
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec

from actors.args import EncoderArgs
from actors.encoder.images import BadImage, decode_image, image_size
from actors.encoder.integrity import CheckedEncoder
from actors.encoder.queue import Encoding, EncodingQueue, Stage, Waiter
from actors.failure_streak import FailureStreak, Unsound
from actors.integrity.checks import Checks
from actors.integrity.inspector import reread_if_distrusted
from actors.keeper.client.memory import KeptMemory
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
from npu.config.identity import cache_key
from npu.config.spec import ModelError
from npu.models.resolution import Framing
from npu.multimodal.layout import UnusableSize
from npu.runner.progress import Abandoned
from npu.runner.vision import Views, VisionRunner, batch_rows
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Down, Identity, Load, Notice, Working
from supervisor.runtime.actor import Actor, CannotStart
from supervisor.runtime.context import Context
from supervisor.runtime.work_thread import Phase

log = logging.getLogger(__name__)

# Pillow reports no progress while it decodes, so allow one more time-out for this many pixels.
_PIXELS_PER_STALL_TIMEOUT = 4e6

_Encoding = Encoding[Views]
_UNDER_WAY = (Stage.PREPARING, Stage.PREPARED, Stage.RUNNING)


@dataclass(eq=False)
class _Measuring:
    measure: Measure
    owner: Identity
    task: asyncio.Task[None] = field(init=False)


class Encoder(Actor):
    args_type = EncoderArgs
    inbox = ToEncoder
    faults = ("drop", "nan", "oom", "flip_weight", "miscompute")

    def __init__(self, context: Context, args: EncoderArgs) -> None:
        super().__init__(context, args)
        self._model, self._card = args.model, args.card or 0
        self._streak, self._needs_test = FailureStreak(), False
        self._worker = context.worker("vision")
        # Measuring is quick, and must not wait for the tower.
        self._measurer = context.worker("layout")
        self._preparer = context.worker("images")
        self._stores = Stores(context)
        self._memory = KeptMemory(context, args.model, self._tick, has_keeper=args.has_keeper)
        self._measuring: list[_Measuring] = []
        self._queue = EncodingQueue[Views](batch_rows(args.model))
        self._may_prepare, self._may_run = asyncio.Event(), asyncio.Event()
        self._checks = Checks(
            context, args.integrity_interval_s, args.model.dtype, self._may_run.set
        )
        self._scrubs = args.integrity_interval_s > 0
        self._busy_watch, self._was_busy = Stopwatch(), False
        self._counters = Counter(steps=0, busy_us=0, started=0, queue_us=0, images_encoded=0)
        options = cache_key(args.model), args.model.processor
        self._options = msgspec.json.encode(options, order="sorted")

    async def start(self) -> None:
        load = partial(
            VisionRunner,
            self._model,
            tick=self._tick,
            image_tick=self._image_tick,
            card=self._card,
            memory=self._memory,
            scrubs=self._scrubs,
        )
        await self._memory.attach()
        await reread_if_distrusted(self.context, self._worker, self._model)
        try:
            self._runner = await self._worker.run(load, self.context.loading)
        except ModelError as error:
            raise CannotStart(str(error)) from None
        self._memory.implicate_keeper()
        await self._worker.run(self._runner.warm_up, self.context.warming_up)
        self._memory.absolve_keeper()
        log.info("%s", self._runner.description)
        checked = CheckedEncoder(self.context, self._worker, self._runner, self._model)
        await self.context.stand_by()
        await self._checks.start(checked)
        self.context.spawn(self._prepare_loop())
        self.context.spawn(self._checks.before_giving_up(self._tower_loop))
        self.context.spawn(watch_weights(self._runner.watch, self._worker))

    def receive(self, message: ToEncoder, sender: Identity, link: Link) -> None:
        match message:
            case Measure() | Embed() if self.context.faults.take("drop"):
                pass
            case Measure():
                self._measuring.append(measuring := _Measuring(message, sender))
                measuring.task = self.context.spawn(self._measure(measuring, link))
            case Embed():
                if self._queue.add(Waiter(message, sender, link)).stage in _UNDER_WAY:
                    link.post(Started(message.id))
                self._may_prepare.set()
            case Abort(id):
                self._drop(lambda request, _: request == id)
            case Audit():
                steps, ticks = self._counters["steps"], self._worker.ticks + self._preparer.ticks
                link.post(StatusReport(self._statuses(), steps, self._is_busy, ticks))

    def notice(self, notice: Notice) -> None:
        self._stores.notice(notice)
        self._memory.notice(notice)
        if isinstance(notice, Down):
            self._drop(lambda _, owner: owner == notice.who)

    def load(self) -> Load:
        requests = {work.id for work in self._work()}
        counters = {**self._counters, **self._checks.counters}
        return Load(len(requests), len(self._queue.at(Stage.QUEUED)), counters)

    async def _measure(self, measuring: _Measuring, link: Link) -> None:
        measure = measuring.measure
        reply = await self._measurer.run(partial(self._lay_out, measure), subject=measure.id)
        self._measuring.remove(measuring)
        link.post(reply)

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

    def _resolution(self, file: ImageFile) -> Framing:
        assert self._model.vision is not None
        resolution = file.resolution or self._model.vision.resolution
        return resolution.low_detail() if file.low_detail else resolution

    async def _prepare_loop(self) -> None:
        while True:
            self._may_prepare.clear()
            if self._queue.start_preparing():
                await self._prepare()
            else:
                await self._may_prepare.wait()

    async def _prepare(self) -> None:
        encoding, pixels = self._queue.preparing, None
        assert encoding is not None
        self._counters.update(started=1, queue_us=encoding.watch.lap_us())
        self._report_work()
        # The store's answer is valid only for requests that were waiting before the call. A request
        # that joins later stays in the queue, and usually finds the embeddings in the store.
        waiters = list(encoding.waiters)
        for waiter in waiters:
            waiter.link.post(Started(waiter.embed.id))
        try:
            if await self._stores[encoding.embed.store].has(encoding.embed.digest):
                self._answer(encoding, waiters, None)
            else:
                pixels = await self._pixels(encoding)
        except Abandoned:
            pass
        except (BadImage, StoreError) as error:
            self._answer(encoding, waiters, error)
        except Exception as error:
            log.exception("an image could not be prepared")
            self._answer(encoding, waiters, error)
        self._queue.finish_preparing(pixels)
        self._counters["steps"] += pixels is None
        self._report_work()
        self._may_run.set()

    async def _pixels(self, encoding: _Encoding) -> Views:
        file, run = encoding.embed.image, partial(self._preparer.run, subject=_subject([encoding]))
        width, height = await run(partial(image_size, file.data))
        if not encoding.waiters:
            raise Abandoned
        timeouts = 1 + width * height / _PIXELS_PER_STALL_TIMEOUT
        decoding = Phase("image decoding", timeouts * self.context.timeouts.stall_timeout_s)
        image = await run(partial(decode_image, file.data), decoding)
        return await run(partial(self._runner.pixels, image, self._resolution(file)))

    async def _tower_loop(self) -> None:
        while True:
            if self._checks.is_due:
                await self._checks.advance()
            self._may_run.clear()
            if not (batch := self._queue.start_batch()):
                await self._may_run.wait()
                continue
            self._may_prepare.set()
            self._report_work()
            self._checks.worked()
            with suppress(Abandoned):
                await self._encode(batch)
            self._queue.finish_batch()
            self._counters["steps"] += len(batch)
            if self._needs_test:
                self._needs_test = False
                await self._worker.run(self._require_sound)
            self._report_work()
            self._may_prepare.set()

    async def _encode(self, batch: list[_Encoding]) -> None:
        images = [encoding.pixels or [] for encoding in batch]
        try:
            results = await self._worker.run(partial(self._embed, images), subject=_subject(batch))
        except Abandoned:
            raise
        except Exception as error:  # the tower keeps no state, so only these requests are harmed
            if len(batch) == 1:
                self._fail(batch[0], error)
                return
            log.warning("a batch of images failed, so each is tried alone: %r", error)
        else:
            for encoding, result in zip(batch, results, strict=True):
                if isinstance(result, Exception):
                    self._fail(encoding, result)
                else:
                    await self._put(encoding, result)
            return
        for (
            encoding
            # Outside the handler, the error's traceback no longer holds the batch's memory.
        ) in batch:
            if encoding.waiters:
                await self._encode([encoding])

    def _embed(self, images: list[Views]) -> list[memoryview | Exception]:
        return [self._checked(rows) for rows in self._runner.embed(images)]

    def _checked(self, rows: memoryview) -> memoryview | Exception:
        if self.context.faults.take("oom"):
            return MemoryError("out of memory (injected)")
        if self.context.faults.take("nan"):
            rows = memoryview(bytearray(b"\xff") * rows.nbytes)
        # Cached NaN embeddings would spoil every later request for this image.
        if not self._runner.is_finite(rows):
            return FloatingPointError("the embeddings were NaN")
        return rows

    async def _put(self, encoding: _Encoding, rows: memoryview) -> None:
        self._streak.succeeded()
        if not (waiters := list(encoding.waiters)):
            return
        self._counters["images_encoded"] += 1
        try:
            await self._stores[encoding.embed.store].put(encoding.embed.digest, rows)
        except StoreError as error:
            self._answer(encoding, waiters, error)
        else:
            self._answer(encoding, waiters, None)

    def _fail(self, encoding: _Encoding, error: Exception) -> None:
        log.error("an image could not be encoded", exc_info=error)
        self._answer(encoding, encoding.waiters, error)
        self._needs_test |= self._streak.failed()

    def _answer(self, encoding: _Encoding, waiters: list[Waiter], error: Exception | None) -> None:
        for waiter in [waiter for waiter in waiters if waiter in encoding.waiters]:
            self._queue.remove(waiter)
            waiter.link.post(self._reply(waiter.embed, error))

    def _report_work(self) -> None:
        """Called whenever a stage takes up work or ends it."""
        preparing = [self._queue.preparing] if self._queue.preparing else []
        under_way = [*self._queue.running, *preparing]
        self._counters["busy_us"] += self._busy_watch.lap_us() * self._was_busy
        self._was_busy = bool(under_way)
        embeds = (waiter.embed for encoding in under_way for waiter in encoding.waiters)
        batch = [Work(each.id, each.rows, 0, each.rows, (each.grid,)) for each in embeds]
        self.context.tell_supervisor(Working(batch))

    def _require_sound(self) -> None:
        """Whatever this raises ends the actor."""
        if not self._runner.is_finite(self._runner.try_blank()):
            raise Unsound("its images keep failing, and a blank one's embeddings were NaN")

    def _tick(self, where: str) -> None:
        self._worker.tick(where)
        running = self._queue.running
        if running and not any(each.waiters for each in running):
            raise Abandoned

    def _image_tick(self, where: str) -> None:
        self._preparer.tick(where)
        if (preparing := self._queue.preparing) is not None and not preparing.waiters:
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

    @property
    def _is_busy(self) -> bool:
        return self._worker.busy or self._preparer.busy

    def _waiters(self) -> list[Waiter]:
        return [waiter for encoding in self._queue.at(*Stage) for waiter in encoding.waiters]

    def _work(self) -> list[Measure | Embed]:
        return [*(each.measure for each in self._measuring), *(w.embed for w in self._waiters())]

    def _drop(self, is_gone: Callable[[str, Identity], bool]) -> None:
        for measuring in [each for each in self._measuring if is_gone(each.measure.id, each.owner)]:
            measuring.task.cancel()
            self._measuring.remove(measuring)
        for waiter in self._waiters():
            if is_gone(waiter.embed.id, waiter.owner):
                self._queue.remove(waiter)
        self._may_prepare.set()

    def _statuses(self) -> list[RequestStatus]:
        at_work = {each.measure.id for each in self._measuring}
        if self._is_busy:
            # A quarantined suspect that is next waits for the running work, even for later
            # arrivals.
            first = self._queue.next_to_prepare()
            encodings = [
                *self._queue.at(*_UNDER_WAY),
                *([first] if first and first.is_alone else []),
            ]
            at_work.update(waiter.embed.id for each in encodings for waiter in each.waiters)
        left = Counter(work.id for work in self._work())
        arrivals = {work.id: work.arrival for work in self._work()}
        return [
            RequestStatus(id, arrival, Wait.TURN, left[id], id in at_work)
            for id, arrival in arrivals.items()
        ]


def _subject(encodings: list[_Encoding]) -> str:
    """The request to blame for a death during this work, if there is just one."""
    ids = {encoding.waiters[0].embed.id for encoding in encodings if encoding.waiters}
    return ids.pop() if len(ids) == 1 else ""
