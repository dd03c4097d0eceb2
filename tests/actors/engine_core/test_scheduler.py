from collections import Counter
from itertools import pairwise

import pytest
from msgspec.structs import replace

from actors.engine_core.isolation import BURST_STEPS
from actors.engine_core.scheduler import Limits, Scheduler, Step
from actors.engine_core.sequence import State
from actors.engine_core.step_size import StepSize
from actors.messages import Image, Isolation
from tests.actors.engine_core.simulation import LAYOUT, STOP_TOKEN, Engine, request
from tests.seeded import seeded


def scheduler_of(blocks, *, batch_tokens=100, prefix_cache=True):
    return Scheduler(Limits(blocks, 4, batch_tokens, 8, prefix_cache), decodes=True)


def admitted(scheduler, request):
    sequence = scheduler.add(request)
    assert scheduler.admit() == [sequence]
    return sequence


def draw(scheduler, sequence, token=2):
    scheduler.advance(sequence, sequence.left)
    return scheduler.drew(sequence, token)


def decoding(scheduler, request):
    draw(scheduler, sequence := admitted(scheduler, request))
    return sequence


@pytest.mark.parametrize(("generated", "tokens"), [(1, 64), (0, 48)])
def test_the_last_blocks_of_resumed_streams_are_computed_in_one_step(generated, tokens):
    scheduler = scheduler_of(64)
    for n in range(8):
        sent = replace(request(n, [n + 2] * 8), generated=generated)
        scheduler.begin_prompt(admitted(scheduler, sent))
    assert sum(count for _, count in scheduler.plan(StepSize()).batch) == tokens


def test_a_request_that_could_never_finish_is_refused():
    admitted(scheduler_of(2), request(0, [1] * 4, output=4))
    with pytest.raises(ValueError, match="never fit"):
        scheduler_of(2).add(request(0, [1] * 4, output=5))


def test_a_small_request_does_not_overtake_an_earlier_large_one():
    scheduler = scheduler_of(6)
    holder = admitted(scheduler, request(0, [1] * 7))
    small, large = scheduler.add(request(2, [2])), scheduler.add(request(1, [3] * 15))
    assert scheduler.admit() == []
    scheduler.remove(holder)
    assert scheduler.admit() == [large, small]


def test_a_long_prompt_is_cut_to_what_the_decoding_sequences_leave_of_the_budget():
    scheduler = scheduler_of(20, batch_tokens=8)
    first = decoding(scheduler, request(0, [1]))
    prompts = [admitted(scheduler, request(arrival, [2] * 20)) for arrival in (1, 2)]
    for prompt in prompts:
        scheduler.begin_prompt(prompt)
    assert scheduler.plan() == Step([(first, 1), (prompts[0], 7)])


def prompts_of(scheduler, *lengths):
    prompts = [admitted(scheduler, request(n, [n] * length)) for n, length in enumerate(lengths)]
    for prompt in prompts:
        scheduler.begin_prompt(prompt)
    return prompts


@pytest.mark.parametrize(
    ("lengths", "counts"),
    [
        ([1000, 30], [30, 30]),
        ([1000, 5], [24, 5]),
        ([1000, 900, 30, 40], [50, 0, 30, 20]),
        ([1000, 600], [100, 0]),
        ([80, 5, 200], [80, 5, 15]),
        ([103], [79]),
    ],
    ids=["passes", "tiny", "half-at-most", "not-far-shorter", "first-ends-now", "no-tiny-tail"],
)
def test_a_short_prompt_does_not_wait_for_all_of_a_long_one(lengths, counts):
    scheduler = scheduler_of(1000)
    prompts = prompts_of(scheduler, *lengths)
    batch = scheduler.plan().batch
    assert [dict(batch).get(prompt, 0) for prompt in prompts] == counts


@pytest.mark.parametrize(
    ("fixed_s", "token_s", "beside_streams", "alone"),
    [(0.005, 0.001, 144, 480), (0.02, 1e-5, 511, 512), (0.3, 1e-4, 511, 512), (0.5, 0.1, 48, 48)],
    ids=["cpu", "accelerator", "slow-to-launch", "large-model-on-a-cpu"],
)
def test_chunks_settle_at_what_fits_a_steps_time(fixed_s, token_s, beside_streams, alone):
    scheduler, step_size = scheduler_of(10_000, batch_tokens=512), StepSize()
    stream, (prompt,) = decoding(scheduler, request(9, [9])), prompts_of(scheduler, 30_000)
    step_size.observe(1, 0, fixed_s + token_s)

    def settled():
        for _ in range(10):
            batch = scheduler.plan(step_size).batch
            tokens = sum(count for _, count in batch)
            step_size.observe(tokens, dict(batch)[prompt], fixed_s + tokens * token_s)
        return dict(batch)[prompt]

    assert settled() == beside_streams
    scheduler.remove(stream)
    assert settled() == alone


