"""Documents as people really send them."""

import asyncio
import io
import re
from pathlib import Path

import anthropic
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from PIL import Image, ImageDraw

from actors.planning.memory_plan import Sizes
from conf.loader import load
from npu.config.spec import read_spec
from supervisor.drill.server import Server
from tests.actors.api.inputs.decoder.files import pdf, text_page
from tests.e2e.api_harness import call
from tests.e2e.harness import (
    chat,
    client_of,
    counter,
    picture,
    restarts,
    send,
    succeeds,
    until,
    user,
)
from tests.e2e.media_parts import pdf_part, video_part

A4_AT_150_DPI = (1240, 1754)
NUMBER, TOTAL = "58203", "1,847.60"
ITEMS = [
    ("Oak shelf, 120 cm", 4, "86.50", "346.00"),
    ("Steel bracket", 16, "7.25", "116.00"),
    ("Desk lamp", 3, "59.90", "179.70"),
    ("Office chair", 2, "389.00", "778.00"),
    ("Delivery and assembly", 1, "119.97", "119.97"),
]


def invoice():
    """A page whose body is set in 11 points."""
    page = Image.new("RGB", A4_AT_150_DPI, "white")
    draw = ImageDraw.Draw(page)

    def write(x, y, text, points=11, anchor="la"):
        draw.text((x, y), str(text), "black", font_size=points * 150 / 72, anchor=anchor)

    write(110, 110, "Harbour Lane Furniture Ltd", 16)
    write(110, 160, "14 Harbour Lane\nBristol BS1 4QA")
    write(1130, 110, "INVOICE", 20, "ra")
    write(800, 190, f"Invoice number: {NUMBER}\nDate: 12 March 2026\nDue: 11 April 2026")
    write(110, 350, "Bill to:\nMarlow Design Studio\n7 Canal Street, Leeds")
    for row, cells in enumerate([("Description", "Quantity", "Price", "Amount"), *ITEMS]):
        write(110, y := 540 + 55 * row, cells[0])
        for x, cell in zip((750, 940, 1130), cells[1:], strict=True):
            write(x, y, cell, anchor="ra")
        draw.line((110, y + 42, 1130, y + 42), "grey")
    for row, cells in enumerate([("Subtotal:", "1,539.67"), ("VAT:", "307.93"), ("Total:", TOTAL)]):
        write(860, 920 + 45 * row, cells[0])
        write(1130, 920 + 45 * row, cells[1], anchor="ra")
    write(110, 1600, "Please pay within 30 days. Thank you for your order.")
    return saved(page, "PNG")


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def ask(server, question, *images, detail=None, **fields):
    message = user(question, *images)
    if detail:
        message["content"][0]["image_url"]["detail"] = detail
    fields = {"max_tokens": 24, "temperature": 0, **fields}
    with client_of(server) as client:
        return client.chat.completions.create(model="", messages=[message], **fields)


def said(answer):
    return answer.choices[0].message.content


def image_tokens(answer):
    return answer.usage.prompt_tokens_details.image_tokens


def test_the_default_conf_reads_the_number_and_the_total_of_an_a4_invoice():
    page = invoice()
    with Server(conf="conf/epd.toml") as server:
        assert NUMBER in said(ask(server, "What is the invoice number?", page))
        assert TOTAL in said(answer := ask(server, "What is the total?", page))
        assert image_tokens(answer) == 13 * 64
        assert image_tokens(ask(server, "What is it?", page, detail="low", max_tokens=1)) == 64


def test_a_tiffs_pages_are_answered_as_if_each_had_been_sent(tiny_server):
    files = picture("one"), picture("two", (200, 300))
    first, second = (Image.open(io.BytesIO(each)) for each in files)
    scan = saved(first, "TIFF", save_all=True, append_images=[second], compression="tiff_lzw")
    whole, apart, swapped = (
        ask(tiny_server, "Read.", *images, logprobs=True, max_tokens=1)
        for images in ([scan], files, files[::-1])
    )
    assert image_tokens(whole) == 2 * 64
    assert whole.usage.prompt_tokens == apart.usage.prompt_tokens
    scores = [each.choices[0].logprobs.content[0].logprob for each in (whole, apart, swapped)]
    assert abs(scores[0] - scores[1]) < 1e-4 < abs(scores[0] - scores[2])


