import secrets

import pytest

from actors.api.inputs.messages import RequestImage
from actors.api.inputs.query import Prompt, plan_queries
from npu.models.idefics3.tiling import Tiling


@pytest.fixture
def plan(chat_request):
    def plan(prompt={}, **fields):  # noqa: B006
        prompts = [Prompt(**{"runs": [[1]], "param": "prompt", **prompt})]
        return plan_queries(
            prompts, chat_request("a", **fields).options, (2,), secrets.randbits(64)
        )

    return plan


def test_a_retry_has_the_same_content_hash_though_it_draws_another_seed(plan):
    [first], [retry] = plan(), plan(stream=True)
    assert first.content_hash == retry.content_hash
    assert first.sampling.seed != retry.sampling.seed


def test_whatever_an_actor_is_shown_changes_the_content_hash(plan):
    prompts = [
        {},
        {"runs": [[1], [2]]},
        {"runs": [[1, 2], []]},
        {"images": [RequestImage(b"b", "")]},
        {"images": [RequestImage(b"a", "")]},
        {"resolution": Tiling(512, 512, split=False)},
        {"wants_scores": True},
        {"grammar": "a"},
    ]
    fields = [
        {"seed": 0},
        {"temperature": 0},
        {"top_p": 0.5},
        {"top_k": 1},
        {"logit_bias": {"1": 1}},
        {"frequency_penalty": 1},
        {"min_tokens": 1},
        {"stop_token_ids": [1]},
    ]
    queries = [*map(plan, prompts), *(plan(**each) for each in fields)]
    assert len({query.content_hash for [query] in queries}) == len(queries)


def test_the_choices_of_neighbouring_seeds_share_no_seed(plan):
    seeds = [query.sampling.seed for seed in (-1, 0, 1) for query in plan(seed=seed, n=128)]
    assert len(set(seeds)) == len(seeds)
    assert all(0 <= seed < 2**64 for seed in seeds)