@pytest.mark.parametrize(("prompts", "tokens"), [(1, 96), (2, 96), (3, 192), (8, 192)])
def test_a_backlog_of_prompts_gets_longer_steps(prompts, tokens):
    scheduler, step_size = scheduler_of(10_000, batch_tokens=512), StepSize()
    prompts_of(scheduler, *[500] * prompts)
    step_size.observe(1, 0, 0.08)
    step_size.observe(96, 96, 96 * 0.0044)
    assert sum(count for _, count in scheduler.plan(step_size).batch) == tokens


def test_a_full_cache_preempts_the_latest_arrival():
    scheduler = scheduler_of(3)
    late, early = (decoding(scheduler, request(n, [n] * 3, output=9)) for n in (5, 4))
    for sequence in (late, early):
        draw(scheduler, sequence)
    assert scheduler.plan() == Step([(early, 1)])
    assert scheduler.take_preempted() == [late]


@pytest.mark.parametrize("has_begun_prompt", [False, True])
def test_a_later_request_that_holds_blocks_and_has_not_started_goes_first(has_begun_prompt):
    scheduler = scheduler_of(6)
    early = decoding(scheduler, request(0, [1] * 3, output=20))
    late = admitted(scheduler, request(1, [3] * 15))
    if has_begun_prompt:
        scheduler.begin_prompt(late)
    for _ in range(5):
        scheduler.plan()
        draw(scheduler, early)
    assert scheduler.plan() == Step([(early, 1)])
    assert scheduler.take_preempted() == [late]


@pytest.mark.parametrize("suspects", [1, 255])
def test_suspects_take_a_bounded_share_of_the_steps_and_take_them_in_turn(suspects):
    scheduler = Scheduler(Limits(1024, 16, 512, 256), decodes=True)
    for arrival in range(256):
        isolation = Isolation(f"group-{arrival % 16}", 0, 1000) if arrival < suspects else None
        decoding(scheduler, request(arrival, [1], isolation=isolation))
    groups = [scheduler.plan().group for _ in range(800)]
    assert 100 <= sum(map(bool, groups)) <= 100 + BURST_STEPS
    assert not any(map(all, pairwise(groups)))
    turns = Counter(filter(None, groups)).values()
    assert len(turns) == min(suspects, 16)
    assert max(turns) - min(turns) <= 1


def test_a_sequence_ends_at_a_stop_token_or_at_its_length():
    scheduler = scheduler_of(8)
    one, two = (decoding(scheduler, request(arrival, [1], output=3)) for arrival in (0, 1))
    assert [draw(scheduler, one), draw(scheduler, one)] == [None, "length"]
    assert draw(scheduler, two, STOP_TOKEN) == "stop"


@pytest.mark.parametrize(
    ("tokens", "digest", "cached"),
    [([1] * 13, "a", 12), ([1] * 12, "a", 8), ([1] * 13, "b", 4), ([2] + [1] * 12, "a", 0)],
    ids=["longer", "all-but-the-last-token", "another-image", "another-beginning"],
)
def test_the_prefix_cache_gives_the_whole_blocks_that_are_the_same(tokens, digest, cached):
    scheduler = scheduler_of(20)
    scheduler.remove(decoding(scheduler, request(0, [1] * 12, images=(Image("a", 4, LAYOUT),))))
    again = request(1, tokens, images=(Image(digest, 4, LAYOUT),))
    assert admitted(scheduler, again).cached == cached


@pytest.mark.parametrize("why", ["unverified", "spoiled", "turned off"])
def test_only_verified_and_sound_blocks_are_cached_and_only_if_the_cache_is_on(why):
    scheduler = scheduler_of(20, prefix_cache=why != "turned off")
    sequence = admitted(scheduler, request(0, [1] * 9))
    scheduler.advance(sequence, 8)
    if why != "unverified":
        draw(scheduler, sequence)
    scheduler.remove(sequence, spoiled=why == "spoiled")
    assert admitted(scheduler, request(1, [1] * 9)).cached == 0


def test_a_prompt_takes_what_another_has_computed_since_it_was_admitted():
    scheduler = scheduler_of(20)
    first, second = (admitted(scheduler, request(arrival, [1] * 9)) for arrival in (0, 1))
    draw(scheduler, first)
    scheduler.begin_prompt(second)
    assert scheduler.plan() == Step([(first, 1), (second, 1)])


@seeded(200)
def test_in_any_order_of_events_each_request_reads_its_own_kv_ends_once_and_leaks_nothing(random):
    engine = Engine(random)
    pool = engine.scheduler.pool
    for _ in range(150):
        engine.happen()
        used = {block for job in engine.jobs.values() for block in job.sequence.blocks}
        assert len(used) + pool.free == pool.size
        holders = engine.in_state(State.HELD, State.PROMPT, State.DECODING)
        assert len(holders) <= engine.limits.max_sequences
    for _ in range(2000):
        if len(engine.outcomes) < engine.arrivals:
            engine.peers_move()
            engine.advance()

    assert engine.outcomes == dict.fromkeys(range(engine.arrivals), 1)
    assert sorted(pool.allocate() for _ in range(pool.free)) == list(range(pool.size))
