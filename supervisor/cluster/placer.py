"""Ray's client, in a process of its own: it blocks, and it exits when it loses the cluster's head.

`python -m` runs it. It keeps one agent on each host. They are detached, so its death costs none.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Any

import msgspec

from supervisor.cluster.placement import LABEL, Node, Order, Orders, Survey, Trouble, one_line
from supervisor.fork_server import STOP_SIGNALS
from supervisor.linux import die_with_parent, set_title
from supervisor.tcp import split

_CONNECT_S = 5.0
_PLACE_AGAIN_S = 2.0
# Ray would run the agent, and so every actor, at a low priority.
_RUNTIME = {"env_vars": {"RAY_worker_niceness": "0"}}


class Keeper:
    """A Ray actor that holds a host's cards, and lives for as long as that host's agent.

    Ray sends it by value, so it uses nothing of Vigil's, which the node may lack.
    """

    def __init__(self, invitation: dict[str, Any]) -> None:
        import ray

        invitation["site"]["ip"] = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        variables = dict(os.environ)
        if variables.get("OMP_NUM_THREADS") == "1":  # Ray's doing, since we reserve no CPU
            del variables["OMP_NUM_THREADS"]
        agent = subprocess.Popen(
            [sys.executable, "-P", "-m", "supervisor.cluster.agent", str(os.getpid())],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=variables,
        )
        self._last_words = ""
        self._ended = threading.Event()
        line = json.dumps(invitation).encode() + b"\n"
        threading.Thread(target=self._keep, args=(agent, line), daemon=True).start()

    def wait(self) -> str:
        self._ended.wait()
        return self._last_words

    def _keep(self, agent: "subprocess.Popen[bytes]", invitation: bytes) -> None:
        assert agent.stdin is not None and agent.stderr is not None
        with contextlib.suppress(BrokenPipeError), agent.stdin:  # its last words say why
            agent.stdin.write(invitation)
        for line in agent.stderr:
            self._last_words = line.decode(errors="replace").strip() or self._last_words
            os.write(2, line)
        if (status := agent.wait()) < 0:
            self._last_words = f"killed by signal {-status}"
        self._ended.set()
        time.sleep(1)  # for `wait` to answer
        os._exit(0)


def main(supervisor: socket.socket, address: str) -> None:
    def tell(message: Survey | Trouble) -> None:
        supervisor.send(msgspec.msgpack.encode(message))

    try:
        # Ray itself would go on trying for minutes.
        socket.create_connection(split(address), _CONNECT_S).close()
        import ray

        ray.init(address, namespace="vigil", log_to_driver=False)
        own = ray.get_runtime_context().get_node_id()
        nodes = [_node(each) for each in ray.nodes()]  # type: ignore[no-untyped-call]
    except Exception as error:
        tell(Trouble("", one_line(error)))
        return
    labelled = [node for node in nodes if node.label is not None]
    tell(Survey(next(node for node in nodes if node.id == own), labelled))
    orders = msgspec.msgpack.decode(supervisor.recv(1 << 20), type=Orders)

    def keep(order: Order) -> None:
        options = {
            "name": f"{orders.tree}-{order.invitation.site.host}",
            "get_if_exists": True,
            "lifetime": "detached",
            "label_selector": order.labels,
            "num_cpus": 0,
            "num_gpus": order.cards.get("GPU", 0),
            "resources": {kind: count for kind, count in order.cards.items() if kind != "GPU"},
            "runtime_env": _RUNTIME,
        }
        while True:
            try:
                keeper = keepers.options(**options).remote(msgspec.to_builtins(order.invitation))
                trouble = f"its agent ended: {ray.get(keeper.wait.remote())}"
                tell(Trouble(order.invitation.site.host, trouble))
            except Exception as error:
                gone = isinstance(error, ray.exceptions.RayActorError)
                gone = gone and not getattr(error, "actor_init_failed", False)
                tell(Trouble(order.invitation.site.host, one_line(error), node_lost=gone))
            time.sleep(_PLACE_AGAIN_S)

    keepers: Any = ray.remote(Keeper)
    for order in orders.orders:
        threading.Thread(target=keep, args=(order,), daemon=True).start()
    supervisor.recv(1)


def _node(node: dict[str, Any]) -> Node:
    cards = {kind: int(node["Resources"].get(kind, 0)) for kind in ("GPU", "NPU")}
    label = node["Labels"].get(LABEL)
    return Node(node["NodeID"], label, node["NodeManagerAddress"], node["Alive"], cards)


if __name__ == "__main__":
    die_with_parent(int(sys.argv[1]))
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    set_title("ray client")
    main(socket.socket(fileno=int(sys.argv[2])), sys.argv[3])
    os._exit(0)
