"""Gets a request's tensors from the actor that makes them to the engine that needs them.

With shared memory alone, one lease is enough. With a store, a worker writes into the outbox of its
host's transfer actor and reads from the inbox, and the request needs a lease in each that it uses.
Resources are taken in a fixed order (the encoder's outbox, decode's blocks, the inbox for the
embeddings), so no two requests can wait for each other. A request with many images reserves a
window for one batch of them at those same points, and reuses it for every later batch.
"""

from bisect import bisect
from collections import deque
from dataclasses import dataclass, field

from actors.api.generation.image_batches import image_batches
from actors.api.generation.replies import expect
from actors.api.inputs.query import Prompt
from actors.api.lifecycle.attempt import Attempt, Replica, Rerouted
from actors.api.lifecycle.prefix_key import PrefixKey
from actors.api.routing.router import Router
from actors.args import ApiArgs
from actors.messages import (
    Delivered,
    Embed,
    Embedded,
    Fetch,
    Fetched,
    Image,
    Lease,
    Leased,
    Route,
    Routed,
    Ship,
)
from supervisor.ipc.messages import Identity

# By transfer actor and digest: the encoder at work on the image, and the attempt that asked for it.
Encodings = dict[tuple[Replica, str], tuple[Replica, str]]


@dataclass
class TensorRoute:
    """The leases of one attempt."""

    args: ApiArgs
    router: Router
    encodings: Encodings
    attempt: Attempt
    prompt: Prompt
    # The request's place in the fair queue, which encoders and the store use as its arrival.
    order: int
    _images: tuple[Image, ...] = ()
    # The batch that is in the store, and then those to come.
    _batches: deque[range] = field(default_factory=deque)
    # The bytes of the largest batch, if there are several.
    _window: int = 0
    # The transfer actors at which the embeddings are written, and from which the engine gets them.
    _origin: Replica | None = None
    _inbox: Replica | None = None
    # Each transfer actor, and whether the lease is for its inbox.
    _leases: set[tuple[Replica, bool]] = field(default_factory=set)

    def plan(self, images: tuple[Image, ...]) -> int | None:
        """Divides the images into batches, and returns `Request.first_batch`."""
        args, self._images = self.args, images
        # With a store, half of the space is the inbox. A batch leaves half of the rest to others.
        most_bytes = args.embedding_bytes // (4 if args.uses_store else 2)
        most_rows = most_bytes // args.model.embedding_bytes_per_token
        self._batches += image_batches(images, most_rows, args.replicas.get("encoder", 1))
        if len(self._batches) == 1:
            return None
        self._window = max(sum(self._sizes(each).values()) for each in self._batches)
        return len(self._batches[0])

    async def embed(self) -> None:
        """Gets the first batch's embeddings to one transfer actor."""
        self._origin = await self._store_for_encoding(self._images[0].digest)
        await self._encode(self._origin)

    async def bring_embeddings(self, engine: Replica) -> Identity | None:
        """Returns the transfer actor from which the engine can get them, if there are any."""
        if self._origin is None:
            return None
        return (await self._bring_embeddings(self._origin, engine)).who

    async def open_route(self, prefill: Replica, decode: Replica) -> tuple[Identity, Identity]:
        """Returns the transfer actors that prefill and decode are to use."""
        if self._origin is None:
            source = await self._store_beside(prefill)
        else:
            source = await self._bring_embeddings(self._origin, prefill)
        await self._lease_for_kv(source)
        if not self.args.uses_store:
            return source.who, source.who
        sink = await self._sink_for(source, decode)
        await self._lease_for_kv(sink, inbound=True)
        await self._route(source, sink, for_kv=True)
        return source.who, sink.who

    async def feed(self, engine: Replica) -> None:
        """Brings each later batch to the engine, while that computes the one before."""
        attempt, batches, images = self.attempt, self._batches, self._images
        while len(batches) > 1:
            assert self._origin is not None and self._inbox is not None
            computed = (await expect(attempt, Fetched, self.prompt)).computed
            # The engine's prefix cache may have served more than it has been given.
            start = max(batches.popleft().stop, bisect(images, computed, key=lambda it: it.end))
            while len(batches) > 1 and batches[0].stop <= start:
                batches.popleft()
            batches[0] = range(max(start, batches[0].start), batches[0].stop)
            await self._encode(self._origin)
            await self._bring_embeddings(self._origin, engine)
            engine.link.post(Fetch(attempt.id, self._inbox.who, batches[0].stop))
            attempt.wait_on(engine, "its prefill")

    def release(self) -> None:
        """Releases the leases, once decode has all that it needs."""
        while self._leases:
            self.attempt.release(self._leases.pop()[0])

    def _sizes(self, batch: range) -> dict[str, int]:
        """The bytes of each image's embeddings, by digest."""
        row_bytes = self.args.model.embedding_bytes_per_token
        return {self._images[i].digest: self._images[i].layout.rows * row_bytes for i in batch}

    async def _encode(self, store: Replica) -> None:
        attempt, prompt, batch = self.attempt, self.prompt, self._batches[0]
        missing = await self._lease(store, sizes := self._sizes(batch), self._window)
        attempt.unclaim()
        attempt.has_data_in_store |= len(missing) < len(sizes)
        indices = {self._images[index].digest: index for index in batch}
        files = prompt.image_files
        try:
            for digest in missing:
                encoder, index = await self._encoder_for(digest, store), indices[digest]
                layout = self._images[index].layout
                work = Embed(
                    attempt.id,
                    self.order,
                    store.who,
                    index,
                    digest,
                    files[index],
                    layout.rows,
                    layout.grid,
                    alone=attempt.request.isolation is not None,
                )
                await attempt.give(encoder, work, "the embeddings of its images")
            for _ in missing:
                await expect(attempt, Embedded, prompt)
                attempt.has_data_in_store = True
        finally:
            for key in [(store, digest) for digest in missing]:
                if key in self.encodings and self.encodings[key][1] == attempt.id:
                    del self.encodings[key]

    async def _bring_embeddings(self, origin: Replica, engine: Replica) -> Replica:
        if not self.args.uses_store:
            self._inbox = origin
            return origin
        attempt, sizes = self.attempt, self._sizes(self._batches[0])
        sink = self._inbox = self._inbox or await self._sink_for(origin, engine)
        if missing := await self._lease(sink, sizes, self._window, inbound=True):
            await self._route(origin, sink, for_kv=False)
            origin.link.post(Ship(attempt.id, missing))
            attempt.wait_on(sink, "its embeddings to cross the store")
            for _ in missing:
                await expect(attempt, Delivered, self.prompt)
        return sink

    async def _route(self, source: Replica, sink: Replica, *, for_kv: bool) -> None:
        """Sets a route and awaits the answer, since a worker's first item comes by another link."""
        source.link.post(Route(self.attempt.id, sink.who, for_kv))
        self.attempt.wait_on(source, "a route through the store")
        await expect(self.attempt, Routed, self.prompt)

    async def _sink_for(self, source: Replica, worker: Replica) -> Replica:
        """The destination transfer actor.

        It is never the source's successor, which is unreachable.
        """
        return source if source.host == worker.host else await self._store_beside(worker)

    async def _store_beside(self, worker: Replica) -> Replica:
        return await self.router.least_loaded("transfer", self.attempt.request, worker.host)

    async def _store_for_encoding(self, digest: str) -> Replica:
        if not self.args.uses_store:
            return await self.router.least_loaded("transfer", self.attempt.request)
        encoders = await self.router.ready("encoder", self.attempt.request)
        encoder = self.router.policy.choose(encoders, PrefixKey.of_image(digest))
        self.attempt.claim(encoder)
        return await self._store_beside(encoder)

    async def _encoder_for(self, digest: str, store: Replica) -> Replica:
        """The encoder for an image. One that is already being encoded goes to the same encoder."""
        await self.router.ready("encoder", self.attempt.request)
        if not (encoders := self.router.candidates("encoder", store.host)):
            raise Rerouted  # to a host that still has an encoder
        key = store, digest
        if key not in self.encodings or self.encodings[key][0] not in encoders:
            encoder = self.router.choose(encoders, PrefixKey.of_image(digest))
            self.encodings[key] = encoder, self.attempt.id
        return self.encodings[key][0]

    async def _lease_for_kv(self, store: Replica, *, inbound: bool = False) -> None:
        """A lease for embeddings covers KV too."""
        if (store, inbound) not in self._leases:
            await self._lease(store, {}, inbound=inbound)

    async def _lease(
        self, store: Replica, embeddings: dict[str, int], window: int = 0, *, inbound: bool = False
    ) -> list[str]:
        """Takes a lease, or moves its window on. Returns the uncached digests."""
        self._leases.add((store, inbound))
        lease = Lease(self.attempt.id, self.order, embeddings, inbound, window)
        await self.attempt.give(store, lease, "space in the store")
        return (await expect(self.attempt, Leased, self.prompt)).missing
