"""What a conf's [speculation] makes of the model, the fingerprint and the memory plan."""

import json

import pytest

from actors.planning.devices import model_for
from actors.planning.download import pin_weights
from actors.planning.memory_plan import Sizes
from actors.topology import build_tree
from bench.checkpoints.builders import llama3, qwen2, qwen3
from bench.checkpoints.qwen3_5 import qwen3_5
from conf.loader import ConfError, load
from npu.config import footprint
from npu.config.identity import fingerprint
from npu.config.spec import ModelError
from npu.distributed.shard import Shard
from supervisor.runtime.clock import AwakeClock
from supervisor.tree.spec import actors

ROLES = ("prefill", "decode")
CARDS = ("model.device=npu", "memory.cards_mb=[8000, 8000, 8000]")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen2(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    return qwen3(tmp_path_factory.mktemp("draft"), num_hidden_layers=1)


def planned(folder, *settings):
    conf = load(None, [f"model.name={folder}", "model.device=cpu", *settings])
    return conf, model_for(conf, folder, for_plan=True)


def test_the_default_is_the_lookup_on_the_cpu_and_nothing_on_cards(folder, draft):
    def methods(*settings):
        engines = [e for e in actors(build_tree(*planned(folder, *settings))) if e.role in ROLES]
        return [each.args.speculation.method for each in engines]

    assert methods() == ["none", "ngram"]
    assert methods(*CARDS) == ["none", "none"]
    assert methods(*CARDS, f"speculation.model={draft}") == ["none", "draft"]
    assert planned(folder, f"speculation.model={draft}", "speculation.method=none")[1].draft is None


def test_rank_0_of_decode_holds_the_whole_draft_and_its_kv(folder, draft):
    def needs(*settings):
        conf, model = planned(folder, *CARDS, "decode.tensor_parallel=2", *settings)
        every = (need for device in Sizes.of(conf, model).devices for need in device.needs)
        return model, {need.name: (need.weights, need.block_bytes) for need in every}

    (_, without), (model, found) = needs(), needs(f"speculation.model={draft}")
    whole = model.draft, Shard.of(model.draft)
    weights, block_bytes = without["decode-0.rank-0"]
    weights += footprint.language_weights(*whole).total
    block_bytes += footprint.kv_block_bytes(*whole)
    assert found == without | {"decode-0.rank-0": (weights, block_bytes)}


async def test_the_fingerprint_covers_the_draft(folder, draft):
    async def of(*settings):
        await pin_weights(model := planned(folder, *settings)[1], AwakeClock(), 30)
        return fingerprint(model)

    assert await of() == await of("speculation.method=none")
    drafts = [await of(f"speculation.model={each}") for each in (draft, folder)]
    assert len({await of(), *drafts}) == 3


def test_what_cannot_speculate_is_refused_with_the_cure(folder, tmp_path):
    other = llama3(tmp_path / "llama")
    pieces = json.loads((other / "tokenizer.json").read_text())["model"]["vocab"]
    with pytest.raises(ModelError, match=r"vocabulary: token \d+ is .+ same family") as refusal:
        planned(folder, f"speculation.model={other}")
    assert any(f"and {piece!r} in the draft" in str(refusal.value) for piece in pieces)
    with pytest.raises(ModelError, match=r"has a recurrent state.+\"mtp\""):
        planned(folder, f"speculation.model={qwen3_5(tmp_path / 'hybrid')}")
    with pytest.raises(ModelError, match=r"^speculation\.model: there is no folder"):
        planned(folder, f"speculation.model={tmp_path}/absent")
    with pytest.raises(ModelError, match="Qwen2ForCausalLM has no head"):
        planned(folder, "speculation.method=mtp")
    with pytest.raises(ConfError, match=r"speculation\.model must name"):
        planned(folder, "speculation.method=draft")
