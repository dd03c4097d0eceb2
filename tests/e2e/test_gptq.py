"""Through HTTP, a GPTQ-Int8 model answers as transformers does with its dequantized weights."""

import asyncio

import pytest

from actors.api.inputs.tokenizer.chat import ChatTokenizer
from bench.checkpoints.builders import FAMILIES, VOCAB
from bench.checkpoints.gptq import write_gptq
from supervisor.drill.server import Server
from tests.e2e.parity import QUESTION, STORY, Served, two_images
from tests.oracle import Oracle


@pytest.mark.parametrize(
    ("family", "recipe", "size"),
    [
        # The ranks get three of the MLP's five groups and two, and inputs from all of them.
        ("qwen2", {"desc_act": True}, 2),
        ("qwen2.5-vl", {"format": "gptq_v2", "group_size": -1}, 1),
    ],
    ids=["desc_act at tensor parallel 2", "per channel, behind a float tower"],
)
async def test_answers_are_those_of_the_dequantized_model(tmp_path, session, family, recipe, size):
    quantized, floats = write_gptq(FAMILIES[family](tmp_path / "source"), tmp_path, **recipe)
    vocabulary = ChatTokenizer(quantized, None).vocabulary
    ids = {vocabulary.bytes_of(token): token for token in range(VOCAB) if vocabulary.is_text(token)}
    sizes = (f"{stage}.tensor_parallel={size}" for stage in ("prefill", "decode"))
    images = two_images(0) if family == "qwen2.5-vl" else ()
    with Server(f"model.name={quantized}", "model.dtype=float32", *sizes) as server:
        served = Served(server, Oracle(floats), ids)
        await asyncio.gather(served.ask(session, STORY * 4), served.ask(session, QUESTION, images))
