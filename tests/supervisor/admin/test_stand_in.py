import asyncio
import socket
import ssl
from signal import SIGKILL

import aiohttp
import pytest

from supervisor.admin.listeners import tls_context
from supervisor.admin.stand_in import stand_in
from supervisor.tree import restart_policy
from tests.certificates import certificate


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_failed_actors_port_answers_with_the_reason_until_a_successor_serves(
    tree, monkeypatch, tmp_path, scheme
):
    tls, trust = None, True
    if scheme == "https":
        cert, key = certificate(tmp_path)
        tls, trust = tls_context("api", cert, key), ssl.create_default_context(cafile=cert)
    monkeypatch.setattr(restart_policy, "FIRST_BACKOFF_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        toy = tree.toy("a", "refuse_if", "missing", listener=listener, vital=True)
        await tree.start(toy, give_up_after_s=600)
        tree.supervisor.spawn(stand_in(tree.supervisor, "a", lambda: tls))
        tree.touch("missing")
        tree.signal("a", SIGKILL)
        await tree.noted("a#1 starting")

        url = f"{scheme}://{host}:{port}/v1/x"
        async with aiohttp.request("POST", url, data=b"{}", ssl=trust) as response:
            error = (await response.json())["error"]
        assert (response.status, response.headers["Retry-After"]) == (503, "5")
        assert error["message"] == "a cannot start: the model is missing"

        (tree.folder / "missing").unlink()
        await tree.until(lambda: tree.supervisor.state("a") == "ready")
        await tree.call("a", "set_load", 0)
        reader, writer = await asyncio.open_connection(host, port)
        assert int(await asyncio.wait_for(reader.read(), 60)) == tree.incarnations()["a"]
        writer.close()
