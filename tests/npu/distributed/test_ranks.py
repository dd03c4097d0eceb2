"""Runners that share a model over real Gloo links, each on a thread of its own."""

import gc
import os
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch

from actors.engine_core.kv_transfer.resharding import split
from bench.checkpoints import builders
from bench.checkpoints.gptq import write_gptq
from npu.batch import Batch, Chunk, Sampling, Scoring
from npu.config.spec import read_spec
from npu.distributed.group import Group
from npu.distributed.outline import Outline
from npu.distributed.ranks import Collective, RankError
from npu.distributed.shard import Shard
from npu.runner.language import LanguageRunner

PROMPT = [(37 * at) % builders.VOCAB for at in range(600)]
BLOCKS = range(40)
TOP = Sampling(top_logprobs=5)


class CollectiveReporter:
    def __init__(self):
        self.reached, self.waiting = 0, False

    def reach(self, collective):
        assert (collective, self.waiting) == (self.reached + 1, False)
        self.reached, self.waiting = collective, True

    def leave(self):
        self.waiting = False

    def strand(self, cause):
        raise SystemExit(cause)


class Replica:
    def __init__(self, spec, size):
        self.spec, self.size = spec, size
        self.reporters = [CollectiveReporter() for _ in range(size)]
        self.groups = [Group(rank, size, self.reporters[rank]) for rank in range(size)]
        # (rank, the place in its next step, the error to raise there)
        self.trap = None
        with os.fdopen(os.memfd_create("rendezvous")) as file:
            assert (
                self.on_each(lambda rank: self.groups[rank].connect(file.fileno())) == [None] * size
            )
        self.runners = [
            LanguageRunner(spec, num_blocks=len(BLOCKS), tick=self._ticker(group), ranks=group)
            for group in self.groups
        ]

    def _ticker(self, group):
        def tick(where):
            if self.trap and self.trap[:2] == (group.rank, where):
                error, self.trap = self.trap[2], None
                raise error

        return tick

    def on_each(self, work):
        """Each rank's result or error."""
        threads = ThreadPoolExecutor(self.size)
        futures = [threads.submit(work, rank) for rank in range(self.size)]
        threads.shutdown(wait=False)
        return [future.exception(60) or future.result() for future in futures]

    def step(self, chunks):
        wire = msgspec.msgpack.encode(Outline.of(Batch.of(chunks)))
        theirs = msgspec.msgpack.decode(wire, type=Outline).batch()

        def step(rank):
            runner = self.runners[rank]
            return runner.collect(runner.launch(theirs)) if rank else runner.step(chunks)

        outcome, *_ = self.on_each(step)
        assert len({(each.reached, each.waiting) for each in self.reporters}) == 1
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return read_spec(builders.llama3(folder, attention_bias=True, mlp_bias=True), "float32")


@pytest.fixture(scope="module")
def replicas(spec):
    return {size: Replica(spec, size) for size in (2, 4)}


@pytest.fixture
def alone(spec):
    return LanguageRunner(spec, num_blocks=len(BLOCKS), tick=lambda where: None)


def assert_alike(draws, expected):
    assert [draw.token for draw in draws] == [draw.token for draw in expected]
    for draw, other in zip(draws, expected, strict=True):
        assert draw.logprob == pytest.approx(other.logprob, abs=1e-4)
        assert dict(draw.top) == pytest.approx(dict(other.top), abs=1e-4)


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_draw_and_score_as_one_runner_does(spec, replicas, alone, size):
    image = torch.randn(6, spec.text.hidden).numpy().data.cast("B")

    def run(model):
        scoring = Scoring(PROMPT[1:61], 2)
        # Large enough for Gloo's own sum, and with no row that the last layer must finish.
        assert model.step([Chunk(PROMPT[:530], 0, BLOCKS, embeddings=[(3, image)])]) == []
        mixed = [
            Chunk(PROMPT[530:540], 530, BLOCKS, TOP),
            Chunk(PROMPT[:60], 0, BLOCKS[36:], Sampling(1.0, seed=5), scoring=scoring),
        ]
        draws = model.step(mixed)
        return draws + model.step([Chunk([draws[0].token], 540, BLOCKS, TOP)]) + scoring.scores

    assert_alike(run(replicas[size]), run(alone))


