"""The checks of `doctor --full`. They need no network: the model's weights are random."""

import asyncio
import os
import secrets
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import msgspec

from npu.config.spec import DType, ModelSpec, read_spec
from npu.full_check.messages import Answer, Limits
from npu.platform.survey import Card, run_module
from supervisor.commands.doctor.report import Failure, Report
from supervisor.commands.doctor.serving import ServingChecks
from supervisor.drill.server import Server

T = TypeVar("T")

_CHECKOUT = Path(__file__).parents[3]
_LAYERS, _TRIAL_LAYERS = 28, 2
# With less memory than this on all cards together, decode prefills for itself.
_MEMORY_FOR_PREFILL = 56 << 30
# In nats, at the mean and at worst. In 28 narrow layers, bfloat16's rounding gave a mean of 0.01,
# one missing MLP 0.035, and one wrong token of the prompt 0.4.
_MEAN_ERROR, _WORST_ERROR = 0.03, 0.15
_TEST_NAMES = {"npu": "ascend-device", "cuda": "cuda-device"}


@dataclass(frozen=True)
class FullCheck:
    report: Report
    kind: str
    cards: tuple[Card, ...]
    dtype: DType
    # The user's overrides of the server's conf.
    settings: list[str]
    # For a trial, every width of the model is divided by this.
    shrink: int

    def run(self) -> None:
        with tempfile.TemporaryDirectory(prefix="vigil-doctor-") as folder:
            self._prepare(Path(folder))
            if (Path(folder) / "tokenizer_config.json").exists():
                self._serve(Path(folder))

    def _prepare(self, folder: Path) -> None:
        """The checkpoint is written while the device tests run."""
        layers = _LAYERS if self.shrink == 1 else _TRIAL_LAYERS
        arguments = ("npu.full_check.random_model", folder, layers, self.shrink)
        with ThreadPoolExecutor(1) as pool:
            written = pool.submit(self._run, 150, *arguments)
            with self.report.section("device tests"):
                self._device_tests()
        with self.report.section("a random checkpoint"):
            written.result()
            size = sum(file.stat().st_size for file in folder.iterdir())
            shape = "" if self.shrink == 1 else f", {self.shrink} times narrower"
            self.report.say(f"  Qwen2.5-VL-7B{shape}: {size / 1e9:.2f} GB in {folder.parent}")

    def _device_tests(self) -> None:
        tests = _CHECKOUT / "tests" / "npu" / "backends"
        if not self.cards or self.shrink > 1:
            self.report.say("  not run in a trial")
        elif not tests.is_dir() or not all(map(find_spec, ("pytest", "xdist"))):
            self.report.say("  not run: they need Vigil's checkout, pytest and pytest-xdist")
        else:
            workers = str(min(len(os.sched_getaffinity(0)), 12))
            arguments = [str(tests), "-k", _TEST_NAMES[self.kind], "-n", workers, "-q", "-rfE"]
            arguments += ["--tb=no", "-p", "no:cacheprovider"]
            output, problem = run_module("pytest", arguments, self.report.time_left(150))
            lines = output.splitlines() or [""]
            self.report.say(
                *(f"  {each}" for each in lines if each.startswith(("FAILED", "ERROR")))
            )
            self.report.check(not problem, f"{lines[-1]} {problem}".strip())

    def _serve(self, folder: Path) -> None:
        report, answers = self.report, []
        limits = None
        with report.section("the device's limits"):
            arguments = ("npu.full_check.limits", self.kind, self.dtype, self.shrink)
            limits = self._ask(Limits, 60, *arguments)
            report.say(f"  a copy moves {limits.bytes_per_s / 1e9:,.0f} GB/s, read and written")
            report.say(f"  a matrix product does {limits.flops_per_s / 1e12:,.1f} TFLOP/s")
        with report.section("serving through HTTP"):
            started, spec = report.elapsed_s, read_spec(folder, self.dtype)
            with self._server(folder) as server:
                report.say(f"  ready after {report.elapsed_s - started:.0f} s")
                report.say(
                    *(f"  {each}" for each in server.log().splitlines()[-40:] if "curl" not in each)
                )
                checks = ServingChecks(report, server, self._on_device(spec), self.shrink)
                asyncio.run(checks.run(limits))
                answers = checks.answers
        if answers:
            with report.section(f"the answers' logprobs, against transformers in {self.dtype}"):
                self._compare(folder, answers)

    def _on_device(self, spec: ModelSpec) -> ModelSpec:
        return msgspec.structs.replace(spec, device=self.kind)

    def _server(self, folder: Path) -> Server:
        memory = sum(card.memory_bytes for card in self.cards)
        has_prefill = self.shrink > 1 or memory >= _MEMORY_FOR_PREFILL
        # Fault injection is on, so random keys keep other users of this host out.
        keys = {name: secrets.token_hex() for name in ("VIGIL_API_KEY", "VIGIL_ADMIN_KEY")}
        return Server(
            f"prefill.replicas={int(has_prefill)}",
            *self.settings,
            f"model.name={folder}",
            f"model.device={self.kind}",
            "admin.faults=true",
            "router.on_failure=fail",
            conf=str(_CHECKOUT / "conf" / "epd.toml"),
            env=keys,
            ready_timeout_s=self.report.time_left(200),
            stop_timeout_s=10,
        )

    def _compare(self, folder: Path, answers: list[Answer]) -> None:
        (file := folder / "answers.json").write_bytes(msgspec.json.encode(answers))
        arguments = ("npu.full_check.reference", self.kind, self.dtype, folder, file)
        references = self._ask(list[list[float]], 120, *arguments)
        for answer, expected in zip(answers, references, strict=True):
            errors = [abs(a - b) for a, b in zip(answer.logprobs, expected, strict=True)]
            mean, worst = statistics.fmean(errors), max(errors)
            prompt = f"{len(answer.text):,} tokens of text{' and an image' if answer.image else ''}"
            self.report.check(
                mean <= _MEAN_ERROR and worst <= _WORST_ERROR,
                f"after {prompt}, {len(errors)} logprobs differ by {mean:.3f}, at most {worst:.3f}",
            )

    def _ask(self, result: type[T], most_s: float, module: str, *arguments: object) -> T:
        """Runs a module that prints one line of JSON. A runtime may print around it."""
        for line in self._run(most_s, module, *arguments).splitlines():
            if line.startswith(('{"', "[[")):
                return msgspec.json.decode(line, type=result)
        raise Failure(f"{Path(sys.executable).name} -m {module} gave no result")

    def _run(self, most_s: float, module: str, *arguments: object) -> str:
        left = self.report.time_left(most_s)
        output, problem = run_module(module, list(map(str, arguments)), left)
        if problem:
            raise Failure(f"{module} {problem}")
        return output
