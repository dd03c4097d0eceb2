"""What the runtime offers an actor: tasks, work threads, and links to peers and the supervisor."""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar, NoReturn, Protocol

from supervisor.ipc import link as links
from supervisor.ipc import tcp
from supervisor.ipc.link import Link
from supervisor.ipc.messages import (
    Accuse,
    AskBaseline,
    Baseline,
    Boot,
    Down,
    FromActor,
    Identity,
    Notice,
    Sharers,
    StandingBy,
    Up,
)
from supervisor.ipc.tcp import Site, TcpLink
from supervisor.runtime.clock import AwakeClock
from supervisor.runtime.fault_injection import Faults
from supervisor.runtime.progress import ProgressPage
from supervisor.runtime.ticking import Ticking
from supervisor.runtime.work_thread import Phase, WorkThread

# How long after a link breaks the actor waits for the supervisor's `Down` for that peer.
_DOWN_GRACE_S = 1.0
# The shorter wait after a link timed out, since the supervisor's own time-out ran meanwhile.
_LOST_GRACE_S = 0.5


class Recipient(Protocol):
    """The part of an `Actor` to which its context delivers."""

    inbox: ClassVar[Any]

    def receive(self, message: Any, sender: Identity, link: Link) -> None: ...

    def notice(self, notice: Notice) -> None: ...


