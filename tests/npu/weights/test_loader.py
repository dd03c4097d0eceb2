"""Reading a checkpoint: slices, what they cost in memory, progress, and damaged files."""

import json
import logging
import os
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save_file

from bench.checkpoints.builders import qwen2_5_vl
from npu.backends.cpu.builds import is_built, supported_instruction_sets
from npu.config import footprint
from npu.config.spec import ModelError, read_spec
from npu.distributed.shard import Shard
from npu.runner.language import LanguageRunner
from npu.runner.vision import VisionRunner
from npu.weights import loader
from npu.weights import safetensors as tensor_file
from npu.weights.loader import Checkpoint
from tests.published import GPTQ, write_config, write_zeros

NATIVE = any(map(is_built, supported_instruction_sets()))
MATRIX = torch.arange(35 * 22.0).view(35, 22)


@pytest.fixture
def folder(tmp_path):
    write_config(tmp_path, "llama-3.2-1b-cpu")
    tensors = {"a.weight": MATRIX, "a.bias": torch.arange(35.0)}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


def checkpoint(folder, dtype="float32", tick=len):
    return Checkpoint(read_spec(folder, dtype), tick)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("rows", [range(35), range(9, 32), range(34, 35)])
@pytest.mark.parametrize("columns", [range(22), range(7), range(7, 22)])
@pytest.mark.parametrize("gap", [1, 1000])
def test_a_slice_is_right_in_any_number_of_pieces(folder, monkeypatch, dtype, rows, columns, gap):
    monkeypatch.setattr(tensor_file, "_PIECE_BYTES", 250)
    monkeypatch.setattr(tensor_file, "_GAP_BYTES", gap)
    part = checkpoint(folder, dtype).projection("a", 35, 22, True, rows=rows, columns=columns)
    part = part.read()
    assert part.weight.dtype == getattr(torch, dtype)
    assert torch.equal(part.weight.float(), MATRIX[rows][:, columns])
    # The ranks' results are summed, and the sum must have the bias once.
    assert part.bias is None if columns.start else part.bias.tolist() == list(rows)


def test_a_slice_of_short_rows_takes_one_read_and_not_one_for_each(folder, monkeypatch):
    monkeypatch.setattr(os, "preadv", preadv := Mock(wraps=os.preadv))
    checkpoint(folder).tensor("a.weight", 35, 22, columns=range(7, 14)).read()
    assert preadv.call_count == 1


def test_a_tensor_at_an_odd_offset_is_read(folder):
    data = (folder / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" "
    (folder / "model.safetensors").write_bytes(header + data[8 + length :])
    tensor = checkpoint(folder).tensor("a.weight", 35, 22).read()
    assert torch.equal(tensor, MATRIX)
    assert tensor.data_ptr() % 4 == 0


@pytest.mark.parametrize("columns", [None, range(21)])
def test_a_large_tensor_shows_progress_while_it_is_read(folder, monkeypatch, caplog, columns):
    monkeypatch.setattr(tensor_file, "_PIECE_BYTES", 5 * 22 * 4)
    monkeypatch.setattr(loader, "_REPORT_INTERVAL_S", 0)
    ticks = []
    opened = checkpoint(folder, tick=ticks.append)
    with caplog.at_level(logging.INFO):
        opened.tensor("a.weight", 35, 22, columns=columns).read()
        opened.vector("a.bias", 35).read()
        opened.finish()
    assert ticks == ["a.weight"] * 7 + ["a.bias"]
    counts = [message.partition(" tensors")[0] for message in caplog.messages]
    assert counts == ["loaded 0 of 2"] * 7 + ["loaded 1 of 2", "loaded 2 of 2"]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: data[:-1], "ends before .* cut short"),
        (lambda data: b"", "cannot read"),
        (
            lambda data: b"version https://git-lfs.github.com/spec/v1\n",
            "Git LFS pointer.*git lfs pull",
        ),
        (lambda data: bytes(len(data)), "safetensors header.*Download it again"),
        (lambda data: data.replace(b"[35,22]", b"[35,23]"), "do not suit the shape of a.weight"),
        (lambda data: data.replace(b"[35,22]", b"[35,22}"), "cannot read .*JSON"),
        (lambda data: data.replace(b"[35,22]", b"[22,35]"), r"F32 \[22, 35\].*\[35, 22\]"),
        (lambda data: data.replace(b"F32", b"U32"), "U32 .* floats"),
    ],
)
def test_a_damaged_file_is_one_line(folder, damage, complaint):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=complaint):
        checkpoint(folder).tensor("a.weight", 35, 22)


def add_file(folder, name):
    save_file({name: torch.zeros(3)}, folder / "extra.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"]["extra"] = "extra.safetensors"
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_an_extra_tensor_is_an_error_of_the_part_that_it_belongs_to(tmp_path):
    spec = read_spec(qwen2_5_vl(tmp_path))
    language = partial(LanguageRunner, spec, num_blocks=1, tick=len)
    vision = partial(VisionRunner, spec, tick=len)
    for name, refuses, loads in [
        ("model.layers.2.input_layernorm.weight", language, vision),
        ("visual.blocks.0.attn.gate", vision, language),
    ]:
        add_file(tmp_path, name)
        loads()
        with pytest.raises(ModelError, match=f"has {name}, which config.json does not imply"):
            refuses()
    add_file(tmp_path, "model.layers.0.self_attn.rotary_emb.inv_freq")
    language()
    add_file(tmp_path, "model.norm.weight")
    with pytest.raises(ModelError, match=r"model\.norm\.weight in two"):
        language()


PEAK = """
import re, sys, torch
from npu.backends.choice import choose_backend
from npu.models.decoder import Decoder
from npu.distributed.shard import Shard
from npu.config.spec import read_spec
from npu.weights.loader import Checkpoint

def status(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10

def load(folder):
    spec = read_spec(folder)
    backend = choose_backend("auto", spec.dtype, len)
    return Decoder(spec, Shard.of(spec, 1, 4), Checkpoint(spec, len), backend)

kept = []
for folder in sys.argv[1:]:
    open("/proc/self/clear_refs", "w").write("5")  # resets the peak
    before = status("VmRSS")
    kept.append(load(folder))
    print(status("VmHWM") - before)
"""


@pytest.mark.skipif(not NATIVE, reason="the reference back end widens its matrices")
def test_a_rank_never_holds_much_more_than_its_share(tmp_path):
    shape = {"num_hidden_layers": 1, "vocab_size": 16384, "intermediate_size": 32768}
    folders = [
        write_zeros(write_config(tmp_path / name, "llama-3.2-1b-cpu", **shape, **changes))
        for name, changes in {"floats": {}, "gptq": {"quantization_config": GPTQ}}.items()
    ]
    command = [sys.executable, "-c", PEAK, *folders]
    peaks = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.split()
    for folder, peak in zip(folders, map(int, peaks), strict=True):
        spec = read_spec(folder)
        share = footprint.language_weights(spec, Shard.of(spec, 1, 4)).total
        assert 0.8 * share < peak < 1.4 * share