def ask_about(server, part, question, **fields):
    message = {"role": "user", "content": [part, {"type": "text", "text": question}]}
    fields = {"max_tokens": 1, "temperature": 0, "logprobs": True, **fields}
    with client_of(server) as client:
        return client.chat.completions.create(model="", messages=[message], **fields)


def test_a_pdfs_pages_are_answered_in_order_in_each_dialect(tiny_server):
    pages = text_page("one"), text_page("two")
    whole, swapped = (
        ask_about(tiny_server, pdf_part(pdf(*each)), "Read.") for each in (pages, pages[::-1])
    )
    assert image_tokens(whole) == 2 * 64
    scores = [each.choices[0].logprobs.content[0].logprob for each in (whole, swapped)]
    assert abs(scores[0] - scores[1]) > 1e-4
    with client_of(tiny_server) as client:
        file = {"type": "input_file", **pdf_part(pdf(*pages))["file"]}
        content = [file, {"type": "input_text", "text": "Read."}]
        turn = {"role": "user", "content": content}
        response = client.responses.create(model="", input=[turn], max_output_tokens=16)
    assert response.usage.input_tokens == whole.usage.prompt_tokens
    source = {"type": "base64", "data": file["file_data"].partition(",")[2]}
    content = [{"type": "document", "source": source}, {"type": "text", "text": "Read."}]
    with anthropic.Anthropic(base_url=tiny_server.url, api_key="none") as client:
        turn = {"role": "user", "content": content}
        counted = client.messages.count_tokens(model="", messages=[turn])
    assert counted.input_tokens == whole.usage.prompt_tokens
    for data, words in [(pdf(*pages)[:-200], "cut short"), (pdf(*pages * 129), "too many pages")]:
        with pytest.raises(openai.BadRequestError, match=words) as refusal:
            ask_about(tiny_server, pdf_part(data), "Read.")
        assert refusal.value.param == "messages[0].content[0].file.file_data"


async def test_a_pdf_is_downloaded_under_the_address_rules_of_images(guarded_server, tiny_server):
    async def serve(request):
        return web.Response(body=pdf(text_page("one"), text_page("two")))

    async def post(server):
        part = {"type": "file", "file": {"file_data": str(host.make_url("/")), "detail": "low"}}
        body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
        return await asyncio.to_thread(call, server, "/v1/chat/completions", body)

    async with RawTestServer(serve) as host:
        allowed, refused = await post(guarded_server), await post(tiny_server)
    assert allowed.json["usage"]["prompt_tokens_details"]["image_tokens"] == 2 * 64
    assert "api.allowed_media_hosts" in refused.json["error"]["message"]


def test_a_model_that_was_not_trained_on_video_refuses_one(tiny_server):
    with pytest.raises(openai.BadRequestError, match="this model takes only images"):
        ask_about(tiny_server, video_part(b"any"), "What happens?")


async def test_the_encoder_stays_within_its_plan_on_the_largest_images(
    session, tiny_server, tiny_model
):
    conf = load(None, [f"model.name={tiny_model}", "model.processor.size.longest_edge=512"])
    [host] = Sizes.of(conf, read_spec(tiny_model, processor=conf.model.processor)).devices
    need = next(need for need in host.needs if need.role == "encoder")
    # Transparent and turned, which takes the most steps. Bytes after its end make each one new.
    (exif := Image.Exif())[274] = 6
    png = saved(Image.new("RGBA", (7000, 7000), (9, 9, 9, 99)), "PNG", exif=exif, compress_level=1)
    before, encoded = restarts(tiny_server), counter(tiny_server, "encoder-0", "images_encoded")
    process = Path(f"/proc/{tiny_server.actors()['encoder-0']['pid']}")

    def memory(name):
        return 1024 * int(re.search(rf"{name}:\s+(\d+)", (process / "status").read_text())[1])

    (process / "clear_refs").write_text("5")  # resets the peak
    idle = memory("VmRSS")
    large = [send(session, tiny_server, chat(None, png + bytes([index]))) for index in range(3)]
    await succeeds(session, tiny_server, chat(None, picture()))
    assert [(await each).error for each in large] == [None] * 3
    one_copy = 4 * 7000 * 7000
    assert memory("VmHWM") - idle < 2.5 * one_copy < need.activations + need.head_room
    assert memory("VmRSS") - idle < one_copy / 2
    assert restarts(tiny_server) == before
    await until(lambda: counter(tiny_server, "encoder-0", "images_encoded") == encoded + 4)
