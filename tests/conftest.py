"""Fixtures for all tests: the models, and the outside data that some of them need."""

import csv
import os
import shutil
from pathlib import Path

import pytest

from npu.config import hub
from npu.platform.threads import worker_env

# As in a worker, and before torch loads: spinning threads make a busy machine ten times slower.
os.environ.update(worker_env())
# Before anything imports Triton, which reads it then.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure(config):
    config.pluginmanager.import_plugin("tests.server_logs")
    if config.pluginmanager.has_plugin("xdist"):
        config.pluginmanager.import_plugin("tests.scheduling")


@pytest.fixture(scope="session")
def shared_data():
    """Photos and schemas that belong to others, and so lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside test data is not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def photos(shared_data):
    """(image bytes, question, true answer), by the photo's name."""
    with (shared_data / "photos" / "questions.csv").open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    return {
        Path(name).stem: ((shared_data / "photos" / name).read_bytes(), question, answer)
        for name, question, answer in rows
    }


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """SmolVLM with few, small, random layers and a long context: for tests of all but answers."""
    import torch
    from transformers import AutoConfig, Idefics3ForConditionalGeneration

    real, folder = hub.locate(VISION_MODEL), tmp_path_factory.mktemp("tiny-model")
    config = AutoConfig.from_pretrained(real)
    shared = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128}
    config.vision_config.update({**shared, "num_attention_heads": 1})
    config.text_config.update({**shared, "num_attention_heads": 2, "num_key_value_heads": 1})
    config.text_config.update({"head_dim": 32, "max_position_embeddings": 131072})
    config.text_config.initializer_range = 0.3  # peaked logits, which a wrong KV would change
    torch.manual_seed(0)
    Idefics3ForConditionalGeneration(config).float().save_pretrained(folder)
    for file in real.glob("*.json"):
        if file.name != "config.json":
            shutil.copyfile(file, folder / file.name)
    return folder
