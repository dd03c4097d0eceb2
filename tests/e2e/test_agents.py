"""The official clients and two agent frameworks, unmodified, on their default routes."""

import asyncio
import base64
import json
import os
import signal
from contextlib import asynccontextmanager

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from bench.checkpoints import agent as checkpoint
from supervisor import __version__
from supervisor.drill.server import Server
from tests.e2e.api_harness import KEY, call
from tests.e2e.harness import DEADLINE_S, healed, idle, picture, restarts, until, user

ANSWER = "".join(checkpoint.ANSWER)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PNG = picture("A", size=(56, 56))
BASE64 = base64.b64encode(PNG).decode()
LOOK = [
    {
        "role": "user",
        "content": [{"type": "input_image", "image_url": f"data:image/png;base64,{BASE64}"}],
    }
]
WEATHER = {"name": "weather", "input_schema": CITY}
AGENT = {"model": "agent", "max_tokens": 10**6}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = checkpoint.agent(tmp_path_factory.mktemp("agent-model"), "weather", {"city": "Oslo"})
    settings = f"model.name={folder}", "model.served_name=agent", "model.dtype=float32"
    with Server(*settings, env={"VIGIL_API_KEY": KEY}) as server:
        yield server


class Client:
    """Each subclass makes the same three calls in its own library's way."""

    def __init__(self, server):
        options = {"api_key": KEY, "max_retries": 0, "timeout": DEADLINE_S}
        self.openai = openai.AsyncOpenAI(base_url=f"{server.url}/v1", **options)
        self.anthropic = anthropic.AsyncAnthropic(base_url=server.url, **options)
        self.cities = []

    def weather(self, city: str) -> str:
        self.cities.append(city)
        return "sunny"


class OpenAI(Client):
    async def create(self, stream, **fields):
        if not stream:
            return await self.openai.responses.create(model="agent", **fields)
        async with self.openai.responses.stream(model="agent", **fields) as events:
            return await events.get_final_response()

    async def use_tool(self, stream):
        history = [{"role": "user", "content": "Weather?"}]
        tools = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]
        thought, made = (await self.create(stream, input=history, tools=tools)).output
        assert thought.content[0].text == checkpoint.THOUGHT
        output = self.weather(**json.loads(made.arguments))
        result = {"type": "function_call_output", "call_id": made.call_id, "output": output}
        history += [thought, made, result]
        return (await self.create(stream, input=history, tools=tools)).output_text

    async def look(self):
        return (await self.create(False, input=LOOK)).output_text

    async def count(self, begun):
        async for event in await self.openai.responses.create(
            model="agent", input="Count", stream=True
        ):
            if event.type == "response.output_text.delta":
                begun.set()
        assert (event.type, event.response.error.code) == ("response.failed", "actor_crashed")
        raise RuntimeError(event.response.error.message)


class Anthropic(Client):
    async def create(self, stream, **fields):
        if not stream:
            return await self.anthropic.messages.create(**AGENT, **fields)
        async with self.anthropic.messages.stream(**AGENT, **fields) as events:
            return await events.get_final_message()

    async def use_tool(self, stream):
        history = [{"role": "user", "content": "Weather?"}]
        said = await self.create(stream, messages=history, tools=[WEATHER])
        thought, made = said.content
        assert (thought.thinking, said.stop_reason) == (checkpoint.THOUGHT, "tool_use")
        output = self.weather(**made.input)
        result = {"type": "tool_result", "tool_use_id": made.id, "content": output}
        history += [
            {"role": "assistant", "content": said.content},
            {"role": "user", "content": [result]},
        ]
        return (await self.create(stream, messages=history, tools=[WEATHER])).content[0].text

    async def look(self):
        source = {"type": "base64", "media_type": "image/png", "data": BASE64}
        messages = [{"role": "user", "content": [{"type": "image", "source": source}]}]
        return (await self.create(False, messages=messages)).content[0].text

    async def count(self, begun):
        async with self.anthropic.messages.stream(**AGENT, messages=[user("Count")]) as events:
            async for _ in events.text_stream:
                begun.set()


class AgentsSdk(Client):
    def run(self, run, given, *tools):
        provider = agents.OpenAIProvider(openai_client=self.openai)
        config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
        agent = agents.Agent("a", instructions="Be brief.", model="agent", tools=list(tools))
        return run(agent, given, run_config=config)

    async def use_tool(self, stream):
        tool = agents.function_tool(self.weather)
        if not stream:
            return (await self.run(agents.Runner.run, "Weather?", tool)).final_output
        result = self.run(agents.Runner.run_streamed, "Weather?", tool)
        assert [event async for event in result.stream_events()]
        return result.final_output

    async def look(self):
        return (await self.run(agents.Runner.run, LOOK)).final_output

    async def count(self, begun):
        async for event in self.run(agents.Runner.run_streamed, "Count").stream_events():
            if event.type == "raw_response_event" and event.data.type.endswith("text.delta"):
                begun.set()


