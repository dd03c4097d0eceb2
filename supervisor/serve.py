"""The command that serves: runs the tree, the admin port and the download, until a signal."""

import asyncio
import logging
import socket
import threading
from pathlib import Path

from aiohttp import web

from actors.topology import QUESTIONS, WEIGHTS
from conf.schema import Conf
from npu import hub
from npu.spec import ModelError
from supervisor.admin.routes import make_app
from supervisor.background import in_background
from supervisor.clock import AwakeClock
from supervisor.fork_server import STOP_SIGNALS
from supervisor.linux import raise_file_limit
from supervisor.listeners import url
from supervisor.local_host import LocalHost
from supervisor.spec import GroupSpec, Intensity
from supervisor.tree import Supervisor

log = logging.getLogger(__name__)

# After the drain, for the last errors to reach their clients.
_DRAIN_SLACK_S = 5.0


async def serve(conf: Conf, folder: Path, root: GroupSpec, admin: socket.socket) -> None:
    """Returns after a signal. Raises GaveUp, or ModelError if the weights cannot be had."""
    raise_file_limit()
    clock, settings = AwakeClock(), conf.supervisor
    supervisor = Supervisor(
        root,
        LocalHost(clock),
        clock,
        Intensity(settings.max_restarts, settings.restart_window_s),
        restart_hung=settings.on_hang == "restart",
    )
    app = make_app(supervisor, QUESTIONS, faults=conf.admin.faults)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    await web.SockSite(runner, admin).start()

    async def start() -> None:
        if hub.missing_weights(folder):
            await _download(conf, folder, clock)
        supervisor.provide(WEIGHTS)
        await supervisor.all_ready.wait()
        api, admin = url(conf.api.host, conf.api.port), url(conf.admin.host, conf.admin.port)
        log.info("serving %s at %s/v1; admin at %s/admin/actors", conf.model.name, api, admin)

    async def drain() -> None:
        log.info("draining; a second signal stops at once")
        await supervisor.drain(settings.drain_delay_s + settings.drain_s + _DRAIN_SLACK_S)
        supervisor.stop()

    signals = 0

    def on_signal() -> None:
        nonlocal signals
        signals += 1
        if signals == 1:
            supervisor.spawn(drain())
        else:
            supervisor.stop(at_once=True)

    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    supervisor.spawn(start())
    try:
        await supervisor.run()
    finally:
        await runner.cleanup()


async def _download(conf: Conf, folder: Path, clock: AwakeClock) -> None:
    name, allowance_s = conf.model.name, conf.supervisor.download_timeout_s
    log.info("downloading the weights of %s; the API is up meanwhile", name)
    moved = threading.Event()
    download = in_background("download", lambda: hub.fetch_weights(name, folder, moved.set))
    moved_at = clock.now()
    try:
        while not download.done():
            await asyncio.wait([download], timeout=0.25)
            if moved.is_set():
                moved.clear()
                moved_at = clock.now()
            elif clock.now() - moved_at > allowance_s:
                raise ModelError(
                    f"the download of {name} made no progress for {allowance_s:g} s "
                    "(supervisor.download_timeout_s)"
                )
        download.result()
    finally:
        download.cancel()
