import asyncio
import json
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Site

from supervisor.commands.request_file import BadFile, read_requests
from supervisor.commands.verify import main

CHAT = {"messages": [{"role": "user", "content": "你好"}]}
LINE = json.dumps(CHAT, ensure_ascii=False)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "requests.jsonl"


@pytest.fixture
async def peer():
    """Makes a server with one fixed reply, and returns its URL and the requests that it gets."""
    sites = []

    async def make(message=None, prompt_tokens=5, status=200, name="m"):
        seen = []

        async def models(_):
            return web.json_response({"data": [{"id": name}]})

        async def chat(request):
            seen.append((request.headers.get("Authorization"), await request.json()))
            choices = [{"message": message or {"content": "Hello"}}]
            reply = {"choices": choices, "usage": {"prompt_tokens": prompt_tokens}}
            return web.json_response(reply, status=status)

        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
        sites.append(Site(app))
        await sites[-1].start_server()
        return str(sites[-1].make_url("/v1/")), seen

    yield make
    for site in sites:
        await site.close()


async def verify(first, second, file, *flags):
    return await asyncio.to_thread(main, [first, second, "--requests", str(file), *flags])


def call(arguments):
    return {"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


async def test_each_server_gets_a_greedy_request_with_its_own_model_and_key(peer, file):
    file.write_text(json.dumps(CHAT | {"model": "x", "stream": True, "top_p": 0.5, "n": 3}))
    (first, to_first), (second, to_second) = await peer(name="a"), await peer(name="b")
    assert await verify(first, second, file, "--api-key", "1", "--api-key", "2") == 0
    greedy = CHAT | {"temperature": 0, "n": 1, "stream": False, "max_tokens": 64}
    assert to_first == [("Bearer 1", greedy | {"model": "a"})]
    assert to_second == [("Bearer 2", greedy | {"model": "b"})]


@pytest.mark.parametrize(
    ("other", "status"),
    [
        ({"reasoning": "It is 15.", "content": "51"}, 1),
        ({"reasoning_content": "\nIt is 51.\n", "content": "\n\n51"}, 0),
        ({"content": "<think>\nIt is 51.\n</think>\n\n51"}, 0),
    ],
)
async def test_reasoning_is_compared_in_whichever_field_it_comes(peer, file, other, status):
    file.write_text(LINE)
    (ours, _), (theirs, _) = (
        await peer({"reasoning": "It is 51.", "content": "51"}),
        await peer(other),
    )
    assert await verify(ours, theirs, file) == status


@pytest.mark.parametrize(
    ("first", "second", "status", "words"),
    [
        ({}, {"prompt_tokens": 6}, 1, "line 1: 5 prompt tokens against 6"),
        ({}, {"message": {"content": "Help\x1b"}}, 1, r"3 characters: 'Hello' against 'Help\x1b'"),
        ({"status": 500}, {"status": 500}, 1, "gave 500"),
        ({}, {"prompt_tokens": None}, 1, "did not answer in OpenAI's format"),
        ({"message": call('{"a":1,"b":2}')}, {"message": call('{"b": 2, "a": 1}')}, 0, "same"),
        ({"message": call('{"a":1}')}, {"message": call('{"a":2}')}, 1, "the answers part"),
    ],
)
async def test_a_difference_is_named_and_fails(peer, file, capsys, first, second, status, words):
    file.write_text(json.dumps(CHAT))
    assert await verify((await peer(**first))[0], (await peer(**second))[0], file) == status
    printed = capsys.readouterr().out
    assert words in printed
    assert printed.endswith(f"{1 - status} of 1 requests agree\n")


async def test_a_server_that_is_down_is_one_line(peer, file, capsys):
    file.write_text(json.dumps(CHAT))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert await verify((await peer())[0], f"127.0.0.1:{deaf.getsockname()[1]}", file) == 2
    assert "cannot be reached" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "places"),
    [
        (f"{LINE}\n\n{LINE}".encode(), ["line 1", "line 3"]),
        (f"{LINE}\r\n{LINE}\r\n".encode("utf-16"), ["line 1", "line 2"]),
        (json.dumps([CHAT, CHAT], indent=2).encode("utf-8-sig"), ["item 1", "item 2"]),
        (json.dumps({"custom_id": "a", "body": CHAT}, indent=2).encode(), ["line 1"]),
    ],
)
def test_requests_are_read_as_people_save_them(file, content, places):
    file.write_bytes(content)
    assert read_requests(file) == [(place, CHAT) for place in places]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b" \n", "holds no request"),
        (f"{LINE}\n{{oops}}".encode(), "line 2 column 2"),
        (f'{LINE}\n"hello"'.encode(), "line 2: a request is an object"),
        (LINE.encode("gbk"), "not valid UTF-8"),
    ],
)
def test_a_bad_file_says_where(file, content, words):
    file.write_bytes(content)
    with pytest.raises(BadFile, match=words):
        read_requests(file)
