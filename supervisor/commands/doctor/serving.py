"""What `doctor --full` asks of its own server: answers, speed, and recovery from a hang."""

import asyncio
import base64
import io
import random
import statistics
import string
import time
from typing import Any

import aiohttp
from PIL import Image

from npu.config import footprint
from npu.config.spec import DTYPE_BYTES, ModelSpec
from npu.distributed.shard import Shard
from npu.full_check.messages import SPECIAL_TOKENS, Answer, Limits
from supervisor.commands.doctor.report import Failure, Report
from supervisor.drill.client import Outcome, open_session, stream_chat
from supervisor.drill.server import Server

_REQUEST_S = 60
_POLL_S = 0.01
# Prompt tokens, and the sides of the image if there is one.
_QUESTIONS = ((20, None), (3000, None), (20, (672, 448)))
_BATCHES = (32, 256)


class ServingChecks:
    _session: aiohttp.ClientSession

    def __init__(self, report: Report, server: Server, spec: ModelSpec, shrink: int) -> None:
        self._report, self._server, self._spec, self._shrink = report, server, spec, shrink
        self._random = random.Random(0)
        self.answers: list[Answer] = []
        # A step reads one row of the embedding table, and all the other weights.
        table = spec.text.vocab * spec.text.hidden * DTYPE_BYTES[spec.dtype]
        self._step_bytes = footprint.language_weights(spec, Shard.of(spec)).total - table
        self._token_flops = 2 * (self._step_bytes - table) / DTYPE_BYTES[spec.dtype]

    async def run(self, limits: Limits | None) -> None:
        async with open_session(self._server.api_key) as self._session:
            with self._report.section("answers"):
                self.answers += await asyncio.gather(*(self._answer(*each) for each in _QUESTIONS))
                self._report.check(True, "a short prompt, a long one and an image, in one batch")
            if limits is not None:
                with self._report.section("speed, by the client's clock"):
                    await self._measure(limits)
            with self._report.section("a decode worker hangs"):
                await self._inject_hang()

    async def _answer(self, tokens: int, sides: tuple[int, int] | None) -> Answer:
        image, text = None, self._text(tokens)
        if sides:
            pixels = self._random.randbytes(3 * sides[0] * sides[1])
            Image.frombytes("RGB", sides, pixels).save(file := io.BytesIO(), "PNG")
            image = file.getvalue()
        # Sampled, since the likeliest token's logprob would hide more of an error.
        body = self._body(text, 32, image) | {"temperature": 1, "seed": 0, "logprobs": True}
        special = range(self._spec.text.vocab)[-len(SPECIAL_TOKENS) :]
        body["logit_bias"] = dict.fromkeys(special, -100)
        url = f"{self._server.url}/v1/chat/completions"
        try:
            async with (
                asyncio.timeout(self._report.time_left(_REQUEST_S)),
                self._session.post(url, json=body) as response,
            ):
                if response.status != 200:
                    raise self._server.error(await response.text())
                drawn = (await response.json())["choices"][0]["logprobs"]["content"]
        except aiohttp.ClientError as error:
            raise self._server.error(error) from error
        spelled = [bytes(each["bytes"]) for each in drawn]
        ids = [each[0] if len(each) == 1 else int(each[1:-1]) for each in spelled]
        return Answer(text, image, ids, [each["logprob"] for each in drawn])

    async def _measure(self, limits: Limits) -> None:
        say, tokens = self._report.say, max(256 // self._shrink, 16)
        [alone] = await self._streams(1, 100, tokens)
        step_s = _seconds_per_token(alone)
        rate = self._step_bytes / step_s
        say(
            f"  one stream: {1 / step_s:.1f} tokens/s, of {self._step_bytes / 1e9:.2f} GB each: "
            f"{rate / 1e9:,.0f} GB/s, or {rate / limits.bytes_per_s:.0%} of the copy's"
        )
        for count in (max(each // self._shrink, 2) for each in _BATCHES):
            batch = await self._streams(count, 100, tokens)
            step_s = statistics.median(map(_seconds_per_token, batch))
            floor_s = max(
                self._step_bytes / limits.bytes_per_s,
                count * self._token_flops / limits.flops_per_s,
            )
            say(
                f"  {count} streams: {count * tokens / max(each.end_s for each in batch):,.0f} "
                f"tokens/s with their prompts; {step_s * 1e3:.1f} ms a token, where the limits "
                f"allow {floor_s * 1e3:.1f}"
            )
        [long] = await self._streams(1, 8192 // self._shrink, 2)
        assert long.prompt_tokens is not None
        share = long.prompt_tokens * self._token_flops / long.end_s / limits.flops_per_s
        say(
            f"  a prompt of {long.prompt_tokens:,} tokens: {long.end_s:.2f} s, "
            f"or {share:.0%} of the matrix product's speed"
        )

    async def _inject_hang(self) -> None:
        server, report = self._server, self._report
        name = max(name for name, each in server.actors().items() if each["role"] == "decode")
        question = self._body(self._text(10), 8)
        before = await self._stream(question)
        victim = Outcome()
        body = self._body(self._text(10), min(20_000, server.max_len() - 100))
        call = asyncio.create_task(self._stream(body, victim))
        while not victim.text and not call.done():  # noqa: ASYNC110 - the outcome has no event
            await asyncio.sleep(_POLL_S)
        injected_at = time.perf_counter()
        await asyncio.to_thread(server.admin, f"/admin/actors/{name}/fault", {"kind": "hang"})
        await call
        told = time.perf_counter()
        report.check(
            victim.error == "actor_hung",
            f"the client hears after {told - injected_at:.1f} s: {victim.error} "
            + victim.error_message,
        )
        while not server.actors()[name]["restarts"]:  # noqa: ASYNC110 - in another process
            await asyncio.sleep(report.time_left(_POLL_S))
        await asyncio.to_thread(server.wait_ready, report.time_left(120))
        after = await self._stream(question)
        report.check(
            after.error is None and after.text == before.text,
            f"{time.perf_counter() - told:.1f} s later, it must answer as it did before: "
            f"{after.error or after.text!r}, and before {before.error or before.text!r}",
        )

    async def _streams(self, count: int, prompt_tokens: int, tokens: int) -> list[Outcome]:
        bodies = [self._body(self._text(prompt_tokens), tokens) for _ in range(count)]
        outcomes = await asyncio.gather(*map(self._stream, bodies))
        for outcome in outcomes:
            if outcome.error:
                raise self._server.error(f"{outcome.error}: {outcome.error_message}")
            if outcome.output_tokens != tokens or not outcome.chunk_times_s:
                raise Failure(f"{outcome.output_tokens} tokens came, of {tokens}: {outcome.text!r}")
        return outcomes

    async def _stream(self, body: dict[str, Any], outcome: Outcome | None = None) -> Outcome:
        timeout_s = self._report.time_left(_REQUEST_S)
        return await stream_chat(self._session, self._server.url, body, timeout_s, outcome)

    def _text(self, tokens: int) -> str:
        """A letter is a token. No two texts share a prefix that the cache could have."""
        return "".join(self._random.choices(string.ascii_letters, k=tokens))

    def _body(self, text: str, tokens: int, image: bytes | None = None) -> dict[str, Any]:
        parts: list[object] = [{"type": "text", "text": text}]
        if image:
            url = f"data:image/png;base64,{base64.b64encode(image).decode()}"
            parts.insert(0, {"type": "image_url", "image_url": {"url": url}})
        messages = [{"role": "user", "content": parts}]
        return {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}


def _seconds_per_token(outcome: Outcome) -> float:
    """From the first token to the end of the stream."""
    assert outcome.output_tokens is not None
    return (outcome.end_s - outcome.chunk_times_s[0]) / (outcome.output_tokens - 1)
