"""Values that are each valid, and impossible together."""

from collections.abc import Iterator

from conf.hosts import is_loopback, overlap
from conf.schema import Conf, EngineStageConf


def conflicts(conf: Conf) -> Iterator[str]:
    """Yields one line for the operator about each conflict."""
    for check in (_heartbeats, _listeners, _cards, _standbys, _speculation, _hosts, _store_access):
        yield from check(conf)


def _heartbeats(conf: Conf) -> Iterator[str]:
    interval_s = conf.supervisor.heartbeat_interval_s
    timeouts = {name: stage.heartbeat_timeout_s for name, stage in conf.stages.items()}
    for table, timeout_s in {"supervisor": conf.supervisor.heartbeat_timeout_s, **timeouts}.items():
        if timeout_s is not None and timeout_s <= interval_s:
            yield (
                f"{table}.heartbeat_timeout_s ({timeout_s:g}) must be above "
                f"supervisor.heartbeat_interval_s ({interval_s:g}), "
                "or a healthy actor would be declared hung"
            )


def _listeners(conf: Conf) -> Iterator[str]:
    api, admin = conf.api, conf.admin
    if api.port == admin.port and overlap(api.host, admin.host):
        yield f"api.port and admin.port are both {api.port}; they must differ"
    if admin.key is None and not is_loopback(admin.host):
        yield (
            f"admin.host is {admin.host!r}, where others could stop the server; "
            "set admin.key or VIGIL_ADMIN_KEY, or use a loopback address"
        )
    for table, listener in (("api", api), ("admin", admin)):
        if listener.tls_key and not listener.tls_cert:
            yield f"{table}.tls_key is set, but {table}.tls_cert is not"


def _standbys(conf: Conf) -> Iterator[str]:
    for name, stage in conf.stages.items():
        if stage.standby and not conf.memory.keeper:
            yield f"{name}.standby needs memory.keeper, since a standby maps the keeper's memory"


def _speculation(conf: Conf) -> Iterator[str]:
    if conf.speculation.method == "draft" and conf.speculation.model is None:
        yield 'speculation.method is "draft", so speculation.model must name the draft model'


def _cards(conf: Conf) -> Iterator[str]:
    for name, stage in conf.stages.items():
        ranks = stage.tensor_parallel if isinstance(stage, EngineStageConf) else 1
        if stage.devices and len(stage.devices) < stage.replicas:
            yield (
                f"{name}.devices has cards for {len(stage.devices)} of the "
                f"{stage.replicas} replicas in {name}.replicas"
            )
        for cards in stage.devices:
            if len(cards) != ranks or len(set(cards)) != ranks:
                needs = f"{ranks} different cards, by {name}.tensor_parallel"
                needs = needs if ranks > 1 else "one card"
                yield f"{name}.devices gives a replica {cards}, and it needs {needs}"


def _hosts(conf: Conf) -> Iterator[str]:
    backend, address = conf.transfer.backend, conf.transfer.address
    if backend != "shm" and address is None:
        yield f'transfer.backend is "{backend}", so transfer.address must give its host:port'
    if backend == "shm" and address is not None:
        yield 'transfer.address is set, so transfer.backend must be "valkey" or "datasystem"'
    for name, stage in conf.stages.items():
        if stage.hosts and conf.cluster.ray_address is None:
            yield f"{name}.hosts is set, so cluster.ray_address must name a running Ray cluster"
        if stage.hosts and backend == "shm":
            yield (
                f"{name}.hosts is set, and shared memory does not reach another host; "
                'set transfer.backend to "valkey" or "datasystem"'
            )


def _store_access(conf: Conf) -> Iterator[str]:
    transfer = conf.transfer
    files = [key for key in ("tls_ca", "tls_cert", "tls_key") if getattr(transfer, key)]
    if files and not transfer.tls:
        yield f"transfer.{files[0]} is set, so transfer.tls must be true"
    if transfer.tls_key and not transfer.tls_cert:
        yield "transfer.tls_key is set, but transfer.tls_cert is not"
    if transfer.username and not transfer.password:
        yield "transfer.username is set, so set transfer.password or VIGIL_TRANSFER_PASSWORD"
    # These keys are harmless with shared memory, and a shell may set the variable for another tree.
    if transfer.backend == "datasystem" and (transfer.password or transfer.tls):
        yield (
            "the data system is used with no password and no TLS; unset transfer.password, "
            "VIGIL_TRANSFER_PASSWORD and transfer.tls"
        )
