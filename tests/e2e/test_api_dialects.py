"""Chat, Responses and Messages give one answer to one question."""

import base64

import anthropic
import pydantic

from tests.e2e.harness import DEADLINE_S, client_of, picture, user

GREEDY = {"extra_body": {"temperature": 0}}


def anthropic_client(server):
    return anthropic.Anthropic(
        base_url=server.url, api_key="none", max_retries=0, timeout=DEADLINE_S
    )


def test_an_image_is_seen_and_counted_alike_in_every_dialect(vision_server):
    data, question = base64.b64encode(png := picture("STOP")).decode(), "What is written here?"
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    items = [{"role": "user", "content": [image, {"type": "input_text", "text": question}]}]
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    turns = [{"role": "user", "content": [block, {"type": "text", "text": question}]}]
    with client_of(vision_server) as one, anthropic_client(vision_server) as other:
        chat = one.chat.completions.create(
            model="", messages=[user(question, png)], max_tokens=8, **GREEDY
        )
        response = one.responses.create(model="", input=items, max_output_tokens=8, **GREEDY)
        message = other.messages.create(model="", messages=turns, max_tokens=8, **GREEDY)
        counts = {
            response.usage.input_tokens,
            message.usage.input_tokens + message.usage.cache_read_input_tokens,
            one.responses.input_tokens.count(model="", input=items).input_tokens,
            other.messages.count_tokens(model="", messages=turns).input_tokens,
        }
    assert "stop" in response.output_text.lower()
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert counts == {chat.usage.prompt_tokens}


class Verdict(pydantic.BaseModel):
    is_capital: bool


def test_each_clients_parse_gets_an_answer_that_fits_its_class(text_server):
    question = "Is Paris a capital? Answer in JSON."
    with client_of(text_server) as one, anthropic_client(text_server) as other:
        response = one.responses.parse(model="", input=question, text_format=Verdict, **GREEDY)
        message = other.messages.parse(
            model="", messages=[user(question)], max_tokens=99, output_format=Verdict, **GREEDY
        )
    assert isinstance(response.output_parsed, Verdict)
    assert response.output_parsed == message.parsed_output
