import random
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from actors.api.lifecycle.prefix_key import History, PrefixKey
from actors.api.routing.policies import RoutingPolicy
from npu.config.spec import BLOCK_SIZE

TEMPLATE = [7] * BLOCK_SIZE


@dataclass(eq=False)
class Replica:
    load: int = 0
    history: History = field(default_factory=History)


class Stage:
    def __init__(self, policy, *loads):
        self.policy = RoutingPolicy(policy, random.Random(0))
        self.replicas = [Replica(load) for load in loads]

    def send(self, prefix_key=None):
        chosen = self.policy.choose(self.replicas, prefix_key or PrefixKey())
        self.policy.record(chosen, prefix_key or PrefixKey())
        return self.replicas.index(chosen)


def text(*blocks):
    """After a template, a block full of each of these tokens."""
    tokens = [token for token in blocks for _ in range(BLOCK_SIZE)]
    return PrefixKey.of_prompt([*TEMPLATE, *tokens, 0], (), BLOCK_SIZE)


def about_image(digest, question):
    tokens = [*TEMPLATE, *[9] * BLOCK_SIZE, *[question] * 40 * BLOCK_SIZE]
    image = SimpleNamespace(digest=digest, start=BLOCK_SIZE + 1)
    return PrefixKey.of_prompt(tokens, [image], BLOCK_SIZE)


def test_least_loaded_takes_the_replica_with_the_fewest_requests():
    assert Stage("least_loaded", 3, 1, 2).send() == 1


def test_round_robin_takes_turns_whatever_the_load_and_a_newcomer_joins_them():
    stage = Stage("round_robin", 9, 0, 0)
    assert [stage.send() for _ in range(4)] == [0, 1, 2, 0]
    stage.replicas.append(Replica())
    assert [stage.send() for _ in range(4)] == [3, 1, 2, 0]


def test_random_spreads_evenly_and_not_in_turn():
    stage = Stage("random", 9, 0, 0, 0)
    sent = [stage.send() for _ in range(2000)]
    assert all(400 < count < 600 for count in Counter(sent).values())
    assert sent[:8] != sent[8:16]


def test_cache_aware_sends_a_conversation_back_to_its_replica():
    stage = Stage("cache_aware", 0, 0, 0, 0)
    first = [stage.send(text(*[topic] * 8)) for topic in range(4)]
    assert first == [0, 1, 2, 3], "a shared template must not draw new prompts to one replica"
    assert [stage.send(text(*[topic] * 8, 50, 51)) for topic in (2, 0, 3)] == [2, 0, 3]


def test_cache_aware_follows_an_image_however_long_the_new_question():
    stage = Stage("cache_aware", 0, 0, 0)
    assert [stage.send(about_image(digest, 1)) for digest in "abc"] == [0, 1, 2]
    assert [stage.send(about_image(digest, 2)) for digest in "cba"] == [2, 1, 0]


@pytest.mark.parametrize(("block_size", "second"), [(16, 0), (128, 1)])
def test_cache_aware_follows_no_prefix_that_is_shorter_than_the_devices_block(block_size, second):
    stage = Stage("cache_aware", 0, 0)
    prefix_keys = (PrefixKey.of_prompt([7] * 100 + [end] * 100, (), block_size) for end in (1, 2))
    assert [stage.send(prefix_key) for prefix_key in prefix_keys] == [0, second]


def test_cache_aware_prefers_the_longest_match():
    stage = Stage("cache_aware", 0, 1)
    stage.replicas[0].history.add(text(1, 2))
    stage.replicas[1].history.add(text(1, 2, 3))
    assert stage.send(text(1, 2, 3, 4)) == 1


@pytest.mark.parametrize(
    ("loads", "chosen"), [((3, 0), 0), ((4, 0), 1), ((33, 20), 0), ((34, 20), 1)]
)
def test_cache_aware_leaves_an_overloaded_replica_alone(loads, chosen):
    stage = Stage("cache_aware", *loads)
    stage.replicas[0].history.add(PrefixKey.of_image("a"))
    assert stage.send(PrefixKey.of_image("a")) == chosen


def test_a_history_is_as_small_as_the_cache_and_loses_tails_first():
    history = History(most_marks=5)
    history.add(text(1, 2, 3))
    history.add(text(4, 5))
    assert (history.match(text(4, 5)), history.match(text(1, 2, 3))) == (3, 3)
    assert len(history.marks) == 5
