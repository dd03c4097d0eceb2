"""Actors with no model. A test calls a toy's methods through the supervisor's questions."""

import asyncio
import ctypes
import json
import os
import threading
import time
from pathlib import Path

import msgspec

from supervisor.ipc.messages import (
    Accuse,
    Census,
    Dependents,
    Implicate,
    Leaving,
    Load,
    Released,
    Stranded,
    Up,
)
from supervisor.runtime import context as contexts
from supervisor.runtime.actor import Actor, CannotStart


class Args(msgspec.Struct):
    folder: str
    # A method to call while starting, and its arguments.
    start: tuple = ()


class Ping(msgspec.Struct, tag=True):
    text: str


class Pong(msgspec.Struct, tag=True):
    text: str


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(round(seconds * 1e6))


class Toy(Actor):
    """Writes all that happens to it into a journal, which the toys of one tree share."""

    args_type = Args
    inbox = Ping
    faults = ("drop",)

    def __init__(self, context, args):
        super().__init__(context, args)
        self.args = args
        self.folder = Path(args.folder)
        self.peers = {}
        self.links = {}
        self.worker = None
        self.in_flight = 0

    def note(self, *words):
        who = self.context.who
        with (self.folder / "journal").open("a") as journal:
            journal.write(" ".join(map(str, (f"{who.name}#{who.incarnation}", *words))) + "\n")

    async def start(self):
        self.note("starting")
        if self.args.start:
            method, *arguments = self.args.start
            await getattr(self, method)(*arguments)
        if self.context.listener is not None:
            await asyncio.start_server(self._greet_client, sock=self.context.listener)
        self.note("started")

    def receive(self, message, sender, link):
        if message.text == "poison":
            raise KeyError("poisoned")
        if message.text == "toil":
            time.sleep(0.02)
        self.note("got", message.text, "from", f"{sender.name}#{sender.incarnation}")
        link.post(Pong(message.text))

    def notice(self, notice):
        if isinstance(notice, Census):
            return
        if isinstance(notice, Dependents):
            self.dependents = notice
            return
        who = notice.who
        if isinstance(notice, Up):
            self.peers[who.name] = notice
        elif isinstance(notice, Leaving):
            self.context.spawn(self._release(who))
        details = (getattr(notice, field, "") for field in ("reason", "subject"))
        self.note(type(notice).__name__, f"{who.name}#{who.incarnation}", *filter(None, details))

    def inheritance(self):
        return [self.context.lineage, self.context.promoted.is_set()]

    def wanted(self):
        return self.dependents

    def implicate(self, why):
        self.context.tell_supervisor(Implicate(why))

    def load(self):
        return Load(self.in_flight, counters={"toys": 1})

    def answer(self, topic):
        method, *arguments = json.loads(topic)
        result = getattr(self, method)(*arguments)
        return bool(self.context.spawn(result)) if asyncio.iscoroutine(result) else result

    async def drain(self):
        self.note("draining")
        await self.wait_for("drained")

    async def _release(self, who):
        await self.wait_for("released")
        self.context.tell_supervisor(Released(who))

    def _greet_client(self, reader, writer):
        writer.write(str(self.context.who.incarnation).encode())
        writer.close()

    # Ways to start.

    async def wait_for(self, file):
        while not (self.folder / file).exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def fail_if(self, file):
        if (self.folder / file).exists():
            raise RuntimeError(f"there is a file named {file}")

    async def refuse_if(self, file):
        if (self.folder / file).exists():
            raise CannotStart("the model is\nmissing")

    async def wait_when_restarted(self, file):
        if self.context.who.incarnation:
            await self.wait_for(file)

    def leave_an_orphan(self):
        return os.posix_spawnp("true", ["true"], {})

    # Work.

    async def work(self, job, seconds=0, phase=None, subject=""):
        self.worker = self.worker or self.context.worker("toil")
        phase = phase and getattr(self.context, phase)
        await self.worker.run(lambda: getattr(self, job)(seconds), phase, subject)
        self.note("finished", job)

    def sleep(self, seconds):
        time.sleep(seconds)

    def hog(self, seconds):
        hold_the_gil(seconds)

    def hog_for_ever(self, seconds):
        ctypes.PyDLL(None).sleep(3600)

    def plod(self, seconds):
        for _ in range(round(seconds / 0.02)):
            time.sleep(0.02)
            self.worker.tick("a small piece")

    def hang_in_layer(self, seconds):
        self.worker.tick("layer 17")
        self.note("hanging")
        threading.Event().wait()

    async def attend(self, breaks_with):
        worker = self.context.worker("toil")
        reporter = worker.collective_reporter(self.strand)

        def attend_for_ever():
            reporter.reach(1)
            self.note("attending")
            reporter.strand(breaks_with) if breaks_with else threading.Event().wait()

        await worker.run(attend_for_ever)

    def strand(self, cause):
        self.context.tell_supervisor(Stranded(cause))

    async def block_the_loop(self):
        threading.Event().wait()

    async def crowd_the_loop(self, seconds):
        """Many short steps that are all ready in one turn."""

        async def step():
            time.sleep(0.02)  # noqa: ASYNC251

        await asyncio.gather(*(step() for _ in range(round(seconds / 0.02))))
        self.note("finished the crowd")

    async def raise_error(self):
        raise ValueError("a toy\nbroke")

    async def exit(self, status):
        os._exit(status)

    # Peers.

    async def ping(self, name, text):
        if name not in self.links:
            self.links[name] = await self.context.connect(
                self.peers[name], Pong, lambda pong: self.note("echoed", pong.text)
            )
        self.links[name].post(Ping(text))

    async def flood(self, name, seconds):
        for text in ["toil"] * round(seconds / 0.02) + ["last"]:
            await self.ping(name, text)

    async def pester(self, name):
        while True:
            await self.ping(name, "again")
            await asyncio.sleep(0.02)

    def send_a_pong(self, name):
        self.links[name].post(Pong("which no mailbox accepts"))

    def cut(self, name):
        self.links[name].close("cut")

    def await_verdicts(self):
        """Never accuses a dead peer, which would overtake a starved supervisor's own verdict."""
        contexts._DOWN_GRACE_S = 300

    def accuse(self, name):
        self.context.tell_supervisor(Accuse(self.peers[name].who, "stalled", "lost requests"))

    # Questions.

    def set_load(self, in_flight):
        self.in_flight = in_flight

    def variable(self, name):
        return os.environ.get(name)


class Recorder(Toy):
    """Notes the moment that it is told to stop, which no actor is otherwise shown."""

    async def start(self):
        leave = os._exit
        os._exit = lambda status: (self.note("exit", status), leave(status))
        await super().start()
