"""The language model as an engine sees it: batches in, tokens out, and KV that can be moved."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import Tensor

from npu.backends.cpu.core_sharing import TimeSlice
from npu.backends.opening import describe_numerics, guard, open_tested
from npu.backends.self_test.checks import Shapes
from npu.backends.self_test.findings import Finding, act_on, explain
from npu.batch import Batch, Chunk, SampledToken, Sampling, Steps
from npu.config import footprint
from npu.config.spec import ModelSpec
from npu.distributed.ranks import ALONE, Ranks, Report
from npu.distributed.shard import Shard
from npu.kept.checksums import BlockChecksums
from npu.kept.memory import Memory
from npu.kept.scratch import scratch_blocks
from npu.models.decoder import Decoder
from npu.models.mtp import MtpHead
from npu.runner import warm_up
from npu.runner.calibration import summarize_inputs
from npu.runner.forward import Forward
from npu.runner.mtp.forward import ForwardWithMtp
from npu.sampling.head import Head, Results
from npu.weights.loader import Checkpoint
from npu.weights.scrub import WeightScrubber


@dataclass(slots=True)
class StepHandle:
    """A step that has been launched."""

    results: Results
    report: Report


class LanguageRunner:
    """Loads the language weights alone. To be called from one thread, the one that made it.

    Raises ModelError if the checkpoint does not match `spec`. On an accelerator, `card` counts
    among the visible ones, and any method may raise DeviceFault.

    With several `ranks` it holds one rank's shard. They all warm up and step together: rank 0 with
    a Batch, and the others with that of its Outline.
    """

    def __init__(
        self,
        spec: ModelSpec,
        *,
        num_blocks: int,
        tick: Callable[[str], None],
        backend: str | None = None,
        ranks: Ranks = ALONE,
        card: int = 0,
        steps: Steps | None = None,
        memory: Memory | None = None,
        scrubs: bool = False,
    ) -> None:
        self._spec, self._text, self._ranks = spec, spec.text, ranks
        self._guard, self._steps = guard(spec, card), steps or Steps()
        shards = [Shard.of(spec, rank, ranks.size) for rank in range(ranks.size)]
        shard, widths = shards[ranks.rank], [len(each.vocab) for each in shards]
        self._kv_heads = shard.kv_heads
        need = footprint.language_weights(spec, shard).total
        need += num_blocks * footprint.kv_block_bytes(spec, shard)
        need += footprint.state_cache_bytes(spec.state_bytes, shard, self._steps.state_pages)
        limits = (self._steps.max_tokens, self._steps.max_sequences)
        activations = footprint.language_activations(spec, shard, *limits)
        memory = self._memory = memory or Memory()
        with self._guard:
            shapes = Shapes.of_shard(spec, shard)
            own = activations if memory.is_shared else need
            opened = self._backend = open_tested(spec, backend, card, shapes, own, tick)
            part = f"language, rank {ranks.rank} of {ranks.size}"
            self.store = opened.store = memory.weights(opened, part, need)
            self.planned_bytes = activations + (0 if memory.is_shared else need)
            weights = Checkpoint(
                spec,
                tick,
                without=spec.vision_tensors,
                summarize_inputs=lambda: summarize_inputs(spec, tick),
            )
            model = self._model = Decoder(spec, shard, weights, opened)
            mtp = MtpHead(model, weights, opened) if spec.text.mtp else None
            self.scrubber, self.numerics = (
                WeightScrubber(opened, self._guard),
                describe_numerics(opened),
            )
            if scrubs:
                self.scrubber.record()
            weights.finish()
            memory.publish_weights()
            self.watch = weights.watch
            if memory.is_shared:
                self.watch.cache = None  # the keeper has its own copy
            ranks.run_on(opened)
            # The blocks that the warm-up may overwrite. A shared pool has further ones for that.
            self._scratch = range(num_blocks)
            if memory.is_shared:
                count = scratch_blocks(
                    opened.block_size, max(limits), on_card=opened.is_asynchronous
                )
                self._scratch = range(num_blocks, num_blocks + count)
            parts = model, opened, ranks, self._scratch.stop, self._steps, memory.allocate
            self._mtp: tuple[Forward, Head] | None = None
            if mtp is None:
                self._forward = Forward(*parts)
            else:
                self._forward = forward = ForwardWithMtp(mtp, *parts)
                self._mtp = forward.draft, Head(mtp.head, opened, ranks, widths, limits[1])
            # By the name of each cache.
            self._checksums = {
                "kv": BlockChecksums("kv", self._forward.cache.by_block, opened, memory)
            }
            if (states := self._forward.states) is not None:
                self._checksums["states"] = BlockChecksums("states", states.by_page, opened, memory)
            self._head = Head(model.head, opened, ranks, widths, self._steps.max_sequences)

    @property
    def description(self) -> str:
        return self._backend.description

    @property
    def is_asynchronous(self) -> bool:
        """Whether `launch` returns before the step is done."""
        return self._backend.is_asynchronous

    def warm_up(self) -> None:
        """Warms up. Unless its memory is shared it overwrites blocks, so it must come first."""
        with self._guard:
            self._backend.warm_up(calibrate=self._calibrate, largest=self._run_largest_steps)

    def _calibrate(self) -> None:
        """A successor takes its predecessor's measure, since a step takes longer with the model."""
        backend, speed = self._backend, self._memory.recall("speed")
        if self._ranks.all_agree(speed is not None) and speed is not None:
            backend.pace.flops_per_s = speed
            return
        warm_up.calibrate(self.step, self._model, backend, self._forward, self._scratch[0])
        self._memory.remember("speed", backend.pace.flops_per_s)

    def _run_largest_steps(self) -> None:
        cache, scratch = self._forward.cache, self._scratch
        warm_up.run_largest_steps(self.step, self._text, cache, self._steps, scratch)
        if self._mtp is not None:
            guess = Batch.of([Chunk([0], 0, [scratch[0]], Sampling(temperature=1.0, top_p=0.9))])
            guess.is_draft = True
            self.collect(self.launch(guess))
        self._checksums["kv"].check_itself(scratch[-1])
        if self._forward.states is not None:  # its page of zeros, which no incarnation writes
            self._checksums["states"].check_itself(self._forward.states.pages)

    def capture_graphs(self) -> None:
        """Captures graphs after the warm-up, if `steps` asks. The self-test's policy applies."""
        steps, graph = self._steps, "the decode graph"
        with self._guard:
            try:
                self._forward.capture_graphs()
                self.numerics += "; graphs" * (steps.graphs and self._backend.has_graphs)
                if steps.graphs and self._backend.has_graphs:
                    graph = "the sampler's graph"
                    self._head.capture_graph(min(steps.max_sequences, steps.max_tokens))
            except Exception as error:
                device = self._backend.device
                finding = Finding(graph, explain(error, device))
                act_on(finding, device, self._spec.on_self_test_failure)
            self._backend.check_peak(self.planned_bytes)

    def decoding(self) -> AbstractContextManager[None]:
        """Surrounds several short steps, which then share one time slice."""
        return (
            self._backend.time_slice(TimeSlice.DECODE) if self._ranks.size == 1 else nullcontext()
        )

    def launch(self, batch: Batch) -> StepHandle:
        """Starts a step, perhaps while earlier ones run. Each handle is to be collected, in order.

        A sequence that fits neither its blocks nor the model raises before any KV is written.
        Whatever one rank raises, rank 0 raises too, here or in `collect`, and the ranks can go on.
        After an error, every slot must be assigned again, and later steps' results are void.
        """
        forward, head = self._mtp if batch.is_draft and self._mtp else (self._forward, self._head)
        wanted = head.wanted_rows(batch)
        if self._ranks.size == 1:
            decoding = batch.decode_rows + len(batch.prompts)
            with self._backend.time_slice(TimeSlice.of_step(decoding, batch.rows)):
                return StepHandle(self._launch(forward, head, batch, wanted), Report())
        # Ranks wait for one another, so they must run side by side, and take no time slices.
        layers = forward.collectives(forward.sequences(batch), batch.rows, len(wanted))
        with self._ranks.step([*layers, *head.collectives(batch)]) as report:
            return StepHandle(self._launch(forward, head, batch, wanted), report)

    def _launch(self, forward: Forward, head: Head, batch: Batch, wanted: list[int]) -> Results:
        with self._guard:
            hidden = forward(batch, head.begin(batch), wanted)
            if self._ranks.rank:
                self.watch.check()  # a follower can fail the step only before its last collective
            results = head.launch(hidden, batch)
            self.watch.check()
            return results

    def collect(self, handle: StepHandle) -> list[list[SampledToken]]:
        """Waits for the step. On rank 0, returns the tokens of each sequence of its batch.

        A sequence has none if it does not draw, or if its mask was not ready. Its last token can
        then be computed again. If it has several, the KV of all but the last is in its blocks.
        """
        with self._ranks.collecting(), self._guard:
            tokens, failure = handle.results(), handle.report.failure()
        if failure is not None:
            raise failure
        return tokens

    def step(self, chunks: Sequence[Chunk]) -> list[SampledToken | None]:
        """A whole step, which overwrites the first slots. Gives a token for each chunk that has
        `sampling`, or None if its mask was not ready."""
        if not chunks:
            return []
        drawn = zip(chunks, self.collect(self.launch(Batch.of(chunks))), strict=False)
        return [next(iter(tokens), None) for chunk, tokens in drawn if chunk.sampling is not None]

    def miscompute(self, add_error: Callable[[Tensor], None]) -> None:
        """For fault injection. It spoils the embedding's look-up, which no graph has captured."""
        embed = self._model.embed

        def embed_wrongly(tokens: Tensor, out: Tensor) -> None:
            embed(tokens, out)
            add_error(out)

        self._model.embed = embed_wrongly  # type: ignore[method-assign]

    def commit_blocks(
        self, cache: str, blocks: Mapping[int, int], copies: Sequence[tuple[int, int]] = ()
    ) -> None:
        """Records the checksums of these blocks, each with its tag. On a card it does not wait.

        It first makes the `copies` of blocks of KV, each a source and a target.
        """
        with self._guard:
            for source, target in copies:
                for group in self._forward.cache.by_block:
                    group[:, target].copy_(group[:, source])
            self._checksums[cache].commit(blocks)

    def damaged_blocks(self, cache: str, blocks: Mapping[int, int]) -> list[int]:
        """Those of the blocks that are not as they were committed with these tags."""
        with self._guard:
            return self._checksums[cache].damaged(blocks)

    def read_kv(
        self,
        blocks: Sequence[int],
        start: int,
        end: int,
        heads: range | None = None,
        into: memoryview | None = None,
    ) -> memoryview:
        """A copy of tokens [start, end), as flat [heads, layers, 2, tokens, head_dim].

        `heads` are numbered as in the whole model. By default they are all that this rank holds.
        """
        with self._guard:
            return self._forward.cache.read(blocks, start, end, self._place_of(heads), into)

    def write_kv(
        self,
        blocks: Sequence[int],
        start: int,
        end: int,
        data: memoryview,
        heads: range | None = None,
    ) -> None:
        """The inverse of `read_kv`."""
        with self._guard:
            self._forward.cache.write(blocks, start, end, data, self._place_of(heads))

    def read_state(self, page: int, layers: range, heads: range, into: memoryview) -> None:
        """Copies a part of a recurrent state to staging. `layers` are those that have one."""
        assert self._forward.states is not None
        with self._guard:
            self._forward.states.read(page, layers, heads, self._forward.cache.staged(into))

    def write_state(self, page: int, layers: range, heads: range, data: memoryview) -> None:
        """The inverse of `read_state`."""
        assert self._forward.states is not None
        with self._guard:
            self._forward.states.write(page, layers, heads, self._forward.cache.staged(data))

    def new_kv_staging(self, size: int) -> memoryview:
        """Host memory for `read_kv` and `write_kv`, which a card copies to and from directly."""
        with self._guard:
            return self._forward.cache.new_staging(size)

    def mark_kv_writes(self) -> Callable[[], bool]:
        """Returns a function that says whether the writes so far are done with staging memory."""
        with self._guard:
            query = self._forward.cache.mark_writes()

        def have_landed() -> bool:
            with self._guard:
                return query()

        return have_landed

    def _place_of(self, heads: range | None) -> slice:
        own = self._kv_heads
        heads = own if heads is None else heads
        if not own.start <= heads.start < heads.stop <= own.stop:
            raise ValueError(f"this rank holds the KV heads {own}, not {heads}")
        return slice(heads.start - own.start, heads.stop - own.start)
