"""Small random checkpoints, written by transformers, and the real models."""

import shutil

import pytest
import torch
import transformers

from bench.checkpoints.builders import randomize
from npu.config import hub


def download(name):
    folder = hub.locate(name)
    hub.fetch_weights(name, folder, lambda: None)
    return folder


@pytest.fixture(scope="session")
def smollm():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smolvlm():
    return download("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def make_llama(tmp_path_factory):
    def make(dtype=torch.float32, **options):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=211,
            hidden_size=54,
            intermediate_size=75,
            num_hidden_layers=3,
            num_attention_heads=6,
            num_key_value_heads=2,
            head_dim=20,
            max_position_embeddings=512,
            rope_parameters={"rope_type": "default", "rope_theta": 5000.0},
            **options,
        )
        folder = tmp_path_factory.mktemp("llama")
        model = randomize(transformers.LlamaForCausalLM(config)).to(dtype)
        model.save_pretrained(folder, max_shard_size="100KB")
        return folder

    return make


@pytest.fixture(scope="session")
def tiny_llama(make_llama):
    return make_llama(attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="session")
def tiny_idefics(tmp_path_factory, smolvlm):
    """SmolVLM's tokenizer over tiles of 48 pixels, each 6 patches a side and 9 rows."""
    torch.manual_seed(0)
    shape = {"intermediate_size": 45, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": 49280, "hidden_size": 24, **shape},
        vision_config={"hidden_size": 36, "image_size": 48, "patch_size": 8, **shape},
        image_token_id=49190,
        pad_token_id=2,
        scale_factor=2,
    )
    folder = tmp_path_factory.mktemp("idefics")
    randomize(transformers.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(
        smolvlm, size={"longest_edge": 144}, max_image_size={"longest_edge": 48}, image_seq_len=9
    ).save_pretrained(folder)
    return folder


@pytest.fixture
def copy_of(tmp_path):
    """A model's folder that a test may damage."""

    def copy(folder, weights=False):
        ignore = None if weights else shutil.ignore_patterns("*.safetensors")
        return shutil.copytree(folder, tmp_path / "model", ignore=ignore)

    return copy
