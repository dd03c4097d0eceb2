"""Tensor parallel changes no answer, in whatever sizes prefill and decode meet."""

import asyncio

import pytest

from bench.checkpoints.builders import FAMILIES
from tests.e2e.harness import counter, idle, until
from tests.e2e.test_families import QUESTION, STORY, serve, two_images


@pytest.mark.parametrize("family", FAMILIES)
async def test_prefill_at_2_and_decode_at_4_answer_as_transformers_does(family, tmp_path, session):
    images = two_images(0) if family == "qwen2.5-vl" else ()
    with serve(tmp_path, family, 2, 4) as served:
        await asyncio.gather(served.ask(session, STORY * 4), served.ask(session, QUESTION, images))
        await until(lambda: counter(served.server, "prefill-0.rank-1", "steps"))
        # Decode holds the start of this one, so only the rest crosses.
        assert await served.ask(session, STORY * 4 + "Why?") < 32
        await idle(served.server)
