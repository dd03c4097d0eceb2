"""The command that serves: runs the tree, the admin port and the download, until a signal."""

import asyncio
import logging
import signal
import socket
from functools import partial
from pathlib import Path

from aiohttp import web

from actors.planning.download import ModelProvision
from actors.planning.scaling import Scaling
from actors.series import SERIES
from actors.topology import QUESTIONS, WEIGHTS
from conf.hosts import is_loopback
from npu.config import hub
from supervisor.admin.auth import AdminAuth
from supervisor.admin.listeners import tls_context
from supervisor.admin.routes import make_app
from supervisor.admin.status import Status
from supervisor.cluster.ray_client import RayClient
from supervisor.commands import startup_log
from supervisor.commands.admin_port import url_of
from supervisor.commands.reloading.generations import Generations
from supervisor.commands.reloading.release import CommandLine, Release
from supervisor.commands.reloading.reloader import Reloader
from supervisor.process.host import HostAgent
from supervisor.process.linux import STOP_SIGNALS, raise_file_limit
from supervisor.process.local_host import LocalHost
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry.background import in_background
from supervisor.tree.spec import actors

log = logging.getLogger(__name__)


async def serve(
    release: Release, command_line: CommandLine, api: socket.socket, admin: socket.socket
) -> None:
    """Returns after a signal. Raises GaveUp, ModelError, ConfError or CannotListen."""
    conf, model = release.conf, release.model
    placement = RayClient(conf.cluster.ray_address) if conf.cluster.ray_address else None
    listed = [host for stage in conf.stages.values() for host in stage.hosts]
    own_host = await placement.connect(listed) if placement else None
    scaling = Scaling(conf, model, api, own_host)
    folder, clock = Path(model.folder), AwakeClock()
    raise_file_limit()
    admin_tls = tls_context("admin", conf.admin.tls_cert, conf.admin.tls_key)
    if placement is None:
        host: HostAgent = LocalHost(clock)
    else:
        if not hub.missing_weights(folder):  # a host that joins is compared with these weights
            await release.pin(clock)
        specs, timeout_s = actors(scaling.tree(scaling.counts)), conf.supervisor.heartbeat_timeout_s
        host = placement.hosts(clock, specs, ModelProvision(conf, model), timeout_s)
    generations = Generations(release, scaling, host, clock, api, own_host)
    reloader, tasks = Reloader(generations, command_line), generations.tasks
    # Beyond loopback the admin port has names that we cannot know, but it always has a key.
    guard = AdminAuth(
        conf.admin.key, is_loopback if is_loopback(conf.admin.host) else lambda _: True
    )
    app = make_app(reloader, QUESTIONS, guard=guard, faults=conf.admin.faults, series=SERIES)
    status = Status(reloader, lambda: generations.current.release.identity(), "api")
    app.add_routes(status.routes())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    await web.SockSite(runner, admin, ssl_context=admin_tls).start()

    async def start() -> None:
        first, url, page = generations.current, url_of(conf.api), url_of(conf.admin)
        log.info("starting %d actors; %s/ shows how far they are", len(first.registry.specs), page)
        for line in await in_background("describe", partial(startup_log.describe_model, model)):
            log.info("%s", line)
        if hub.missing_weights(folder):
            log.info("downloading the weights of %s; the API is up meanwhile", conf.model.name)
        await release.pin(clock)
        log.info("%s", startup_log.describe_identity(model))
        first.provide(WEIGHTS)
        await startup_log.show_progress(first)
        startup_log.greet(conf.model.served_names[0], url, page, keyed=bool(conf.api.keys))

    signals = 0

    def on_signal(number: int) -> None:
        nonlocal signals
        status.announce_stop(f"It got {signal.Signals(number).name}")
        signals += 1
        if signals == 1:
            log.info("draining; a second signal stops at once")
            tasks.vital(generations.drain())
        else:
            generations.stop(at_once=True)

    def on_hang_up() -> None:
        log.info("got SIGHUP, which asks for a reload")
        reloader.queue()

    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, on_hang_up)
    if placement is not None:
        tasks.vital(placement.run(generations.events))
    generations.current.spawn(start())
    tasks.permanent("the status page's history", status.keep_history)
    try:
        await generations.run()
    except Exception as error:
        status.announce_stop(f"It gave up: {error}")
        raise
    finally:
        await runner.cleanup()
