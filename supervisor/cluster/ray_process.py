"""Ray's client. It has its own process because it blocks, and exits if it loses Ray's head node.

The client keeps one agent on each host. The agents are detached, so they survive its death.
"""

import contextlib
import importlib
import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time
from typing import Any

import msgspec

from supervisor.cluster.ray_client import (
    LABEL,
    AgentSpec,
    AgentSpecs,
    Node,
    Survey,
    Trouble,
    one_line,
)
from supervisor.ipc.tcp import split
from supervisor.process.auxiliary_main import BEAT_S, Owner

_CONNECT_S = 5.0
_LOOK_S = 0.5
# An AgentHolder outlives its agent by this much, so that `wait` can answer.
_LINGER_S = 1.0
# The least time between two starts of an agent, in case it is dismissed at once.
_SHORTEST_UPTIME_S = 5.0
# Ray would run the agent, and so every actor, at a low priority.
_RUNTIME = {"env_vars": {"RAY_worker_niceness": "0"}}


class AgentHolder:
    """A Ray actor that holds a host's cards, and lives for as long as that host's agent.

    Ray sends it by value, so it uses nothing of Vigil's, which the node may lack.
    """

    def __init__(self, invitation: dict[str, Any]) -> None:
        import ray

        invitation["site"]["ip"] = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        variables = dict(os.environ)
        if variables.get("OMP_NUM_THREADS") == "1":  # Ray set this because we reserve no CPU
            del variables["OMP_NUM_THREADS"]
        agent = subprocess.Popen(
            [sys.executable, "-P", "-m", "supervisor.cluster.agent", str(os.getpid())],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=variables,
        )
        self._last_line = ""
        self._ended = threading.Event()
        line = json.dumps(invitation).encode() + b"\n"
        threading.Thread(target=self._keep, args=(agent, line), daemon=True).start()

    def wait(self) -> str:
        self._ended.wait()
        return self._last_line

    def _keep(self, agent: "subprocess.Popen[bytes]", invitation: bytes) -> None:
        assert agent.stdin is not None and agent.stderr is not None
        # the agent's last line of output says why it exited
        with contextlib.suppress(BrokenPipeError), agent.stdin:
            agent.stdin.write(invitation)
        for line in agent.stderr:
            self._last_line = line.decode(errors="replace").strip() or self._last_line
            os.write(2, line)
        if (status := agent.wait()) < 0:
            self._last_line = f"its agent was killed by signal {-status}"
        self._ended.set()
        time.sleep(_LINGER_S)
        os._exit(0)


class _AgentKeeper:
    def __init__(self, supervisor: Owner) -> None:
        self._supervisor = supervisor
        self._sending = threading.Lock()

    def run(self, address: str) -> None:
        try:
            # Ray itself would go on trying for minutes.
            socket.create_connection(split(address), _CONNECT_S).close()
            self._ray: Any = importlib.import_module("ray")
            self._ray.init(address, namespace="vigil", log_to_driver=False)
            own, nodes = self._ray.get_runtime_context().get_node_id(), self._nodes()
        except Exception as error:
            self._tell(Trouble("", one_line(error)))
            threading.Event().wait()  # the supervisor replaces this process
            return
        labelled = [node for node in nodes if node.label is not None]
        self._tell(Survey(next(node for node in nodes if node.id == own), labelled))
        wanted = self._supervisor.receive(AgentSpecs)
        self._ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        self._holders = self._ray.remote(AgentHolder)
        # Keyed by node, not by label: a host may return long before Ray gives up its former node.
        keeping: dict[str, threading.Thread] = {}
        while True:
            keeping = {node: thread for node, thread in keeping.items() if thread.is_alive()}
            for node, agent_spec in itertools.product(self._nodes(), wanted.agents):
                fits = (
                    node.id == own if agent_spec.label is None else node.label == agent_spec.label
                )
                if fits and node.alive and node.id not in keeping:
                    args = f"{wanted.tree}-{node.id}", node, agent_spec
                    keeping[node.id] = threading.Thread(target=self._keep, args=args, daemon=True)
                    keeping[node.id].start()
            time.sleep(_LOOK_S)

    def _keep(self, name: str, node: Node, agent_spec: AgentSpec) -> None:
        """Starts an agent, and returns some time after it has ended."""
        ray, host, began = self._ray, agent_spec.invitation.site.host, time.monotonic()
        try:
            holder = self._holders.options(
                name=name,
                get_if_exists=True,
                lifetime="detached",
                label_selector={"ray.io/node-id": node.id},
                num_cpus=0,
                num_gpus=agent_spec.cards.get("GPU", 0),
                resources={
                    kind: count for kind, count in agent_spec.cards.items() if kind != "GPU"
                },
                runtime_env=_RUNTIME,
            ).remote(msgspec.to_builtins(agent_spec.invitation))
            self._tell(Trouble(host, ray.get(holder.wait.remote())))
        except Exception as error:
            lost = ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError
            gone = isinstance(error, lost) and not getattr(error, "actor_init_failed", False)
            self._tell(Trouble(host, one_line(error), node_lost=gone))
        time.sleep(max(1.5 * _LINGER_S, began + _SHORTEST_UPTIME_S - time.monotonic()))

    def _nodes(self) -> list[Node]:
        return [_node(each) for each in self._ray.nodes()]

    def _tell(self, message: Survey | Trouble) -> None:
        with self._sending:
            self._supervisor.send(message)


def _node(node: dict[str, Any]) -> Node:
    cards = {kind: int(node["Resources"].get(kind, 0)) for kind in ("GPU", "NPU")}
    label = node["Labels"].get(LABEL)
    return Node(node["NodeID"], label, node["NodeManagerAddress"], node["Alive"], cards)


def serve(supervisor: Owner) -> None:
    """Connects when the first message comes, answers with a Survey, and then follows AgentSpecs."""
    os.setsid()  # Ray acts on SIGTERM, which only the supervisor may handle
    with open(os.devnull, "w") as nowhere:
        for fd in (1, 2):
            os.dup2(nowhere.fileno(), fd)

    def beat() -> None:  # Ray's calls sleep for as long as its head is away
        while True:
            supervisor.beat()
            time.sleep(BEAT_S)

    threading.Thread(target=beat, daemon=True).start()
    supervisor.ready()
    supervisor.receive(None)
    _AgentKeeper(supervisor).run(supervisor.args(str))
