"""Which transfer actors a request uses, with replicas that grant every lease at once."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from actors.api.errors import Fault
from actors.api.generation.tensor_route import TensorRoute
from actors.api.lifecycle.attempt import Replica, Rerouted, new_attempt
from actors.api.lifecycle.request_state import RequestState
from actors.api.routing.router import Router
from actors.messages import (
    Abort,
    Delivered,
    Embed,
    Embedded,
    Failed,
    Lease,
    Leased,
    Route,
    Routed,
    Ship,
)
from conf.schema import RouterConf
from supervisor.ipc.messages import Down, Identity
from supervisor.runtime.clock import AwakeClock

IMAGES = (SimpleNamespace(digest="d", layout=SimpleNamespace(rows=1, grid=(1, 1, 1))),)


class Tree:
    def __init__(self, *names, uses_store=True):
        """A name is role@host."""
        args = SimpleNamespace(
            router=RouterConf(),
            replicas={},
            embedding_bytes=64,
            prefill_capacity=256,
            decode_capacity=1024,
            uses_store=uses_store,
            keeps_kv=False,
            model=SimpleNamespace(embedding_bytes_per_token=4, block_size=128),
        )
        self.router, self.sent = Router(args, AwakeClock()), []
        self.state = RequestState("r", 0, 0, set())
        self.replicas = {name: self._replica(name) for name in names}
        self.args, self.on_lease = args, lambda: None

    @asynccontextmanager
    async def attempt(self):
        prompt = SimpleNamespace(image_files=[None])
        async with new_attempt(self.state) as attempt:
            self.tensor_route = TensorRoute(self.args, self.router, {}, attempt, prompt, 0)
            self.tensor_route.plan(IMAGES)
            yield attempt

    def _replica(self, name):
        def post(message):
            self.sent.append((name, type(message), getattr(message, "inbound", False)))
            match message:
                case Lease(id, _, embeddings):
                    self.on_lease()
                    self.state.attempt.deliver(replica, Leased(id, list(embeddings)))
                case Embed(id):
                    self.state.attempt.deliver(replica, Embedded(id))
                case Route(id, sink):
                    self.sink = self.replicas[sink.name]
                    self.state.attempt.deliver(replica, Routed(id))
                case Ship(id):
                    self.state.attempt.deliver(self.sink, Delivered(id))

        async def send(message):
            post(message)

        role, host = name.split("@")
        link = SimpleNamespace(post=post, send=send, closed=False)
        self.router.add(replica := Replica(Identity(name, 0), role, link, host))
        return replica

    async def hand_over(self, prefill, decode):
        await self.tensor_route.embed()
        way = await self.tensor_route.open_route(self.replicas[prefill], self.replicas[decode])
        return [who.name for who in way]


async def test_shared_memory_alone_takes_one_lease_for_all():
    tree = Tree("transfer@", "encoder@", "prefill@", "decode@", uses_store=False)
    async with tree.attempt():
        assert await tree.hand_over("prefill@", "decode@") == ["transfer@"] * 2
    assert [kind for _, kind, _ in tree.sent] == [Lease, Embed, Abort]


async def test_three_stages_on_three_hosts_each_use_the_transfer_actor_beside_them():
    tree = Tree("transfer@c", "transfer@b", "transfer@a", "encoder@a", "prefill@b", "decode@c")
    async with tree.attempt():
        assert await tree.hand_over("prefill@b", "decode@c") == ["transfer@b", "transfer@c"]
        assert tree.sent == [
            ("transfer@a", Lease, False),
            ("encoder@a", Embed, False),
            ("transfer@b", Lease, True),
            ("transfer@a", Route, False),
            ("transfer@a", Ship, False),
            ("transfer@b", Lease, False),
            ("transfer@c", Lease, True),
            ("transfer@b", Route, False),
        ]
        tree.tensor_route.release()
        assert not any(replica.attempts for replica in tree.replicas.values())


async def test_a_request_stays_with_its_hosts_transfer_actor_when_a_successor_comes():
    tree = Tree("transfer@a", "encoder@a", "prefill@a", "decode@a")
    async with tree.attempt():
        await tree.tensor_route.embed()
        old = tree.replicas["transfer@a"]
        tree.router.add(Replica(Identity("transfer@a", 1), "transfer", None, "a"))
        tree.router.retire(old.who)
        engines = tree.replicas["prefill@a"], tree.replicas["decode@a"]
        assert await tree.tensor_route.open_route(*engines) == (old.who, old.who)


async def test_a_host_whose_transfer_actor_is_down_gets_no_work_while_another_can_take_it():
    tree = Tree("decode@a", "decode@b", "transfer@b")
    assert [each.host for each in tree.router.candidates("decode")] == ["b"]


async def test_the_router_remembers_as_many_blocks_as_each_cache_has():
    replicas = Tree("prefill@", "decode@").replicas.values()
    assert [each.history.most_marks for each in replicas] == [2, 8]


async def test_a_request_moves_on_when_the_last_encoder_of_its_host_leaves():
    tree = Tree("transfer@a", "transfer@b", "encoder@a", "encoder@b")
    tree.on_lease = lambda: tree.router.retire(Identity("encoder@a", 0))
    with pytest.raises(Rerouted):
        async with tree.attempt():
            await tree.tensor_route.embed()


@pytest.mark.parametrize(("given", "ending"), [(False, Rerouted), (True, Fault)])
async def test_a_replicas_death_fails_only_a_request_whose_work_it_had(given, ending):
    tree = Tree("prefill@a")
    prefill = tree.replicas["prefill@a"]
    with pytest.raises(ending):
        async with tree.attempt() as attempt:
            attempt.claim(prefill)
            if given:
                await attempt.give(prefill, Abort(attempt.id), "its prefill")
            assert prefill.load == 1
            prefill.link.closed = True
            attempt.fail(Fault(Failed.by(Down(prefill.who, "prefill", "crashed", ""), attempt.id)))
            await asyncio.Event().wait()
    assert prefill.load == 0
