"""The rows of a step that verifies drafts: a slot's last token, and then each of its guesses."""

import math
from collections.abc import Mapping

from npu.batch import Batch, Mask, SampledToken
from npu.sampling.sampler import Draws


def draws_of(batch: Batch, first_masks: Mapping[int, Mask]) -> Draws:
    """`first_masks` are by slot, and follow each slot's last token."""
    slots, positions = list[int](), list[int]()
    masks, guesses = dict[int, Mask](), dict[int, int]()
    for slot, position, draft in zip(batch.slots, batch.positions, batch.drafts, strict=True):
        rows = range(len(slots), len(slots) + 1 + len(draft.tokens))
        slots += [slot] * len(rows)
        positions += range(position + 1, position + 1 + len(rows))
        guesses.update(zip(rows[1:], draft.tokens, strict=True))
        if slot in first_masks:
            ready = [first_masks[slot], *(draft.masks() if draft.masks else ())]
            masks.update(dict.fromkeys(rows) | dict(zip(rows, ready, strict=False)))
    return Draws(slots, positions, masks, guesses)


def accepted(draws: Draws, rated: list[SampledToken]) -> dict[int, list[SampledToken]]:
    """Each slot's tokens, as far as its guesses were right and its masks were ready."""
    tokens: dict[int, list[SampledToken]] = {slot: [] for slot in draws.slots}
    drawn = None
    for row, (slot, token) in enumerate(zip(draws.slots, rated, strict=True)):
        counts, drawn = draws.guesses.get(row, drawn) == drawn, None
        if counts and math.isnan(token.logprob):
            tokens[slot].append(token)  # it is reported even if its mask was late
        elif counts and draws.masks.get(row, b"") is not None:
            tokens[slot].append(token)
            drawn = token.token
    return tokens
