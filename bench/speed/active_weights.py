"""One stream's speed, as a share of what the memory allows for the weights that a token reads.

    python -m bench.speed.active_weights moe-3b qwen3.5-2b

For each model it writes a random checkpoint in bfloat16, and serves it with one engine. The 3B
needs 7 GB in the temporary folder, and as much memory.
"""

import asyncio
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.checkpoints import full_size
from bench.load import LoadError, positive
from bench.speed.flags import make_parser
from bench.speed.limits import Peaks
from bench.speed.side import Side
from npu.config.parts.manifest import Matrix, PerExpert, declared
from npu.config.spec import DTYPE_BYTES, ModelSpec
from npu.distributed.shard import Shard
from supervisor.drill.machine import describe_cpu
from supervisor.drill.prompts import Prompts
from supervisor.drill.server import Server, ServerError

_TOKENS = 96
_SETTINGS = (
    *("prefill.replicas=0", "model.max_len=2048", "engine.max_sequences=4"),
    # A random model repeats itself, so drafts would give several tokens for each read.
    "speculation.method=none",
)


def active_weights(spec: ModelSpec) -> int:
    """The weights of the matrices that one token is multiplied by."""
    text, shard = spec.text, Shard.of(spec)
    count = text.vocab * text.hidden
    for tensor in declared(tuple(part.tensors(text, shard) for part in text.parts)):
        if isinstance(tensor, Matrix):
            count += tensor.own_outputs * tensor.own_inputs
        elif isinstance(tensor, PerExpert) and text.experts:
            count += text.experts.top_k * tensor.matrix.outputs * tensor.matrix.inputs
    return count


async def _tokens_per_s(url: str, rounds: int, peaks: Peaks) -> list[float]:
    """Few of the random model's tokens have text, so a one-token answer times the prompt."""
    side, prompts, rates = Side("Vigil", url), Prompts(), []
    await side.greet()
    for _ in range(rounds):
        await asyncio.to_thread(peaks.measure)
        short = await side.run([prompts.messages(2)], 1)
        long = await side.run([prompts.messages(2)], 1 + _TOKENS)
        rates.append(_TOKENS / (long.wall_s - short.wall_s))
    return rates


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("bench.speed.active_weights", __doc__)
    parser.add_argument("models", nargs="+", choices=full_size.CONFIGS)
    parser.add_argument("--layers", type=positive, help="fewer than the model has, to save memory")
    args = parser.parse_args(argv)
    print(f"On {describe_cpu()}. Medians of {args.rounds} rounds.")
    for name in args.models:
        config = full_size.CONFIGS[name] | (
            {"num_hidden_layers": args.layers} if args.layers else {}
        )
        with TemporaryDirectory() as folder:
            spec, peaks = full_size.write(Path(folder), config), Peaks()
            try:
                with Server(f"model.name={folder}", *_SETTINGS, *args.set) as server:
                    rates = asyncio.run(_tokens_per_s(server.url, args.rounds, peaks))
            except (LoadError, ServerError) as error:
                print(error, file=sys.stderr)
                return 1
        size, rate = active_weights(spec) * DTYPE_BYTES[spec.stored_dtype], statistics.median(rates)
        limit = peaks.limits(16).bytes_per_s
        print(
            f"{name}: {rate:.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f}), with "
            f"{size / 1e9:.2f} GB of active weights: {rate * size / limit:.0%} of the "
            f"{limit / 1e9:.0f} GB/s that the memory reached"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
