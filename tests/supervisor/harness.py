"""A real supervisor in the test's own process, over toy actors in theirs."""

import asyncio
import json
import os
import time
from contextlib import suppress
from pathlib import Path

from supervisor.ipc.messages import Ask
from supervisor.process.local_host import LocalHost
from supervisor.runtime.clock import AwakeClock
from supervisor.tree.spec import ActorSpec, Environment, GroupSpec, Intensity, Timeouts
from supervisor.tree.supervisor import GaveUp, Supervisor
from tests.supervisor.toys import Args

DEADLINE_S = 60
PATIENT = Timeouts(0.05, 300, 300, 300, 300, 300)
TOYS = Environment(preload=("tests.supervisor.toys",))


async def until(condition, explain=lambda: ""):
    deadline = time.monotonic() + DEADLINE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition never held\n{explain()}"
        await asyncio.sleep(0.005)
    return result


def children():
    """The ids of this process's children, zombies too."""
    found = set()
    # Not a glob for the file, which raises ProcessLookupError if any process ends meanwhile.
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            stat = Path(f"/proc/{pid}/stat").read_bytes()
            if int(stat.rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(pid))
    return found


class Tree:
    def __init__(self, folder):
        self.folder = folder
        self.running = None
        self._strangers = children()
        (folder / "journal").touch()

    @property
    def latest(self):
        """The latest incarnation of each name."""
        return {each.who.name: each for each in self.supervisor.registry.everyone()}

    def toy(self, name, *start, entry="Toy", **options):
        options = {"timeouts": PATIENT, "environment": TOYS, **options}
        args = Args(str(self.folder), start)
        return ActorSpec(name, f"tests.supervisor.toys:{entry}", args, **options)

    def launch(
        self, *nodes, strategy="one_for_one", max_restarts=100, give_up_after_s=0, **options
    ):
        clock, root = AwakeClock(), GroupSpec("root", strategy, nodes)
        intensity = Intensity(max_restarts, give_up_after_s=give_up_after_s)
        self.supervisor = Supervisor(root, LocalHost(clock), clock, intensity, **options)
        self.running = asyncio.create_task(self.supervisor.run())

    async def start(self, *nodes, **options):
        self.launch(*nodes, **options)
        await self.until(self.supervisor.all_ready.is_set)

    async def ended(self):
        await asyncio.wait_for(asyncio.shield(self.running), DEADLINE_S)

    async def close(self):
        if self.running is not None:
            self.supervisor.stop(at_once=True)
            with suppress(GaveUp):
                await self.ended()

    async def until(self, condition):
        return await until(condition, lambda: f"{self.journal()}\n{self.supervisor.events.latest}")

    async def ready(self, name, incarnation=0):
        def is_ready():
            current = self.latest.get(name)
            return current and current.who.incarnation == incarnation and current.serving

        await self.until(is_ready)

    async def noted(self, line):
        await self.until(lambda: line in self.journal())

    async def call(self, name, *call):
        return json.loads(await self.latest[name].ask(json.dumps(call), DEADLINE_S))

    def cast(self, name, *call):
        """A call whose answer may never come."""
        self.latest[name].tell(Ask(-1, json.dumps(call)))

    async def event(self, kind, name):
        return (await self.until(lambda: self.events(kind, name)))[0]

    def events(self, kind, name=None):
        latest = self.supervisor.events.latest
        return [each for each in latest if each.event == kind and name in (None, each.actor)]

    def journal(self, prefix=""):
        lines = (self.folder / "journal").read_text().splitlines()
        return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]

    def touch(self, file):
        (self.folder / file).touch()

    def pid(self, name):
        return self.latest[name].process.pid

    def signal(self, name, number):
        os.kill(self.pid(name), number)

    def incarnations(self):
        return {name: incarnation.who.incarnation for name, incarnation in self.latest.items()}

    def processes(self):
        return children() - self._strangers

    def fork_servers(self):
        statuses = (status for _, status in self.supervisor.auxiliaries.by_host())
        return [each.pid for each in statuses if each.owner == "supervisor" and each.pid]
