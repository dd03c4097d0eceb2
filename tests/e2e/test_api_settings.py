"""The conf keys that shape the API: TLS, the seed, the limit on images and the chat template."""

import http.client
import os
import signal
import ssl
import urllib.request

import pytest

from tests.certificates import certificate
from tests.e2e.api_harness import ask, call, refused, said, tokens_of
from tests.e2e.harness import DEADLINE_S, chat, healed, picture, restarts, until

TEMPLATE = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    (file := tmp_path_factory.mktemp("template") / "mine.jinja").write_text(TEMPLATE)
    settings = "api.seed=7", "api.max_images=1", f"model.chat_template={file}"
    with tiny(*settings, "prefill.replicas=0", "engine.prefix_cache=false") as server:
        yield server


async def test_with_a_seed_each_incarnation_of_the_api_gives_the_same_answers_in_turn(server):
    async def answers_of_a_new_incarnation():
        before = restarts(server)
        os.kill(server.actors()["api-0"]["pid"], signal.SIGKILL)
        await healed(server, before, "api-0")
        body = chat("Go on.", tokens=8, temperature=2, n=2)
        return [text for _ in range(2) for text in said(ask(server, body))]

    answers = await answers_of_a_new_incarnation()
    assert len(set(answers)) == 4
    assert await answers_of_a_new_incarnation() == answers


def test_an_image_over_the_limit_is_refused_by_its_place(server):
    assert ask(server, chat(None, picture())).usage.completion_tokens == 4
    error = refused(ask, server, chat(None, picture(), picture()))
    assert error.param == "messages[0].content[1]"
    assert "may have 1 (api.max_images)" in error.message


def test_the_operators_template_makes_the_prompt(server):
    assert call(server, "/tokenize", chat("Hello")).json["tokens"] == tokens_of(server, "[Hello]")


def test_a_broken_template_ends_the_start_with_one_line(tiny, tmp_path):
    (file := tmp_path / "broken.jinja").write_text("{% if %}")
    with tiny(f"model.chat_template={file}", wait=False) as server:
        assert server.process.wait(DEADLINE_S) == 2
    assert "(model.chat_template): the chat template is broken" in server.log().splitlines()[-1]
    assert "Traceback" not in server.log()


async def test_with_a_certificate_the_api_speaks_https_only(tiny, tmp_path):
    cert, key = certificate(tmp_path)
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=cert))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)
    with tiny(f"api.tls_cert={cert}", f"api.tls_key={key}", wait=False) as server:
        await until(lambda: "api-0" in server.log())
        url = server.url.replace("http:", "https:")
        with opener.open(f"{url}/v1/models", timeout=DEADLINE_S) as response:
            assert b'"owned_by":"vigil"' in response.read()
        with pytest.raises((OSError, http.client.HTTPException)):
            call(server, "/health")
    assert "Traceback" not in server.log()
