"""The real SmolVLM2, against the answers that tests/video_oracle.py recorded from transformers."""

import json

import pytest

from supervisor.drill.server import ONE_TILE, Server
from tests.e2e.media_parts import pdf_part, video_part
from tests.video_oracle import (
    PDF_QUESTION,
    RECORD,
    SMOLVLM2,
    TOKENS,
    VIDEO_QUESTION,
    ball_video,
    digest,
    two_pages,
)


@pytest.mark.heavy
async def test_smolvlm2_answers_about_a_video_and_a_pdf_as_transformers_does(session):
    recorded = json.loads(RECORD.read_text())
    cases = [
        (recorded["pdf"], pdf_part(two_pages()), PDF_QUESTION),
        (recorded["video"], video_part(ball_video()), VIDEO_QUESTION),
    ]
    with Server(f"model.name={SMOLVLM2}", "model.dtype=float32", conf=ONE_TILE) as server:
        for expected, part, question in cases:
            message = {"role": "user", "content": [part, {"type": "text", "text": question}]}
            body = {"messages": [message], "max_tokens": TOKENS, "temperature": 0}
            body |= {"logprobs": True, "return_token_ids": True}
            async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
                answer = await response.json()
            assert response.status == 200, answer
            [choice] = answer["choices"]
            assert digest(answer["prompt_token_ids"]) == expected["prompt"]
            assert choice["message"]["content"] == expected["text"]
            logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
            assert len(logprobs) >= len(expected["logprobs"]) - 1  # the end token has none
            assert logprobs == pytest.approx(expected["logprobs"][: len(logprobs)], abs=1e-3)
