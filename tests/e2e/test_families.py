"""Through HTTP, each family's float32 log-probabilities are transformers', by every route."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from bench.checkpoints import builders, experts
from bench.checkpoints.qwen3_5 import qwen3_5
from bench.checkpoints.qwen3_vl import qwen3_vl
from bench.checkpoints.smolvlm2 import smolvlm2
from tests.e2e.harness import idle
from tests.e2e.parity import BRIEF, CHECKS, serve
from tests.oracle import Oracle, SmolOracle


@dataclass(frozen=True)
class Case:
    # Writes a checkpoint in the folder that it is given, and returns where it is.
    build: Callable[[Path], Path]
    # The checks for each pair of prefill's and decode's ranks. Each pair costs a server.
    trees: dict = field(default_factory=lambda: {(1, 1): CHECKS, (4, 2): CHECKS, (2, 4): BRIEF})
    overrides: tuple[str, ...] = ()
    # Makes the reference from the checkpoint's folder.
    oracle: Callable[[Path], Oracle] = Oracle
    tolerance: float = 1e-3


# These have Qwen2.5-VL's parts, so that family stands for them in the long checks.
_LIKE_LLAMA = {(1, 1): BRIEF, (2, 4): BRIEF}
# These join the parts of two families, each of which has the long checks on several ranks.
_LIKE_ANOTHER = {(1, 1): CHECKS, (2, 4): BRIEF}

CASES = {
    "llama3": Case(builders.llama3, _LIKE_LLAMA),
    "qwen2": Case(builders.qwen2, _LIKE_LLAMA),
    "qwen3": Case(builders.qwen3, _LIKE_LLAMA),
    # test_qwen2_5_vl.py has it with one rank.
    "qwen2.5-vl": Case(builders.qwen2_5_vl, {(2, 4): BRIEF, (4, 2): CHECKS}),
    # The store holds only one of two images, so they reach prefill in batches.
    "qwen3-vl": Case(qwen3_vl, overrides=("transfer.capacity_mb=0.4",)),
    "qwen3.5": Case(qwen3_5),
    "qwen3-moe": Case(experts.qwen3_moe),
    "qwen3-vl-moe": Case(experts.qwen3_vl_moe, _LIKE_ANOTHER),
    "qwen3.5-moe": Case(experts.qwen3_5_moe, _LIKE_ANOTHER),
    "smolvlm2": Case(smolvlm2, oracle=SmolOracle),
}
# Also with one rank: qwen3.5 and qwen3-moe cover most of their code.
_HEAVY = ("qwen3-vl", "qwen3-vl-moe", "qwen3.5-moe", "smolvlm2")


def _trees():
    for name, case in CASES.items():
        for tree in case.trees:
            marks = [pytest.mark.heavy] if max(tree) > 1 or name in _HEAVY else []
            yield pytest.param(case, tree, id="{}-{}-to-{}".format(name, *tree), marks=marks)


@pytest.mark.parametrize(("case", "tree"), list(_trees()))
async def test_a_family_answers_as_transformers_does(case, tree, tmp_path, session):
    folder = case.build(tmp_path)
    reference = {"oracle": case.oracle(folder), "tolerance": case.tolerance}
    with serve(folder, *tree, *case.overrides, **reference) as served:
        for check in case.trees[tree]:
            await check(served, session)
        await idle(served.server)

        if not served.sees:
            actors = served.server.actors()
            assert not any(name.startswith("encoder") for name in actors)
            for actor in actors.values():
                assert "/PIL/" not in _mapped_files(actor["pid"])


def _mapped_files(pid):
    return Path(f"/proc/{pid}/maps").read_text()
