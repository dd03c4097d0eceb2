"""What rounding the weights at load costs in perplexity, on the CPU.

The text is cut into windows, and the second half of each is scored. llama.cpp's llama-perplexity
does the same, so its figures for the same file, `-c` and `--chunks` compare with these.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

from msgspec.structs import replace

from bench.load import positive
from npu.batch import Chunk, Scoring
from npu.config import hub
from npu.config.spec import BLOCK_SIZE, ModelSpec, read_spec
from npu.config.tokenizer_files import SavedTokenizer
from npu.runner.language import LanguageRunner

_TOPICS = ("objects", "execmodel", "exceptions", "import", "formatstrings", "debugger", "types")
_WEIGHTS = {"stored": None, "int8": "int8", "int4": "int4"}


def default_text() -> str:
    """Some of the Python language reference, which comes with the interpreter."""
    return "\n".join(topics[name] for name in _TOPICS)


def windows_of(spec: ModelSpec, text: str, length: int, count: int) -> list[list[int]]:
    tokenizer = SavedTokenizer(Path(spec.folder)).load()
    tokens = tokenizer.encode(text).ids
    if len(tokens) < length * count:
        raise ValueError(f"the text has {len(tokens)} tokens, and {length * count} are needed")
    return [tokens[i * length : (i + 1) * length] for i in range(count)]


def score(spec: ModelSpec, windows: Sequence[Sequence[int]]) -> tuple[list[float], int]:
    """The loss of each scored token, and the bytes of the weights that a step multiplies."""
    blocks, losses = range(math.ceil(len(windows[0]) / BLOCK_SIZE)), []
    runner = LanguageRunner(spec, num_blocks=len(blocks), tick=lambda _: None)
    for tokens in windows:
        half = len(tokens) // 2
        scoring = Scoring(tokens[half + 1 :])
        runner.step([Chunk(tokens[:half], 0, blocks)])
        runner.step([Chunk(tokens[half:-1], half, blocks, scoring=scoring)])
        losses += [-each.logprob for each in scoring.scores]
    matrices = (tensors for _, tensors in runner.store if "tensor" not in tensors)
    return losses, sum(each.nbytes for tensors in matrices for each in tensors.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--text", type=Path, help="by default, some of Python's reference")
    parser.add_argument("--window", type=positive, default=512, help="tokens in a window")
    parser.add_argument("--windows", type=positive, default=8)
    parser.add_argument("--weights", nargs="+", choices=_WEIGHTS, default=list(_WEIGHTS))
    options = parser.parse_args()

    folder = hub.locate(options.model)
    hub.fetch_weights(options.model, folder, lambda: None)
    spec = read_spec(folder)
    try:
        text = options.text.read_text() if options.text else default_text()
        windows = windows_of(spec, text, max(options.window, 6), options.windows)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    print(f"| weights | MB | perplexity | rise over {options.weights[0]} | standard error |")
    print("|---|---|---|---|---|")
    first: list[float] = []
    for name in options.weights:
        losses, size = score(replace(spec, quantize_at_load=_WEIGHTS[name]), windows)
        first = first or losses
        changes = [own - other for own, other in zip(losses, first, strict=True)]
        rise = math.expm1(statistics.fmean(changes))
        spread = statistics.stdev(changes) / math.sqrt(len(changes))
        perplexity = math.exp(statistics.fmean(losses))
        cells = f"{size / 1e6:.0f} | {perplexity:.4f} | {rise:.2%} | {spread:.2%}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