def test_a_group_can_be_dropped_after_its_rendezvous_was_closed(spec):
    group = weakref.ref(Replica(spec, 2).groups[0])
    with socket.socket():  # takes the closed descriptor's number
        gc.collect()
    assert group() is None


@pytest.mark.parametrize("desc_act", [False, True])
def test_ranks_with_uneven_shares_of_a_quantized_model_draw_as_one_runner_does(tmp_path, desc_act):
    folder, _ = write_gptq(builders.qwen2(tmp_path / "source"), tmp_path, desc_act=desc_act)
    spec, chunks = read_spec(folder, "float32"), [Chunk(PROMPT[:40], 0, BLOCKS, TOP)]
    alone = LanguageRunner(spec, num_blocks=len(BLOCKS), tick=lambda where: None)
    assert_alike(Replica(spec, 4).step(chunks), alone.step(chunks))


@pytest.mark.parametrize("where", ["layer 0", "layer 1", "logits"])
@pytest.mark.parametrize("rank", [0, 3])
def test_an_error_on_one_rank_fails_the_step_and_the_next_is_right(replicas, alone, rank, where):
    replica, chunks = replicas[4], [Chunk(PROMPT[:20], 0, BLOCKS, TOP)]
    replica.trap = rank, where, MemoryError("no room")
    with pytest.raises(MemoryError, match="no room") as raised:
        replica.step(chunks)
    assert getattr(raised.value, "rank", 0) == rank
    assert_alike(replica.step(chunks), alone.step(chunks))


def test_a_rank_that_fails_a_step_without_a_draw_is_still_heard(replicas):
    replicas[2].trap = 1, "layer 1", KeyError("é" * 300)
    with pytest.raises(RankError, match="KeyError: 'éé"):
        replicas[2].step([Chunk(PROMPT[:20], 0, BLOCKS)])


def test_an_error_that_only_rank_0_can_see_leaves_the_ranks_in_step(spec, replicas, alone):
    image = torch.zeros(6, spec.text.hidden).numpy().data.cast("B")
    with pytest.raises(ValueError, match="overrun"):
        replicas[2].step([Chunk(PROMPT[:8], 0, BLOCKS, TOP, [(4, image)])])
    chunks = [Chunk(PROMPT[:8], 0, BLOCKS, TOP)]
    assert_alike(replicas[2].step(chunks), alone.step(chunks))


def test_a_collective_outside_the_plan_is_an_error_and_not_a_deadlock(replicas):
    def work(rank):
        with (group := replicas[2].groups[rank]).step([Collective("all_reduce", 2, 8)]):
            group.all_reduce(torch.ones(2 + rank, 8))

    first, second = replicas[2].on_each(work)
    assert (type(first), type(second)) == (RankError, RuntimeError)


@pytest.mark.parametrize(("source", "target"), [(1, 4), (4, 1), (2, 4), (4, 2)])
def test_kv_that_is_split_anew_gives_the_same_next_token(spec, replicas, alone, source, target):
    models = {1: alone, **replicas}
    senders, receivers = ([alone] if n == 1 else replicas[n].runners for n in (source, target))
    [expected] = models[source].step([Chunk(PROMPT[100:151], 0, BLOCKS, TOP)])
    heads = ([Shard.of(spec, rank, n).kv_heads for rank in range(n)] for n in (source, target))
    blocks = BLOCKS[::-1]
    models[target].step([Chunk(PROMPT[:50], 0, blocks)])
    for piece in split(*heads):
        data = senders[piece.sender].read_kv(BLOCKS, 0, 50, piece.heads)
        for rank in piece.receivers:
            receivers[rank].write_kv(blocks, 0, 50, data, piece.heads)
    assert_alike(models[target].step([Chunk(PROMPT[150:151], 50, blocks, TOP)]), [expected])


def test_a_rank_refuses_kv_heads_that_it_does_not_hold(replicas):
    with pytest.raises(ValueError, match="holds the KV heads"):
        replicas[2].runners[1].read_kv(BLOCKS, 0, 1, range(2))
