"""transformers' `generate`, timed. Meant for a child process, so it imports torch only there."""

import functools
import time
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Turn:
    """One side's run of one workload."""

    seconds: float
    token_counts: list[tuple[int | None, int | None]]  # in and out, for each request

    @property
    def tokens_per_s(self) -> float:
        return sum(tokens_out or 0 for _, tokens_out in self.token_counts) / self.seconds


def generate(name: str, dtype: str, chats: list[list[dict[str, Any]]], output_tokens: int) -> Turn:
    """Runs `chats` as one static, greedy batch. The clock covers prefill and decode only."""
    import torch

    tokenizer, model = _load(name, dtype)
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    started = time.perf_counter()
    with torch.inference_mode():
        tokens = model.generate(
            **batch, do_sample=False, min_new_tokens=output_tokens, max_new_tokens=output_tokens
        )
    seconds = time.perf_counter() - started
    tokens_out = tokens.shape[1] - batch["input_ids"].shape[1]
    return Turn(seconds, [(int(mask.sum()), tokens_out) for mask in batch["attention_mask"]])


@functools.cache
def _load(name: str, dtype: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    return tokenizer, AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
