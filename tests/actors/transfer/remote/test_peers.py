import asyncio
from types import SimpleNamespace

from actors.messages import Collected
from actors.transfer.remote.peers import Peers
from supervisor.ipc.messages import Down, Identity, Up

PEER = Identity("transfer-1", 0)
NEWS = [Collected("1", name) for name in "abc"]


class Context:
    def __init__(self):
        self.sent, self.dialled, self.dead, self.spawn = [], 0, set(), asyncio.create_task

    def is_down(self, who):
        return who in self.dead

    async def connect(self, up, inbox, handler):
        self.dialled += 1
        return SimpleNamespace(post=self.sent.append)


async def test_what_is_posted_before_a_peer_is_known_arrives_in_order_on_one_link():
    peers = Peers(context := Context())
    peers.post(PEER, NEWS[0])
    peers.notice(Up(PEER, "transfer", "address"))
    peers.post(PEER, NEWS[1])
    await asyncio.sleep(0)
    peers.post(PEER, NEWS[2])
    assert (context.sent, context.dialled) == (NEWS, 1)


async def test_a_peer_is_dialled_only_when_needed_and_never_after_its_death():
    peers = Peers(context := Context())
    peers.notice(Up(PEER, "transfer", "address"))
    context.dead.add(PEER)
    peers.notice(Down(PEER, "transfer", "crashed", ""))
    peers.post(PEER, NEWS[0])
    await asyncio.sleep(0)
    assert (context.sent, context.dialled) == ([], 0)
