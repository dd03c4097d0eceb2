"""What an engine hands to a model step, and what comes back. Free of torch.

A runner keeps each sequence in a slot: its block table, its last token and its penalty counts.
A Batch carries only what has changed, so its size does not depend on the sequences' lengths.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import msgspec

# An image in a sequence: the index of its first embedding row, and its layout's rows and columns.
# A video goes on with the time position of each of its pictures after the first.
Grid = tuple[int, ...]
# A bit for each token that may be sampled, lowest first and not all zero. None if it is not ready.
Mask = bytes | None
# (offset in a chunk's tokens, whole rows of image embeddings that take those tokens' place)
Embeddings = Sequence[tuple[int, memoryview]]
# In place of a page of recurrent state: the state of a sequence that has no tokens yet.
EMPTY_STATE = -1
# The most rows of a step that verifies drafts.
SPECULATIVE_ROWS = 32
# For an MTP head, in each slot: those of the longest draft, of its token, and of the one before.
KEPT_HIDDEN_STATES = 17


@dataclass(frozen=True)
class Steps:
    """The largest steps that the engine will ask for, and whether a card captures decode graphs."""

    max_tokens: int = 512
    # Also the number of slots.
    max_sequences: int = 256
    graphs: bool = False
    # The pages of recurrent state, for a model that has one.
    state_pages: int = 0


class Sampling(msgspec.Struct, frozen=True):
    """Sampling depends only on the logits, the seed and the position, so any replica repeats it."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0  # 0 <= seed < 2**64
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0
    # The first two penalties count only the output, and the third counts the prompt as well.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    # How many of the likeliest tokens each SampledToken lists.
    top_logprobs: int = 0

    @property
    def is_random(self) -> bool:
        return self.temperature > 0 and self.top_p > 0 and self.top_k != 1

    @property
    def has_penalties(self) -> bool:
        return (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)


class SampledToken(msgspec.Struct, gc=False):
    token: int
    # From the model's own distribution, before Sampling changes it. NaN if the logits were NaN.
    logprob: float
    # (token, log-probability), the likeliest first
    top: tuple[tuple[int, float], ...] = ()


@dataclass(slots=True)
class Scoring:
    """Asks a step how likely a prompt's tokens were. Collecting the step fills in `scores`."""

    # The token that follows each of the chunk's, as far as the prompt goes.
    targets: Sequence[int]
    top_logprobs: int = 0
    scores: list[SampledToken] = field(default_factory=list)


@dataclass(slots=True)
class SlotState:
    """All that a slot holds. It replaces whatever the slot held before."""

    slot: int
    blocks: Sequence[int]
    # All of the sequence's images, in order. Only M-RoPE uses them.
    grids: Sequence[Grid] = ()
    sampling: Sampling = field(default_factory=Sampling)
    # The sequence, whose last `generated` tokens are output. Without penalties, its last token is
    # enough.
    tokens: Sequence[int] = ()
    generated: int = 0
    # At positions below `banned_until`, these tokens are sampled only if nothing else can be.
    banned: Sequence[int] = ()
    banned_until: int = 0


@dataclass(slots=True)
class PromptChunk:
    """The next tokens of a slot's prompt. The KV of all tokens before `start` is in its blocks."""

    slot: int
    tokens: Sequence[int]
    start: int
    # Whether a token is to be drawn after its last one.
    draws: bool
    embeddings: Embeddings = ()
    scoring: Scoring | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(slots=True)
class Draft:
    """Guesses at the tokens that a slot draws next. A step computes a row for each.

    A row's draw counts only if the draws before it have given the guesses. So the slot draws the
    same tokens as it would one step at a time.
    """

    tokens: Sequence[int] = ()
    # With a grammar: the mask after each of the tokens, as far as they are ready.
    masks: Callable[[], Sequence[bytes]] | None = None


