"""Gets a request's tensors from the actor that makes them to the engine that needs them.

With shared memory alone, one lease is enough. With a store, a worker writes into the outbox of its
host's transfer actor and reads from the inbox, and the request needs a lease in each that it uses.
Resources are taken in a fixed order (the encoder's outbox, decode's blocks, the inbox for the
embeddings), so no two requests can wait for each other.
"""

from dataclasses import dataclass, field

from actors.api.generation.replies import expect
from actors.api.inputs.query import Prompt
from actors.api.lifecycle.attempt import Attempt, Replica, Rerouted
from actors.api.lifecycle.prefix_key import PrefixKey
from actors.api.routing.router import Router
from actors.args import ApiArgs
from actors.messages import Delivered, Embed, Embedded, Image, Lease, Leased, Route, Routed, Ship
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
    # The bytes of each image's embeddings, and the transfer actor at which they were written.
    _sizes: dict[str, int] = field(default_factory=dict)
    _origin: Replica | None = None
    # Each transfer actor, and whether the lease is for its inbox.
    _leases: set[tuple[Replica, bool]] = field(default_factory=set)

    async def embed(self, images: tuple[Image, ...]) -> None:
        """Gets the embeddings of all the images to one transfer actor."""
        attempt, prompt = self.attempt, self.prompt
        row_bytes = self.args.model.embedding_bytes_per_token
        self._sizes = {image.digest: image.layout.rows * row_bytes for image in images}
        store = self._origin = await self._store_for_encoding(images[0].digest)
        missing = await self._lease(store, self._sizes)
        attempt.unclaim()
        attempt.has_data_in_store = len(missing) < len(self._sizes)
        indices = {image.digest: index for index, image in enumerate(images)}
        files = prompt.image_files
        try:
            for digest in missing:
                encoder, index = await self._encoder_for(digest, store), indices[digest]
                layout = images[index].layout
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
        await self._lease(source, {})
        if not self.args.uses_store:
            return source.who, source.who
        sink = await self._sink_for(source, decode)
        await self._lease(sink, {}, inbound=True)
        await self._route(source, sink)
        return source.who, sink.who

    def release(self) -> None:
        """Releases the leases, once decode has all that it needs."""
        while self._leases:
            self.attempt.release(self._leases.pop()[0])

    async def _bring_embeddings(self, origin: Replica, engine: Replica) -> Replica:
        if not self.args.uses_store:
            return origin
        attempt, sink = self.attempt, await self._sink_for(origin, engine)
        if missing := await self._lease(sink, self._sizes, inbound=True):
            await self._route(origin, sink)
            origin.link.post(Ship(attempt.id, missing))
            attempt.wait_on(sink, "its embeddings to cross the store")
            for _ in missing:
                await expect(attempt, Delivered, self.prompt)
        return sink

    async def _route(self, source: Replica, sink: Replica) -> None:
        """Sets a route and awaits the answer, since a worker's first item comes by another link."""
        source.link.post(Route(self.attempt.id, sink.who))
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

    async def _lease(
        self, store: Replica, embeddings: dict[str, int], *, inbound: bool = False
    ) -> list[str]:
        """Takes a lease, and returns the uncached digests. A lease for embeddings covers KV too."""
        if (store, inbound) in self._leases:
            return []
        self._leases.add((store, inbound))
        lease = Lease(self.attempt.id, self.order, embeddings, inbound)
        await self.attempt.give(store, lease, "space in the store")
        return (await expect(self.attempt, Leased, self.prompt)).missing
