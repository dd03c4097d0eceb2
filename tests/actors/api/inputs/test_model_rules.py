from types import SimpleNamespace

import pytest

from actors.api.inputs.model_rules import Defaults, ModelRules
from npu.config.spec import ModelError


def defaults_of(folder, saved):
    if saved is not None:
        (folder / "generation_config.json").write_bytes(saved)
    model = SimpleNamespace(folder=str(folder), vision=None, sampling=None)
    model.text = SimpleNamespace(vocab=9)
    return ModelRules.of(model).defaults


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (None, Defaults()),
        (b'\xef\xbb\xbf{"top_k": 20,\r\n "top_p": null, "bos_token_id": 1}', Defaults(top_k=20)),
    ],
)
def test_what_the_generation_config_leaves_out_keeps_openais_default(tmp_path, saved, expected):
    assert defaults_of(tmp_path, saved) == expected


@pytest.mark.parametrize(("saved", "words"), [(b'{"top_p": 7}', "top_p"), (b"[]", "object")])
def test_a_generation_config_that_would_harm_every_request_is_refused(tmp_path, saved, words):
    with pytest.raises(ModelError, match=f"generation_config.json.*{words}"):
        defaults_of(tmp_path, saved)