class StatePages(msgspec.Struct, array_like=True):
    """Where a step finds its sequences' recurrent states, and where it leaves them.

    A step writes no page that it reads, so it can be repeated.
    """

    # For each sequence, the page of its state before the step, and the page for its state after.
    sources: list[int]
    targets: list[int]
    # (a row of the step that is not its sequence's last, the page for the state after that row)
    within: list[tuple[int, int]] = []


@dataclass(slots=True)
class Batch:
    """One step. Its sequences are those that decode, and then the prompts."""

    assigned: list[SlotState] = field(default_factory=list)
    # (slot, the next block of its table)
    grown: list[tuple[int, int]] = field(default_factory=list)
    # Each of these slots computes its last token, which is at that position, and draws the next.
    # The step that draws that last token must have been launched, but need not have finished.
    slots: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    prompts: list[PromptChunk] = field(default_factory=list)
    # The grammars' masks by slot. The runner asks once the forward pass is launched, perhaps
    # several times. A slot whose mask is not ready draws nothing, and stays as it was.
    masks: Callable[[], Mapping[int, Mask]] | None = None
    # Without these, recurrent states begin empty and are not kept, which suits a trial step.
    states: StatePages | None = None
    # If any slot has guesses: one for each. Such a step has no prompts, and overlaps no later step.
    drafts: list[Draft] = field(default_factory=list)
    # A step that makes guesses. A runner that has an MTP head gives it to that head, which has
    # slots of its own, and takes chunks of one token.
    is_draft: bool = False

    def __len__(self) -> int:
        return len(self.slots) + len(self.prompts)

    @property
    def decode_rows(self) -> int:
        rows = len(self.slots)
        return rows + sum(len(draft.tokens) for draft in self.drafts) if self.drafts else rows

    @property
    def rows(self) -> int:
        rows = self.decode_rows
        return rows + sum(len(chunk.tokens) for chunk in self.prompts) if self.prompts else rows

    @property
    def draws(self) -> int:
        return self.decode_rows + sum(chunk.draws for chunk in self.prompts)

    @classmethod
    def of(cls, chunks: Sequence["Chunk"]) -> Self:
        """A batch of `chunks`, which take the first slots."""
        batch, masks = cls(), {}
        for slot, chunk in enumerate(chunks):
            rules, sampling = chunk.rules or LogitsConstraints(()), chunk.sampling or Sampling()
            draw_state = (rules.tokens, rules.generated, rules.banned, chunk.end + 1)
            batch.assigned.append(SlotState(slot, chunk.blocks, chunk.grids, sampling, *draw_state))
            draws = chunk.sampling is not None
            batch.prompts.append(
                PromptChunk(slot, chunk.tokens, chunk.start, draws, chunk.embeddings, chunk.scoring)
            )
            if rules.mask is not None:
                masks[slot] = rules.mask
        if masks:
            batch.masks = lambda: {slot: mask() for slot, mask in masks.items()}
        if pages := [chunk.pages for chunk in chunks if chunk.pages is not None]:
            batch.states = StatePages(*map(list, zip(*pages, strict=True)))
        return batch


@dataclass(slots=True)
class LogitsConstraints:
    """The constraints on a Chunk's sampling. The fields are as in SlotState and Batch."""

    tokens: Sequence[int]
    generated: int = 0
    banned: Sequence[int] = ()
    mask: Callable[[], Mask] | None = None


@dataclass(slots=True)
class Chunk:
    """A prompt's chunk with its whole state, for steps outside an engine, such as the warm-up."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    # Set if a token is to be drawn after the chunk's last one.
    sampling: Sampling | None = None
    embeddings: Embeddings = ()
    rules: LogitsConstraints | None = None
    scoring: Scoring | None = None
    grids: Sequence[Grid] = ()
    # The pages of its recurrent state before and after. All of a step's chunks have them, or none.
    pages: tuple[int, int] | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def require_in_vocabulary(tokens: Sequence[int], vocab: int) -> None:
    """Checks token ids on the host, since on a card an index out of range ends the process."""
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab:
        raise IndexError(f"a token is outside the vocabulary of {vocab}")
