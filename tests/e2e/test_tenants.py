"""Callers with different keys or salts learn nothing of each other, nor anyone of their keys."""

import re
from pathlib import Path

import pytest

from tests.e2e.api_harness import call
from tests.e2e.harness import chat, picture, processes, until

ALICE, BOB, ADMIN = "sk-alice-0123", "sk-bob-4567", "sk-admin-89ab"
FILLER = "This note is long enough to fill several blocks of the cache. " * 4


@pytest.fixture(scope="module")
def server(tiny):
    with tiny(
        f'api.key=["{ALICE}", "{BOB}"]',
        f"admin.key={ADMIN}",
        "router.policy=cache_aware",
        "prefill.replicas=2",
        env={"VIGIL_ADMIN_KEY": ADMIN},
    ) as server:
        yield server


def cached(server, key, body, salt=None):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    headers = {"Authorization": f"Bearer {key}"}
    reply = call(server, route, body | {"cache_salt": salt}, headers=headers)
    assert reply.status == 200, reply.data
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("route", ["chat", "completion"])
@pytest.mark.parametrize(
    ("owner", "guesser"),
    [
        ((ALICE, None), (BOB, None)),
        ((ALICE, "team-1"), (ALICE, "team-2")),
        ((ALICE, "team-1"), (ALICE, None)),
        ((ALICE, "team-1"), (BOB, "team-1")),
    ],
    ids=["another key", "another salt", "no salt", "another key with the same salt"],
)
def test_a_right_guess_at_a_note_looks_like_a_wrong_one(server, request, route, owner, guesser):
    def hits(caller, word):
        text = f"{request.node.name}: {FILLER} The code word is {word}. {FILLER}"
        body = chat(text, tokens=1) if route == "chat" else {"prompt": text, "max_tokens": 1}
        return cached(server, caller[0], body, caller[1])

    hits(owner, "falcon")
    whole = hits(owner, "falcon")
    hits(guesser, "sparrow")  # from here on, the guesser finds its own copy of the note's start
    wrong, right = hits(guesser, "pigeon"), hits(guesser, "falcon")
    assert 0 < wrong == right < whole


async def test_an_image_is_encoded_and_routed_anew_for_each_key_and_salt(server):
    body = chat("What is it?", picture(), tokens=1)
    for key, salt in [(ALICE, None), (BOB, None), (ALICE, "team-3"), (BOB, "team-3")]:
        assert cached(server, key, body, salt) < 64  # an image has 64 tokens
        assert cached(server, key, body, salt) >= 64

    def routes():
        found = re.findall(r"images=1 .* via=(\S+)", server.log())
        return found if len(found) == 8 else None

    taken = await until(routes)
    first, again = taken[::2], taken[1::2]
    assert first == [f"encoder-0+{prefill}" for prefill in again]
    # Routing that followed another caller's image would send all to one replica.
    assert set(again) == {"prefill-0", "prefill-1"}


def test_no_key_is_left_in_any_command_line(server):
    lines = [Path(f"/proc/{pid}/cmdline").read_text() for pid in processes(server)]
    assert len(lines) > 5 and any("supervisor\0--conf" in line for line in lines)
    assert not [line for line in lines if any(key in line for key in (ALICE, BOB, ADMIN))]
