"""What it costs one supervisor to watch many actors, at the default heartbeat.

Each toy works in steps, ticks its progress, and reports a new load at every heartbeat. One of them
takes the census, as the API does. The exit status is 1 after a false verdict, or over the bound.
"""

import argparse
import asyncio
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import msgspec
import uvloop
from msgspec.structs import replace

from bench.load import positive
from supervisor.cluster.hosts import Hosts
from supervisor.cluster.messages import Invitation, Welcome
from supervisor.drill.machine import describe_cpu
from supervisor.ipc.tcp import Site
from supervisor.process.linux import raise_file_limit
from supervisor.process.module_path import with_our_modules
from supervisor.runtime.clock import AwakeClock
from supervisor.tree.spec import ActorSpec, Environment, GroupSpec, Intensity, Timeouts
from supervisor.tree.supervisor import Supervisor

BOUND_CORES = 0.25
_TOY = "bench.hosts.toy"


@dataclass(frozen=True)
class Reading:
    cores: float
    verdicts: list[str]
    longest_heartbeat_gap_s: float


class _NoProvision:
    welcome = Welcome()

    def adapt(self, spec: ActorSpec, facts: bytes) -> ActorSpec:
        return spec


async def measure(count: int, agents: int, seconds: float) -> Reading:
    """With `agents`, the actors are spread over that many agents, which connect over loopback."""
    raise_file_limit()
    clock, names = AwakeClock(), [f"host-{index}" for index in range(agents)]
    site = Site("own", "127.0.0.1", secrets.token_bytes(32), Timeouts().heartbeat_timeout_s)
    hosts = Hosts(clock, site, names, _NoProvision())
    toys = tuple(
        ActorSpec(
            f"toy-{index}",
            f"{_TOY}:Toy",
            hosts=(names[index % agents],) if agents else (),
            environment=Environment((_TOY,)),
            dispatches=index == 0,
        )
        for index in range(count)
    )
    supervisor = Supervisor(GroupSpec("root", "one_for_one", toys), hosts, clock, Intensity())
    supervisor.spawn(hosts.run(supervisor.events))
    with ExitStack() as stack:
        for name in names:
            _start_agent(stack, Invitation(replace(site, host=name), hosts.endpoint))
        running = asyncio.create_task(supervisor.run())
        try:
            await asyncio.wait_for(supervisor.all_ready.wait(), 300)
            cpu_s, began = time.process_time(), time.monotonic()
            await asyncio.sleep(seconds)
            return Reading(
                (time.process_time() - cpu_s) / (time.monotonic() - began),
                [f"{name}: {last.detail}" for name, last in supervisor.last_exits.items()],
                max(
                    incarnation.watchdog.longest_heartbeat_gap_s
                    for incarnation in supervisor.registry.everyone()
                ),
            )
        finally:
            supervisor.stop(at_once=True)
            await running


def _start_agent(stack: ExitStack, invitation: Invitation) -> None:
    command = [sys.executable, "-P", "-m", "supervisor.cluster.agent", str(os.getpid())]
    agent = subprocess.Popen(command, stdin=subprocess.PIPE, env=with_our_modules(os.environ))
    stack.enter_context(agent)
    stack.callback(agent.kill)
    assert agent.stdin is not None
    with agent.stdin:
        agent.stdin.write(msgspec.json.encode(invitation))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.supervision", description=__doc__)
    parser.add_argument("--actors", type=positive, default=200, help="default: %(default)s")
    parser.add_argument("--agents", type=positive, default=0, help="host agents to run them under")
    parser.add_argument("--seconds", type=positive, default=30, help="default: %(default)s")
    flags = parser.parse_args(argv)
    reading = uvloop.run(measure(flags.actors, flags.agents, flags.seconds))
    print(
        f"{flags.actors} actors, {flags.agents} agents, {flags.seconds} s: the supervisor used "
        f"{reading.cores:.3f} of a core (bound {BOUND_CORES}); {len(reading.verdicts)} verdicts; "
        f"longest heartbeat gap {reading.longest_heartbeat_gap_s:.2f} s",
        *reading.verdicts,
        describe_cpu(),
        sep="\n",
    )
    return int(bool(reading.verdicts) or reading.cores >= BOUND_CORES)


if __name__ == "__main__":
    sys.exit(main())