class Context:
    actor: Recipient

    def __init__(
        self,
        boot: Boot,
        page: ProgressPage,
        control: Link,
        listener: socket.socket | None,
        crash: Callable[[BaseException], NoReturn],
        site: Site | None = None,
    ) -> None:
        self.who = boot.who
        self.timeouts = boot.timeouts
        self.saved_state = boot.saved_state
        self.is_distrusted, self.corruptions = boot.is_distrusted, boot.corruptions
        self.sharers = Sharers()
        self.baselines = asyncio.Queue[Baseline]()
        self.lineage = boot.lineage
        # Until this is set the actor is a standby, and must not touch its predecessor's state.
        self.promoted = asyncio.Event()
        if not boot.is_standby:
            self.promoted.set()
        self.listener = listener
        self.clock = AwakeClock()
        self.faults = Faults()
        self.loading = Phase("load", boot.timeouts.load_timeout_s)
        self.warming_up = Phase("warm_up", boot.timeouts.warm_up_timeout_s)
        self.compiling = Phase("compile", boot.timeouts.compile_timeout_s)
        # A Unix socket's name and, in a tree of several hosts, "@" and a TCP endpoint.
        self._mailbox, self.address = links.listen()
        self._site = site
        self._page = page
        self._control = control
        self._crash = crash
        self._workers = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._links: dict[Link, Identity] = {}
        self._last_down: dict[str, int] = {}
        # A successor may run beside its predecessor, and go down first.
        self._alive: set[Identity] = set()
        # In a burst, one iteration of the event loop can outlast the stall time-out, and no timer
        # fires. So each message and each step of a task is progress. Other callbacks may call this
        # too.
        self.tick = page.slot(0).renew
        asyncio.get_running_loop().set_task_factory(self._make_task)
        self.spawn(self._accept())
        if site is not None:
            sock, endpoint = tcp.listen(site.ip)
            self.address += f"@{endpoint}"
            self.spawn(self._accept_remote(sock))

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs a task that the actor owns. If it raises, the actor crashes."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._task_done)
        return task

    def worker(self, name: str) -> WorkThread:
        """A new work thread. Injected faults affect the first one, or else the event loop."""
        self._workers += 1
        faults = self.faults if self._workers == 1 else Faults()
        return WorkThread(
            name, self._page.slot(self._workers), faults, self.timeouts.stall_timeout_s
        )

    @property
    def is_standby(self) -> bool:
        return not self.promoted.is_set()

    async def stand_by(self) -> None:
        """Returns once no predecessor is left, which for a standby may take for ever.

        An actor calls it in `start`, if a part of that must come later. That part must be quick.
        """
        if self.is_standby:
            self.tell_supervisor(StandingBy(self.address))
            await self.promoted.wait()

    def tell_supervisor(self, message: FromActor) -> None:
        self._control.post(message)

    async def ask_baseline(self, key: str, proposal: bytes | None = None) -> Baseline:
        """The wait ends with the answer, or with the supervisor and so with this process."""
        self.tell_supervisor(AskBaseline(key, proposal))
        return await self.baselines.get()

    def is_down(self, who: Identity) -> bool:
        return who not in self._alive and who.incarnation <= self._last_down.get(who.name, -1)

    def is_local(self, peer: Up) -> bool:
        """Whether `peer` runs on this host, and so can share memory with this actor."""
        return self._site is None or peer.host == self._site.host

    async def connect(self, peer: Up, inbox: Any, handler: Callable[[Any], None]) -> Link | None:
        """A link on which the peer's messages, of the union `inbox`, go to `handler`.

        If the link cannot be made (None), or breaks later, the actor gets a `Down` for the peer.
        """

        def lost(cause: str) -> None:
            self._links.pop(link, None)
            timed_out = isinstance(link, TcpLink) and link.timed_out
            self.spawn(
                self._expect_down(peer, cause, _LOST_GRACE_S if timed_out else _DOWN_GRACE_S)
            )

        remote = not self.is_local(peer)
        link = self._link(remote, inbox, lambda message: self._deliver(handler, message), lost)
        self._links[link] = peer.who
        try:
            await self._dial(link, peer)
        except OSError as error:
            lost(str(error))
            return None
        if self.is_down(peer.who) or link.closed:
            link.close()
            return None
        link.post(self.who)
        return link

    def notify(self, notice: Notice) -> None:
        if isinstance(notice, Up):
            self._alive.add(notice.who)
        elif isinstance(notice, Down):
            if self.is_down(dead := notice.who):
                return
            self._alive.discard(dead)
            self._last_down[dead.name] = max(dead.incarnation, self._last_down.get(dead.name, -1))
            for link in [link for link, who in self._links.items() if self.is_down(who)]:
                link.close()
        self.actor.notice(notice)

    async def _dial(self, link: Link, peer: Up) -> None:
        """Tries again while this process has no free descriptor, which is not the peer's fault."""
        name, _, endpoint = peer.address.partition("@")
        while not self.is_down(peer.who):
            try:
                if isinstance(link, TcpLink):
                    await link.dial(endpoint)
                else:
                    await link.attach(links.dial(name))
                return
            except OSError as error:
                await links.wait_out_shortage(error)

    def _make_task(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
    ) -> asyncio.Task[Any]:
        return asyncio.Task(Ticking(coroutine, self.tick), loop=loop, **options)

    async def _expect_down(self, peer: Up, cause: str, grace_s: float) -> None:
        await self.clock.sleep(grace_s)
        if not self.is_down(peer.who):
            # Only a restart brings both ends back to a state that they agree on.
            detail = f"its link with {self.who.name} broke: {cause}"
            self.tell_supervisor(Accuse(peer.who, "unreachable", detail))
            self.notify(Down(peer.who, peer.role, "unreachable", detail))

    async def _accept(self) -> None:
        while True:
            sock = await links.accept(self._mailbox)
            await self._greet(remote=False).attach(sock)

    async def _accept_remote(self, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: self._greet(remote=True), sock=sock)
        await server.serve_forever()

    def _link(
        self, remote: bool, inbox: Any, heard: Callable[[Any], None], lost: Callable[[str], None]
    ) -> Link:
        if remote and self._site is not None:
            return TcpLink(self._site, self.clock, inbox, heard, lost)
        return Link(inbox, heard, lost)

    def _greet(self, *, remote: bool) -> Link:
        """The first frame on a link says who is calling."""

        def greeted(who: Identity) -> None:
            if self.is_down(who):
                link.close()
                return
            self._links[link] = who
            receive = self.actor.receive
            link.expect(self.actor.inbox, lambda got: self._deliver(receive, got, who, link))

        def lost(cause: str) -> None:
            self._links.pop(link, None)  # the caller reports it

        link = self._link(remote, Identity, greeted, lost)
        return link

    def _deliver(self, handler: Callable[..., None], *args: object) -> None:
        self.tick()
        try:
            if self._workers:
                handler(*args)
            else:
                self.faults.begin_work()
                handler(*args)
                self.faults.trigger()
        except BaseException as error:
            self._crash(error)

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            self._crash(error)
