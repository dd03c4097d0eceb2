"""Requests to send, and conditions to wait for."""

import asyncio
import base64
import io
import itertools
import os
import time
from pathlib import Path

import openai
from PIL import Image, ImageDraw

from supervisor.drill.client import stream_chat

DEADLINE_S = 120
_unique = itertools.count()


def client_of(server, **options):
    defaults = {"api_key": "none", "max_retries": 0, "timeout": DEADLINE_S}
    return openai.OpenAI(base_url=f"{server.url}/v1", **defaults | options)


def picture(words=None, size=(320, 160)):
    """A PNG of some words; by default, of words that no other has."""
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((20, 40), words or f"No. {next(_unique)}", "black", font_size=56)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def user(text, *images):
    urls = [f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if urls else text}


def chat(text=None, *images, tokens=4, **fields):
    """A greedy request for exactly `tokens` tokens; by default, one that no cache has seen."""
    message = user(text or f"{next(_unique)} is the number. Say more about it.", *images)
    fixed = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return {"messages": [message], **fixed, **fields}


def endless(*images):
    return chat(None, *images, tokens=None)


def send(session, server, body):
    """A task whose result is the request's Outcome."""
    return asyncio.create_task(stream_chat(session, server.url, body, DEADLINE_S))


async def succeeds(session, server, body=None):
    outcome = await send(session, server, body or chat())
    assert outcome.error is None, outcome.error_message
    return outcome


async def until(condition):
    """Returns its first true value. It runs on a thread, since it may call the server."""
    deadline = time.monotonic() + DEADLINE_S
    while not (value := await asyncio.to_thread(condition)):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.02)
    return value


def requests(server):
    return server.admin("/admin/requests")["requests"]


async def waiting_for(server, what, count=1):
    await until(lambda: sum(each["waiting_for"] == what for each in requests(server)) >= count)


async def decoding(server, count=1):
    """Waits for second tokens, since the first may be prefill's.

    A successor that is struck before it has completed a step takes its keeper with it.
    """
    await until(lambda: sum(each["generated_tokens"] > 1 for each in requests(server)) >= count)


def inject(server, actor, kind):
    """Returns once the fault has been sent to the actor."""
    server.admin(f"/admin/actors/{actor}/fault", {"kind": kind})


def restarts(server):
    return {name: actor["restarts"] for name, actor in server.actors().items()}


async def healed(server, before, *victims):
    """Waits until the tree is whole, and checks that the victims alone were restarted."""
    expected = {name: count + victims.count(name) for name, count in before.items()}
    await until(lambda: all(restarts(server)[name] >= expected[name] for name in victims))
    await asyncio.to_thread(server.wait_ready)
    assert restarts(server) == expected


async def idle(server):
    """Waits until no request, lease or KV block is held anywhere."""

    def nothing_is_held():
        store, actors = server.admin("/admin/transfer"), server.actors().values()
        held = [store["leases"], store["leased_bytes"], len(requests(server))]
        held += [each["in_flight"] + each["counters"].get("kv_blocks_used", 0) for each in actors]
        return not any(held)

    await until(nothing_is_held)


def counter(server, actor, name):
    return server.actors()[actor]["counters"].get(name, 0)


def settled_counter(server, actor, name):
    """Counters arrive with heartbeats, so the work that has just ended needs two more to show."""
    time.sleep(0.6)
    return counter(server, actor, name)


def processes(server):
    """The live processes of the server's session, whoever their parent is by now."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):  # a glob raises if any process ends
        try:
            stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
        except (FileNotFoundError, ProcessLookupError):
            continue
        state, _, _, session = stat.rpartition(")")[2].split()[:4]
        if int(session) == server.process.pid and state != "Z":
            found.append(int(pid))
    return found
