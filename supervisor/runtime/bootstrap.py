"""Runs an actor's process, from the fork to its exit."""

import asyncio
import faulthandler
import os
import pkgutil
import signal
import socket
import threading
import time
import traceback
from typing import NoReturn

import msgspec
import uvloop

from supervisor.ipc.link import Link
from supervisor.ipc.messages import (
    Answer,
    Ask,
    Baseline,
    Boot,
    Drain,
    Drained,
    Inject,
    Note,
    Promote,
    Ready,
    Sharers,
    Stop,
    ToActor,
)
from supervisor.ipc.tcp import Site
from supervisor.runtime import fault_injection
from supervisor.runtime.actor import Actor, CannotStart
from supervisor.runtime.context import Context
from supervisor.runtime.descriptors import DescriptorWatch
from supervisor.runtime.progress import ProgressPage
from supervisor.telemetry import logs

CRASHED = 1
REFUSED = 2
# Separates the cause of a crash from stacks that were dumped earlier and never read.
CAUSE_MARK = "\0"


class BootArgs(msgspec.Struct, frozen=True):
    """What a host tells a new process."""

    name: str
    site: Site | None


def main(
    boot_args: BootArgs,
    control: int,
    page: int,
    stacks_fd: int,
    log: int,
    output: int,
    listener: int = -1,
) -> NoReturn:
    child, name = _Child(stacks_fd, boot_args.site), boot_args.name
    try:
        faulthandler.enable(stacks_fd)
        faulthandler.register(signal.SIGUSR1, stacks_fd)
        logs.redirect(output)
        logs.configure(name, fd=log)
        lent = socket.socket(fileno=listener) if listener >= 0 else None
        uvloop.run(child.run(socket.socket(fileno=control), ProgressPage(page), lent))
    except BaseException as error:
        child.crash(error)
    os._exit(0)


class _Child:
    def __init__(self, stacks_fd: int, site: Site | None) -> None:
        self._stacks_fd = stacks_fd
        self._site = site

    def crash(self, error: BaseException) -> NoReturn:
        """Writes the cause and the traceback, and exits with no clean-up: the device may hang."""
        refused = isinstance(error, CannotStart)
        cause = str(error) if refused else f"{type(error).__name__}: {error}"
        report = CAUSE_MARK + " ".join(cause.split())[:1000] + "\n"
        if not refused:
            report += "".join(traceback.format_exception(error))
        os.write(self._stacks_fd, report.encode(errors="replace"))
        logs.flush()
        os._exit(REFUSED if refused else CRASHED)

    async def run(
        self, sock: socket.socket, page: ProgressPage, listener: socket.socket | None
    ) -> None:
        inbox: asyncio.Queue[Boot | ToActor] = asyncio.Queue()
        control = Link(Boot | ToActor, inbox.put_nowait, lambda cause: os._exit(CRASHED))
        await control.attach(sock)
        boot = await inbox.get()
        assert isinstance(boot, Boot)
        interval_s = boot.timeouts.heartbeat_interval_s
        threading.Thread(target=_beat, args=(page, interval_s), daemon=True).start()
        try:
            context = Context(boot, page, control, listener, self.crash, self._site)
            actor_type: type[Actor] = pkgutil.resolve_name(boot.entry)
            args = msgspec.msgpack.decode(boot.args, type=actor_type.args_type)
            context.actor = actor = actor_type(context, args)
            context.spawn(_serve(actor, page))
            while True:
                message = await inbox.get()
                assert not isinstance(message, Boot)
                _obey(actor, message)
        except BaseException as error:
            self.crash(error)


def _beat(page: ProgressPage, interval_s: float) -> None:
    """Beats on its own thread, so that a backlog on the event loop cannot delay a heartbeat."""
    while True:
        page.beat()
        time.sleep(interval_s)


async def _serve(actor: Actor, page: ProgressPage) -> None:
    context, timeouts = actor.context, actor.context.timeouts
    await actor.start()
    await context.stand_by()
    context.tell_supervisor(Ready(context.address, fault_injection.COMMON + actor.faults))
    loop_slot = page.slot(0)
    loop_slot.expect(timeouts.stall_timeout_s + timeouts.heartbeat_interval_s)
    reported, descriptors = None, DescriptorWatch()
    while True:
        loop_slot.tick("its event loop")
        if (load := actor.load()) != reported:
            context.tell_supervisor(reported := load)
        if shortage := descriptors.new_shortage(context.clock.now()):
            context.tell_supervisor(Note("descriptors_low", context.who.name, shortage))
        await asyncio.sleep(timeouts.heartbeat_interval_s)


async def _drain(actor: Actor) -> None:
    await actor.drain()
    actor.context.tell_supervisor(Drained())


async def _stop(actor: Actor, why: str) -> None:
    await actor.stop(why)
    logs.flush()
    os._exit(0)


def _obey(actor: Actor, message: ToActor) -> None:
    context = actor.context
    match message:
        case Stop(why):
            context.spawn(_stop(actor, why))
        case Promote():
            context.promoted.set()
        case Drain():
            context.spawn(_drain(actor))
        case Inject(kind, seed):
            context.faults.arm(kind, seed)
        case Sharers():
            context.sharers = message
        case Baseline():
            context.baselines.put_nowait(message)
        case Ask(ticket, topic):
            answer = msgspec.json.encode(actor.answer(topic))
            context.tell_supervisor(Answer(ticket, answer))
        case _:
            context.notify(message)
