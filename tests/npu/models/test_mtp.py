"""The MTP head against transformers' own layer, fed as vLLM's Qwen3_5MTP feeds it."""

import copy

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file

from actors.planning.speculation import with_speculation
from bench.checkpoints.experts import qwen3_5_moe
from bench.checkpoints.mtp import with_mtp_head
from bench.checkpoints.qwen3_5 import qwen3_5
from conf.schema import MOST_DRAFT_TOKENS, SpeculationConf
from npu.backends import opening
from npu.backends.accelerator import Accelerator
from npu.batch import (
    EMPTY_STATE,
    KEPT_HIDDEN_STATES,
    Batch,
    Draft,
    PromptChunk,
    Sampling,
    SlotState,
    StatePages,
    Steps,
)
from npu.config import footprint
from npu.config.spec import ModelError, read_spec
from npu.distributed.shard import Shard
from npu.runner.dry_run import check_tensors
from npu.runner.language import LanguageRunner

MTP = SpeculationConf("mtp")
PROMPT = torch.randint(400, (45,), generator=torch.Generator().manual_seed(0)).tolist()
SLOT = SlotState(1, [3, 0, 2, 1], sampling=Sampling())


def head_tensors(folder):
    stored = load_file(min(folder.glob("*.safetensors")))
    return {name[4:]: each for name, each in stored.items() if name.startswith("mtp.")}


class Oracle:
    def __init__(self, folder):
        whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
        self.model, self.lm_head = whole.model.language_model, whole.lm_head
        self.own = head_tensors(folder)
        config = copy.deepcopy(self.model.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.head = type(self.model)(config).eval()
        assert self.head.load_state_dict(self.own, strict=False).missing_keys == [
            "embed_tokens.weight"
        ]

    @torch.no_grad()
    def guesses(self, tokens, count):
        """Each guess after `tokens`, with its log-probability."""
        hidden = self.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        hidden, tokens = torch.cat([torch.zeros_like(hidden[:1]), hidden]), list(tokens)
        for _ in range(count):
            parts = {"embedding": self.model.embed_tokens(torch.tensor(tokens)), "hidden": hidden}
            normed = [
                torch.rms_norm(x, x.shape[1:], 1 + self.own[f"pre_fc_norm_{name}.weight"], 1e-6)
                for name, x in parts.items()
            ]
            joined = torch.cat(normed, dim=1) @ self.own["fc.weight"].T
            last = self.head(inputs_embeds=joined[None]).last_hidden_state[0, -1:]
            logprob, token = self.lm_head(last)[0].log_softmax(0).max(0)
            yield int(token), pytest.approx(float(logprob), abs=2e-4)
            hidden, tokens = torch.cat([hidden, last]), [*tokens, int(token)]


@pytest.fixture(scope="module", params=[qwen3_5, qwen3_5_moe])
def folder(request, tmp_path_factory):
    return with_mtp_head(request.param(tmp_path_factory.mktemp("mtp")))


def run(runner, batch):
    return runner.collect(runner.launch(batch))[0]


def guesses(runner, tokens, count):
    token = tokens[-1]
    for position in range(len(tokens) - 1, len(tokens) - 1 + count):
        chunk = PromptChunk(1, [token], position, draws=True)
        [guess] = run(runner, Batch([SLOT], prompts=[chunk], is_draft=True))
        yield (token := guess.token), guess.logprob


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_head_guesses_as_its_reference_after_chunks_and_after_a_wrong_draft(
    folder, device, monkeypatch
):
    if device == "cuda":
        plain = Accelerator(torch.device("cpu"), "float32", len)
        monkeypatch.setattr(opening, "open_backend", lambda *_: plain)
    spec = with_speculation(replace(read_spec(folder), device=device), MTP, for_plan=False)
    runner = LanguageRunner(spec, num_blocks=4, tick=len, steps=Steps(64, 32, state_pages=8))
    oracle = Oracle(folder)

    first, second = PromptChunk(1, PROMPT[:20], 0, False), PromptChunk(1, PROMPT[20:], 20, True)
    run(runner, Batch([SLOT], prompts=[first], states=StatePages([EMPTY_STATE], [0])))
    [drawn] = run(runner, Batch(prompts=[second], states=StatePages([0], [1])))
    tokens = [*PROMPT, drawn.token]
    assert list(guesses(runner, tokens, 3)) == list(oracle.guesses(tokens, 3))

    step = Batch(slots=[1], positions=[45], states=StatePages([1], [2]))
    step.drafts = [Draft([0] * MOST_DRAFT_TOKENS)]
    [right] = run(runner, step)
    tokens.append(right.token)
    assert list(guesses(runner, tokens, 3)) == list(oracle.guesses(tokens, 3))
    assert KEPT_HIDDEN_STATES == MOST_DRAFT_TOKENS + 2


def test_the_plan_counts_the_head(folder):
    plain = read_spec(folder)
    spec = with_speculation(plain, MTP, for_plan=False)
    assert spec.kv_bytes_per_token * 2 == plain.kv_bytes_per_token * 3
    planned = [footprint.language_weights(each, Shard.of(each)).total for each in (spec, plain)]
    stored = sum(each.nbytes for each in head_tensors(folder).values())
    assert planned[0] - planned[1] == pytest.approx(stored, rel=0.01)
    check_tensors(spec)
    check_tensors(plain)


def test_a_checkpoint_without_the_head_is_refused(tmp_path):
    spec = with_speculation(read_spec(qwen3_5(tmp_path)), MTP, for_plan=False)
    with pytest.raises(ModelError, match=r'"mtp", but the checkpoint has no mtp\.\* tensors'):
        check_tensors(spec)
