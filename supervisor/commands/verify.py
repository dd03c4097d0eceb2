"""Sends the same requests to two servers, and compares prompt token counts and greedy answers."""

import argparse
import asyncio
import json
import os
import re
import sys
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from conf.loader import variable_for
from supervisor.commands.request_file import BadFile, Body, read_requests

T = TypeVar("T")

_DEFAULT_TOKENS = 64
_CONTEXT_CHARS = 30
_THINK_TAG = re.compile(r"\n*</?think>\n*")
# The fields that would make an answer random, or change its shape.
_DROPPED = ("stream_options", "best_of", "top_k", "top_p", "min_p", "logprobs", "top_logprobs")


class _Function(Struct):
    name: str
    arguments: str


class _Call(Struct):
    function: _Function


class _Message(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None

    @property
    def text(self) -> str:
        """The reasoning and the answer, whether or not the server has set them apart."""
        reasoning, content = self.reasoning or self.reasoning_content, self.content or ""
        whole = f"<think>{reasoning}</think>{content}" if reasoning else content
        return _THINK_TAG.sub("", whole)


class _Choice(Struct):
    text: str | None = None
    message: _Message = msgspec.field(default_factory=_Message)

    @property
    def answer(self) -> str:
        calls = (call.function for call in self.message.tool_calls or ())
        spelled = "".join(f"{call.name}({_canonical(call.arguments)})" for call in calls)
        return (self.text or self.message.text) + spelled


class _Usage(Struct):
    prompt_tokens: int


class _Reply(Struct):
    choices: list[_Choice]
    usage: _Usage


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


class _Failed(Exception):
    pass


class _Server:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None) -> None:
        self._session = session
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._models: list[str] = []

    async def meet(self) -> None:
        self._models = [model.id for model in (await self._call("models", _Models)).data]
        if not self._models:
            raise _Failed(f"{self._url} serves no model")

    async def answer(self, body: Body) -> _Reply:
        model = body["model"] if body.get("model") in self._models else self._models[0]
        route = "chat/completions" if "messages" in body else "completions"
        return await self._call(route, _Reply, {**body, "model": model})

    async def _call(self, route: str, kind: type[T], body: Body | None = None) -> T:
        url, method = f"{self._url}/v1/{route}", "POST" if body else "GET"
        try:
            async with self._session.request(method, url, json=body, headers=self._headers) as got:
                data = await got.read()
            if got.status != 200:
                raise _Failed(f"{url} gave {got.status}: {data.decode(errors='replace')[:300]!r}")
            return msgspec.json.decode(data, type=kind)
        except TimeoutError:
            raise _Failed(f"{url} did not answer within --timeout") from None
        except msgspec.DecodeError as error:
            raise _Failed(f"{url} did not answer in OpenAI's format: {error}") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise _Failed(f"{url} cannot be reached: {error}") from None


def main(argv: list[str]) -> int:
    """0 if every request agrees, 1 if one does not, and 2 if none could be sent."""
    parser = _parser()
    flags = parser.parse_args(argv)
    if len(flags.api_key) > 2:
        parser.error("--api-key is given once for both servers, or once for each")
    try:
        return asyncio.run(_verify(flags, read_requests(flags.requests)))
    except (BadFile, _Failed) as error:
        print(f"vigil: {error}", file=sys.stderr)
        return 2


async def _verify(flags: argparse.Namespace, requests: list[tuple[str, Body]]) -> int:
    keys = flags.api_key or [os.environ.get(variable_for("api.key") or "", "").strip()]
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(flags.timeout)) as session:
        servers = _Server(session, flags.first, keys[0]), _Server(session, flags.second, keys[-1])
        for server in servers:
            await server.meet()
        agreed = 0
        # One at a time, since in 16 bits an answer may depend on its batch.
        for place, body in requests:
            try:
                first, second = [await server.answer(_greedy(body)) for server in servers]
                problems = _differences(first, second)
            except _Failed as failure:
                problems = [str(failure)]
            agreed += not problems
            print(f"{place}: {'; '.join(problems) or 'same'}", flush=True)
    print(f"{agreed} of {len(requests)} requests agree")
    return 0 if agreed == len(requests) else 1


def _greedy(body: Body) -> Body:
    body = {key: value for key, value in body.items() if key not in _DROPPED and value is not None}
    if "max_completion_tokens" not in body:
        body.setdefault("max_tokens", _DEFAULT_TOKENS)
    return body | {"temperature": 0, "n": 1, "stream": False}


def _differences(first: _Reply, second: _Reply) -> list[str]:
    problems = []
    if first.usage != second.usage:
        problems.append(
            f"{first.usage.prompt_tokens} prompt tokens against {second.usage.prompt_tokens}"
        )
    ours, theirs = ("\n".join(each.answer for each in reply.choices) for reply in (first, second))
    if ours != theirs:
        at = next(at for at, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b)
        near = slice(max(0, at - _CONTEXT_CHARS), at + _CONTEXT_CHARS)
        problems.append(
            f"the answers part after {at} characters: {ours[near]!r} against {theirs[near]!r}"
        )
    return problems


def _canonical(arguments: str) -> str:
    """Servers space a call's JSON as they like."""
    with suppress(ValueError):
        return json.dumps(json.loads(arguments), sort_keys=True, ensure_ascii=False)
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m supervisor verify", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("first", metavar="URL")
    parser.add_argument("second", metavar="URL")
    parser.add_argument(
        "--requests",
        required=True,
        type=Path,
        metavar="FILE",
        help="chat or completion bodies, as JSON lines, a JSON list or an OpenAI batch file",
    )
    parser.add_argument(
        "--api-key",
        action="append",
        default=[],
        metavar="KEY",
        help="once for both servers, or once for each (default: VIGIL_API_KEY or VLLM_API_KEY)",
    )
    parser.add_argument(
        "--timeout", type=float, default=600, metavar="SECONDS", help="for each request (600)"
    )
    return parser
