"""The command that serves: runs the tree, the admin port and the download, until a signal."""

import asyncio
import logging
import platform
import signal
import socket
from functools import partial
from importlib import metadata
from pathlib import Path

from aiohttp import web

from actors.planning.download import ModelProvision, download, explain_crash, pin_weights
from actors.planning.scaling import Scaling
from actors.series import SERIES
from actors.topology import API, QUESTIONS, WEIGHTS
from conf.hosts import is_loopback
from conf.loader import ConfError, render
from conf.schema import Conf
from npu.config import hub
from npu.config.identity import fingerprint
from npu.config.spec import ModelSpec
from npu.platform import cards, errors
from supervisor import __version__
from supervisor.admin.auth import AdminAuth
from supervisor.admin.listeners import tls_context
from supervisor.admin.routes import make_app
from supervisor.admin.stand_in import stand_in
from supervisor.admin.status import Status
from supervisor.cluster.ray_client import RayClient
from supervisor.commands import startup_log
from supervisor.commands.admin_port import url_of
from supervisor.process.host import HostAgent
from supervisor.process.linux import STOP_SIGNALS, raise_file_limit
from supervisor.process.local_host import LocalHost
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry.background import in_background
from supervisor.telemetry.incidents import Incidents
from supervisor.tree.post_mortem import Devices
from supervisor.tree.reconfigure import Changes
from supervisor.tree.spec import Intensity, actors
from supervisor.tree.supervisor import Supervisor

log = logging.getLogger(__name__)

# After the drain, for the last errors to reach their clients.
_DRAIN_SLACK_S = 5.0
_PACKAGES = ("torch", "torch_npu", "triton", "transformers", "tokenizers", "llguidance", "ray")


async def serve(conf: Conf, model: ModelSpec, api: socket.socket, admin: socket.socket) -> None:
    """Returns after a signal. Raises GaveUp, ModelError, ConfError or CannotListen."""
    placement = RayClient(conf.cluster.ray_address) if conf.cluster.ray_address else None
    listed = [host for stage in conf.stages.values() for host in stage.hosts]
    own_host = await placement.connect(listed) if placement else None
    scaling = Scaling(conf, model, api, own_host)
    folder = Path(model.folder)
    raise_file_limit()
    api_tls = tls_context("api", conf.api.tls_cert, conf.api.tls_key)
    admin_tls = tls_context("admin", conf.admin.tls_cert, conf.admin.tls_key)
    incidents = _incidents(conf)
    clock, settings, name = AwakeClock(), conf.supervisor, conf.model.served_names[0]
    root = scaling.tree(scaling.counts)
    if placement is None:
        host: HostAgent = LocalHost(clock)
    else:
        if not hub.missing_weights(folder):  # a host that joins is compared with these weights
            await pin_weights(model, clock, settings.load_timeout_s)
        provision = ModelProvision(conf, model)
        host = placement.hosts(clock, actors(root), provision, settings.heartbeat_timeout_s)
    supervisor = Supervisor(
        root,
        host,
        clock,
        Intensity(settings.max_restarts, settings.restart_window_s, settings.give_up_after_s),
        restart_hung=settings.on_hang == "restart",
        devices=_Cards(host.name),
        incidents=incidents,
        explain_crash=partial(explain_crash, model),
    )
    changes = Changes(supervisor, scaling, settings.drain_s)
    # Beyond loopback the admin port has names that we cannot know, but it always has a key.
    guard = AdminAuth(
        conf.admin.key, is_loopback if is_loopback(conf.admin.host) else lambda _: True
    )

    def identity() -> dict[str, str | None]:
        return {"name": name, "revision": model.revision, "fingerprint": fingerprint(model)}

    app = make_app(
        supervisor, QUESTIONS, changes=changes, guard=guard, faults=conf.admin.faults, series=SERIES
    )
    app.add_routes((status := Status(supervisor, identity, "api")).routes())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    await web.SockSite(runner, admin, ssl_context=admin_tls).start()

    async def start() -> None:
        url, page = url_of(conf.api), url_of(conf.admin)
        log.info(
            "starting %d actors; %s/ shows how far they are", len(supervisor.registry.specs), page
        )
        for line in await in_background("describe", partial(startup_log.describe_model, model)):
            log.info("%s", line)
        if hub.missing_weights(folder):
            log.info("downloading the weights of %s; the API is up meanwhile", conf.model.name)
            await download(conf.model.name, folder, clock, settings.download_timeout_s)
        await pin_weights(model, clock, settings.load_timeout_s)
        log.info("%s", startup_log.describe_identity(model))
        supervisor.provide(WEIGHTS)
        await startup_log.show_progress(supervisor)
        startup_log.greet(name, url, page, keyed=bool(conf.api.keys))

    async def drain() -> None:
        log.info("draining; a second signal stops at once")
        await supervisor.drain(settings.drain_delay_s + settings.drain_s + _DRAIN_SLACK_S)
        supervisor.stop()

    signals = 0

    def on_signal(number: int) -> None:
        nonlocal signals
        status.announce_stop(f"It got {signal.Signals(number).name}")
        signals += 1
        if signals == 1:
            supervisor.spawn(drain())
        else:
            supervisor.stop(at_once=True)

    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    if placement is not None:
        supervisor.spawn(placement.run(supervisor.events))
    supervisor.spawn(start())
    supervisor.tasks.permanent("the API's stand-in", lambda: stand_in(supervisor, API, api_tls))
    supervisor.tasks.permanent("the status page's history", status.keep_history)
    try:
        await supervisor.run()
    except Exception as error:
        status.announce_stop(f"It gave up: {error}")
        raise
    finally:
        await runner.cleanup()


class _Cards(Devices):
    """Diagnoses this host's cards. The driver's tools and logs know nothing of other hosts."""

    def __init__(self, own_host: str) -> None:
        self._own_host = own_host

    def is_memory_fault(self, cause: str) -> bool:
        return errors.is_memory_fault(cause)

    def health(self, host: str, device: str) -> str:
        if host != self._own_host or device == "cpu":
            return f"{device} of {host}"
        return f"{device}, physical id {cards.physical_id(device)}; {cards.health_line(device)}"

    def log_tail(self, host: str, device: str, pid: int) -> str:
        return cards.log_tail(device, pid) if host == self._own_host and device != "cpu" else ""


def _incidents(conf: Conf) -> Incidents | None:
    if (folder := conf.log.incident_dir) is None:
        return None
    versions = [f"vigil {__version__}", f"python {platform.python_version()}", platform.platform()]
    for package in _PACKAGES:
        versions += [f"{package} {each.version}" for each in metadata.distributions(name=package)]
    common = {"conf.toml": render(conf), "versions.txt": "\n".join(versions) + "\n"}
    try:
        return Incidents(Path(folder).expanduser(), conf.log.max_incidents, common)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfError(f"cannot write to {folder} (log.incident_dir): {cause}") from None
