"""One stream's decoding speed, as a share of what the device's memory bandwidth allows.

The model has random weights in the shape of Qwen2.5-VL-7B's language half. It runs in this
process, so the figure has a step's whole cost, and not the scheduler's or the API's.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from actors.planning.devices import model_for
from conf.loader import load
from npu.batch import Chunk, Sampling, Steps
from npu.config import footprint
from npu.config.spec import DTYPE_BYTES, ModelSpec
from npu.distributed.shard import Shard
from npu.runner.language import LanguageRunner

_HIDDEN, _INNER, _HEADS, _KV_HEADS, _HEAD_DIM, _VOCAB = 3584, 18944, 28, 4, 128, 152064
_PROMPT, _TOKENS = 128, 128
_COPY_BYTES = 1 << 30


def write_checkpoint(folder: Path, layers: int, shrink: int) -> None:
    """A file to a layer. `shrink` divides the MLP's width and the vocabulary."""
    inner, vocab, kv = _INNER // shrink, _VOCAB // shrink, _KV_HEADS * _HEAD_DIM

    def noise(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.02, 0.02)

    layer = {f"{name}_layernorm.weight": 1 + noise(_HIDDEN) for name in ("input", "post_attention")}
    for name, outputs in {"q": _HIDDEN, "k": kv, "v": kv}.items():
        layer[f"self_attn.{name}_proj.weight"] = noise(outputs, _HIDDEN)
        layer[f"self_attn.{name}_proj.bias"] = noise(outputs)
    layer["self_attn.o_proj.weight"] = noise(_HIDDEN, _HIDDEN)
    layer |= {f"mlp.{name}_proj.weight": noise(inner, _HIDDEN) for name in ("gate", "up")}
    layer["mlp.down_proj.weight"] = noise(_HIDDEN, inner)
    ends = {f"{name}.weight": noise(vocab, _HIDDEN) for name in ("model.embed_tokens", "lm_head")}
    files = [{f"model.layers.{i}.{name}": t for name, t in layer.items()} for i in range(layers)]
    weight_map: dict[str, str] = {}
    for index, tensors in enumerate([*files, ends | {"model.norm.weight": 1 + noise(_HIDDEN)}]):
        save_file(tensors, folder / f"{index}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    config = {
        "architectures": ["Qwen2ForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": _HIDDEN,
        "intermediate_size": inner,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "vocab_size": vocab,
    }
    (folder / "config.json").write_text(json.dumps(config))


def step_seconds(spec: ModelSpec, graphs: bool) -> tuple[float, str]:
    """The median of greedy steps after a short prompt, and what ran them."""
    blocks = list(range((_PROMPT + _TOKENS) // spec.block_size))
    steps = Steps(_PROMPT, 1, graphs)
    runner = LanguageRunner(spec, num_blocks=len(blocks), tick=lambda _: None, steps=steps)
    runner.warm_up()
    runner.capture_graphs()
    chunk, times = Chunk(range(_PROMPT), 0, blocks, Sampling()), []
    for position in range(_PROMPT, _PROMPT + _TOKENS):
        started = time.perf_counter()
        [draw] = runner.step([chunk])
        times.append(time.perf_counter() - started)
        assert draw is not None and draw.logprob <= 0, "the logits were NaN"
        chunk = Chunk([draw.token], position, blocks, Sampling())
    return statistics.median(times[1:]), runner.description


def copy_bytes_per_s(device: str) -> float:
    """The best of several large copies, each of which reads every byte and writes it."""
    source, target = torch.zeros(2, _COPY_BYTES // 4, device=device)
    times = []
    for _ in range(8):
        started = time.perf_counter()
        target.copy_(source)[0].item()
        times.append(time.perf_counter() - started)
    return 2 * _COPY_BYTES / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="as Vigil's"
    )
    parser.add_argument("--peak-gb-s", type=float, help="the bandwidth on the card's data sheet")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--shrink", type=int, default=1, help="for a trial: divides the widths")
    flags = parser.parse_args()
    conf = load(None, ["model.name=random", *flags.set])
    with tempfile.TemporaryDirectory(prefix="vigil-7b-") as folder:
        write_checkpoint(Path(folder), flags.layers, flags.shrink)
        spec = model_for(conf, folder)
        seconds, description = step_seconds(spec, conf.engine_for("decode").graphs)
    # A step reads one row of the embedding table, and all the other weights.
    read = footprint.language_weights(spec, Shard.of(spec)).total
    read -= spec.text.vocab * _HIDDEN * DTYPE_BYTES[spec.dtype]
    print(description)
    print(
        f"{1 / seconds:.1f} tokens/s, of {read / 1e9:.2f} GB each: {read / seconds / 1e9:.1f} GB/s"
    )
    limits = {"a copy on the device": copy_bytes_per_s(spec.device)}
    limits |= {"the data sheet": flags.peak_gb_s * 1e9} if flags.peak_gb_s else {}
    for name, limit in limits.items():
        print(f"{read / seconds / limit:.0%} of the {limit / 1e9:.1f} GB/s of {name}")


if __name__ == "__main__":
    main()
