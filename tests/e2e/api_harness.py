"""Calls of the API as its clients make them."""

import json
import urllib.error
import urllib.request
import warnings
from dataclasses import dataclass

import openai
import pytest

from tests.e2e.harness import DEADLINE_S, client_of

KEY = "sk-vigil-0123456789"
ORIGIN = "https://chat.example.com"
VOCAB = 49280  # the width of the tiny model's logits
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Reply:
    status: int
    headers: object
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def events(self):
        *events, done, end = self.data.split(b"\n\n")
        assert (done, end) == (b"data: [DONE]", b"")
        return [json.loads(event[6:]) for event in events if event.startswith(b"data: ")]


def open_call(server, path, body=None, *, method=None, headers=None):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {KEY}"} if headers is None else headers
    request = urllib.request.Request(server.url + path, data, headers, method=method)
    try:
        return _DIRECT.open(request, timeout=DEADLINE_S)
    except urllib.error.HTTPError as error:
        return error


def call(*args, **options):
    with open_call(*args, **options) as response:
        return Reply(response.status, response.headers, response.read())


def _through_the_client(server, resource, fields):
    with client_of(server, api_key=KEY) as client:
        stream = fields.pop("stream", False)
        first = {name: fields.pop(name) for name in ("messages", "prompt") if name in fields}
        answer = resource(client).create(model="", stream=stream, **first, extra_body=fields)
        return list(answer) if stream else answer


def ask(server, body, **fields):
    """A chat completion from the official client, or the list of its chunks."""
    return _through_the_client(server, lambda client: client.chat.completions, body | fields)


def complete(server, prompt, **fields):
    """The same for a text completion, greedy unless the fields say otherwise."""
    fields = {"prompt": prompt, "temperature": 0, **fields}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of the route
        return _through_the_client(server, lambda client: client.completions, fields)


def said(completion):
    return [choice.message.content for choice in completion.choices]


def streamed(chunks):
    """Each choice's deltas, joined."""
    texts = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        text = choice.delta.content if hasattr(choice, "delta") else choice.text
        texts[choice.index] = texts.get(choice.index, "") + text
    return [texts[index] for index in range(len(texts))]


def refused(send, *args, **fields):
    """The 400 that the client raises."""
    with pytest.raises(openai.BadRequestError) as caught:
        send(*args, **fields)
    return caught.value


def tokens_of(server, text):
    return call(server, "/tokenize", {"prompt": text}).json["tokens"]


def fingerprint(server, body, **fields):
    """The first token's likeliest rivals, which any change to the prompt or a pixel moves."""
    answer = ask(server, body, logprobs=True, top_logprobs=5, max_tokens=1, **fields)
    return [each.logprob for each in answer.choices[0].logprobs.content[0].top_logprobs]


def alike(expected):
    return pytest.approx(expected, abs=1e-4)
