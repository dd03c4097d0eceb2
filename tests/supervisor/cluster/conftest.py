"""Toy actors on the hosts a, b and c. The test starts the agents itself, so no Ray is needed."""

import asyncio
import dataclasses
import os
import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

from bench.hosts.namespaces import Network
from supervisor.cluster.hosts import Hosts
from supervisor.cluster.messages import Invitation, Welcome
from supervisor.ipc.tcp import Site
from supervisor.process.module_path import with_our_modules
from supervisor.runtime.clock import AwakeClock
from supervisor.tree.spec import GroupSpec, Intensity, actors
from supervisor.tree.supervisor import Supervisor


class ToyProvision:
    def __init__(self, wanted=""):
        self.welcome = Welcome("tests.supervisor.cluster.provider:provide", wanted.encode())

    def adapt(self, spec, facts):
        environment = dataclasses.replace(spec.environment, variables=(("FACTS", facts.decode()),))
        return dataclasses.replace(spec, environment=environment)


class Cluster:
    def __init__(self, tree, network):
        self.tree, self.network = tree, network
        self.agents = {}

    def launch(self, *nodes, timeout_s=2.0, max_restarts=100, wanted="", own_agent=False):
        clock, root = AwakeClock(), GroupSpec("root", "one_for_one", nodes)
        names = {host for spec in actors(root) for host in spec.hosts} - {"a"}
        site = Site("a", self.network["a"].address, os.urandom(32), timeout_s)
        self.hosts = Hosts(clock, site, names | {"a"} if own_agent else names, ToyProvision(wanted))
        supervisor = Supervisor(root, self.hosts, clock, Intensity(max_restarts))
        supervisor.spawn(self.hosts.run(supervisor.events))
        self.tree.supervisor = supervisor
        self.tree.running = asyncio.create_task(supervisor.run())
        return sorted(names)

    async def start(self, *nodes, **options):
        for name in self.launch(*nodes, **options):
            self.start_agent(name)
        await self.tree.until(self.tree.supervisor.all_ready.is_set)

    def start_agent(self, name, env={}, **changes):  # noqa: B006
        host = self.network[name]
        site = replace(self.hosts.site, host=name, ip=host.address, **changes)
        command = [sys.executable, "-m", "supervisor.cluster.agent", str(os.getpid())]
        agent = host.start(command, stdin=subprocess.PIPE, env=with_our_modules(os.environ | env))
        with agent.stdin:
            agent.stdin.write(msgspec.json.encode(Invitation(site, self.hosts.endpoint)))
        self.agents[name] = agent
        return agent

    def host_of(self, name):
        return self.tree.latest[name].up.host


@pytest.fixture
async def cluster(request, tree):
    if obstacle := Network.obstacle():
        pytest.skip(obstacle)
    ipv6 = getattr(request, "param", "ipv4") == "ipv6"
    with Network("a", "b", "c", ipv6=ipv6) as network, network["a"].entered():
        yield Cluster(tree, network)
        await tree.close()