class PydanticAi(Client):
    def model(self):
        return OpenAIResponsesModel("agent", provider=OpenAIProvider(openai_client=self.openai))

    async def use_tool(self, stream):
        agent = pydantic_ai.Agent(self.model(), instructions="Be brief.", tools=[self.weather])
        if not stream:
            return (await agent.run("Weather?")).output
        async with agent.run_stream("Weather?") as result:
            return await result.get_output()

    async def look(self):
        image = pydantic_ai.BinaryContent(PNG, media_type="image/png")
        return (await pydantic_ai.Agent(self.model()).run(["What is it?", image])).output

    async def count(self, begun):
        agent = pydantic_ai.Agent(self.model(), model_settings={"max_tokens": 10**6})
        async with agent.run_stream("Count") as result:
            async for _ in result.stream_text(delta=True):
                begun.set()


class PydanticAiOnMessages(PydanticAi):
    def model(self):
        return AnthropicModel("agent", provider=AnthropicProvider(anthropic_client=self.anthropic))


CLIENTS = [OpenAI, Anthropic, AgentsSdk, PydanticAi, PydanticAiOnMessages]


@asynccontextmanager
async def opened(kind, server):
    client = kind(server)
    async with client.openai, client.anthropic:
        yield client


@pytest.mark.parametrize("kind", CLIENTS)
async def test_a_client_finishes_a_tool_loop_and_sends_an_image(server, kind):
    async with opened(kind, server) as client:
        assert [await client.use_tool(stream) for stream in (False, True)] == [ANSWER, ANSWER]
        assert client.cities == ["Oslo", "Oslo"]
        assert await client.look() == checkpoint.SEEN


async def test_every_client_hears_why_its_worker_was_killed_and_then_goes_on(server):
    async def suffer(kind, begun):
        async with opened(kind, server) as client:
            with pytest.raises(Exception, match="decode-0"):
                await client.count(begun)
            await healed(server, before, "decode-0")
            assert await client.use_tool(stream=True) == ANSWER

    before, begun = restarts(server), [asyncio.Event() for _ in CLIENTS]
    async with asyncio.timeout(DEADLINE_S), asyncio.TaskGroup() as group:
        for kind, event in zip(CLIENTS, begun, strict=True):
            group.create_task(suffer(kind, event))
        for event in begun:
            await event.wait()
        os.kill(server.actors()["decode-0"]["pid"], signal.SIGKILL)
    await idle(server)


async def test_a_coding_agents_turns_hit_the_prefix_cache(server):
    def request(turn, history):
        header = f"x-anthropic-billing-header: cc_version=2; cch={turn};"
        system = [{"type": "text", "text": text} for text in (header, "Work with care. " * 20)]
        return {"model": "agent", "system": system, "messages": history, "tools": [WEATHER]}

    history, prompts = [], [0]
    async with opened(Client, server) as client:
        messages = client.anthropic.messages
        for turn in range(3):
            history += [user(f"Task {turn}. " * 10), {"role": "system", "content": f"Day {turn}"}]
            said = await messages.create(max_tokens=99, **request(turn, history))
            cached = said.usage.cache_read_input_tokens
            assert prompts[-1] - 32 < cached <= prompts[-1] or turn == 0
            prompts.append(cached + said.usage.input_tokens)
            counted = await messages.count_tokens(**request(turn, history))
            assert counted.input_tokens == prompts[-1]
            history.append({"role": "assistant", "content": said.content})


async def test_keys_errors_and_the_log_are_shared_and_each_dialect_has_its_own_shape(server):
    body = AGENT | {"messages": [user("Hi")]}
    both = {"x-api-key": KEY, "Authorization": "Bearer dummy", "x-request-id": "both-headers"}
    reply = call(server, "/v1/messages", body | {"stop_sequences": [" there"]}, headers=both)
    assert (reply.json["content"][0]["text"], reply.json["stop_sequence"]) == ("Hello", " there")
    assert reply.headers["request-id"] == "both-headers"
    await until(lambda: "both-headers" in server.log())
    for path, sent, key, status, kind in [
        ("/v1/messages", body, "wrong", 401, "authentication_error"),
        ("/v1/messages/count_tokens", {}, KEY, 400, "invalid_request_error"),
        ("/v1/messages", body | {"model": "other"}, KEY, 404, "not_found_error"),
        ("/v1/messages/batches", {}, KEY, 404, "not_found_error"),
    ]:
        reply = call(server, path, sent, headers={"x-api-key": key})
        assert (reply.status, reply.json["type"]) == (status, "error")
        assert reply.json["error"]["type"] == kind


async def test_a_known_route_that_is_not_served_says_so_and_is_logged(server):
    for path in ("/v1/embeddings", "/v1/audio/transcriptions", "/v1/responses/resp_1/cancel"):
        error = (reply := call(server, path, {})).json["error"]
        assert (reply.status, error["code"]) == (404, "unsupported_route")
    await until(lambda: "/v1/embeddings" in server.log())
    assert call(server, "/version").json == {"version": __version__}


async def test_a_request_for_no_tokens_warms_the_prefix_cache(server):
    body = {"model": "agent", "messages": [user("Keep this warm. " * 20)]}
    async with opened(Client, server) as client:
        warmed = await client.anthropic.messages.create(max_tokens=0, **body)
        async with client.anthropic.messages.stream(max_tokens=0, **body) as events:
            again = await events.get_final_message()
    for each in (warmed, again):
        assert (each.stop_reason, each.usage.output_tokens) == ("max_tokens", 0)
    assert warmed.usage.cache_read_input_tokens < 32 < again.usage.cache_read_input_tokens
