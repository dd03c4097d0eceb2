"""The links from one transfer actor to the others. Each is made when it is first needed."""

from actors.messages import Collected, Segment
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Down, Identity, Notice, Up
from supervisor.runtime.context import Context


class Peers:
    """The links to peers. If one fails, its peer is restarted and the API fails its requests."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._ups: dict[Identity, Up] = {}
        self._links: dict[Identity, Link] = {}
        # Messages that wait for a link. The API may name a peer before this actor has heard of it.
        self._unsent: dict[Identity, list[Segment | Collected]] = {}

    def post(self, to: Identity, message: Segment | Collected) -> None:
        if to in self._links:
            self._links[to].post(message)
        elif to in self._unsent:
            self._unsent[to].append(message)
        elif not self._context.is_down(to):
            self._unsent[to] = [message]
            if to in self._ups:
                self._context.spawn(self._connect(self._ups[to]))

    def notice(self, notice: Notice) -> None:
        match notice:
            case Up(who, "transfer"):
                self._ups[who] = notice
                if who in self._unsent:
                    self._context.spawn(self._connect(notice))
            case Down(role="transfer"):
                for table in (self._ups, self._links, self._unsent):
                    for who in [who for who in table if self._context.is_down(who)]:
                        del table[who]

    async def _connect(self, up: Up) -> None:
        """The peer answers on a link of its own, so nothing comes back on this one."""
        link = await self._context.connect(up, Collected, lambda _: None)
        if link is not None:
            self._links[up.who] = link
            for message in self._unsent.pop(up.who):
                link.post(message)
