import json

import pytest

from actors.api.errors import ApiError
from actors.api.inputs.model_rules import ModelRules
from actors.api.openai.request.completion import MAX_CHOICES, parse_completion


def parse(**fields):
    return parse_completion(json.dumps({"prompt": "a", **fields}).encode(), ModelRules(1000))


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ["a"]), ([0, 999], [[0, 999]]), (["a", "b"], ["a", "b"]), ([[1], [2]], [[1], [2]])],
)
def test_a_prompt_is_text_or_token_ids_or_a_batch_of_either(prompt, prompts):
    assert parse(prompt=prompt).prompts == prompts


def test_logprobs_of_zero_asks_for_the_chosen_tokens_alone():
    asked = [parse(logprobs=value).options for value in (None, False, 0, 5)]
    got = [(options.logprobs, options.sampling.top_logprobs) for options in asked]
    assert got == [(False, 0), (False, 0), (True, 0), (True, 5)]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1000]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [True]}, "prompt[0]"),
        ({"prompt": [[1], [-1]]}, "prompt[1]"),
        ({"prompt": ["a"] * MAX_CHOICES, "n": 2}, "prompt"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"logprobs": 21}, "logprobs"),
        ({"suffix": "b"}, "suffix"),
    ],
)
def test_a_bad_value_is_refused_with_the_path_to_it(fields, param):
    with pytest.raises(ApiError) as caught:
        parse(**fields)
    assert (caught.value.status, caught.value.param) == (400, param)
