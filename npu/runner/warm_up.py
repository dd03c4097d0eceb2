"""What a language model runs before it serves. It overwrites some blocks of the KV cache."""

from collections.abc import Callable, Sequence

from npu.backends.base import Backend
from npu.backends.cpu.core_sharing import TimeSlice
from npu.batch import Chunk, LogitsConstraints, Sampling, Scoring, Steps
from npu.config.spec import TextSpec
from npu.models.decoder import Decoder
from npu.runner.attention_metadata import AttentionMetadata
from npu.runner.forward import Forward
from npu.runner.graphs import StepInputs
from npu.runner.kv_cache import KVCache
from npu.runner.progress import SLICE_ROWS
from npu.runner.state_cache import StateMetadata

_CALIBRATION_RUNS = 4

Step = Callable[[Sequence[Chunk]], object]


def calibrate(step: Step, model: Decoder, backend: Backend, forward: Forward, block: int) -> None:
    """Touches every weight and measures the machine."""
    step([Chunk([0], 0, [block], Sampling(temperature=1.0))])
    tokens = min(backend.block_size, model.text.max_positions)
    spans = [(0, tokens, [block])] * (SLICE_ROWS // tokens)
    layout = (backend.block_size, model.text.head_dim, backend.upload)
    inputs = StepInputs.of(AttentionMetadata.causal(spans, *layout), model.text, backend)
    if forward.states is not None:
        lengths = inputs.metadata.query_lengths
        inputs.metadata.states = StateMetadata(lengths, forward.states.pages, backend.upload)

    def first_layer() -> None:
        """Runs one layer, whose matmuls are like those of all.

        It has no collective, so no wait for a rank is timed.
        """
        model.transformer(inputs.x.fill_(1), forward.layers[:1], inputs.metadata)

    with backend.time_slice(TimeSlice.BRIEF):
        backend.pace.calibrate(first_layer, _CALIBRATION_RUNS)


def run_largest_steps(
    step: Step, text: TextSpec, cache: KVCache, limits: Steps, scratch: range
) -> None:
    """Steps of every kind, so that no request is the first to compile one or to need its memory.

    Nobody reads their results, so sequences may share blocks. Ascend needs a place for each row.
    """
    size, num_blocks = cache.block_size, cache.shape.blocks
    left, first, prompts = limits.max_tokens, 0, []
    while count := min(left, text.max_positions, (len(scratch) - first) * size):
        blocks = scratch[first : first - (-count // size)]
        prompts.append(Chunk([i % text.vocab for i in range(count)], 0, blocks))
        left, first = left - count, first + len(blocks)
    step(prompts[: limits.max_sequences])
    sampling = Sampling(temperature=1.0, top_p=0.9, top_k=50, repetition_penalty=2, top_logprobs=1)
    step([Chunk([0, 0], 0, [scratch[0]], sampling)])
    step([_with_every_rule(scratch[0])])
    most = min(limits.max_sequences, limits.max_tokens, num_blocks)
    for count in sorted({1, min(2, most), most}):
        # The first is greedy, since a batch of both kinds takes further operators.
        samplings = [Sampling() if count > 1 else sampling, *[sampling] * (count - 1)]
        places = ((*divmod(i, len(scratch)), each) for i, each in enumerate(samplings))
        step([Chunk([0], start, [scratch[block]], each) for start, block, each in places])
    cache.check_round_trip()


def _with_every_rule(block: int) -> Chunk:
    """A chunk whose sampling uses every operator, so that a missing one fails the start."""
    sampling = Sampling(
        temperature=1.0, min_p=0.1, presence_penalty=1.0, repetition_penalty=2.0, logit_bias={0: 1}
    )
    rules = LogitsConstraints([0, 0], generated=1, banned=[0], mask=lambda: b"\x03")
    return Chunk([0, 0], 0, [block], sampling, rules=rules, scoring=Scoring([0]))
