"""A process that compiles grammars for the API, and that may be killed at any moment.

It answers each Constraint, which comes as JSON, with Compiled or Refused. It answers a
FinishedAnswer with Refused, or with an empty Compiled if the answer is valid.
"""

import os
import signal

import msgspec

from actors.api.errors import ApiError
from actors.api.inputs.grammar.builder import GrammarBuilder
from actors.api.inputs.grammar.constraint import Constraint, FinishedAnswer
from actors.grammar_tokens import grammar_tokenizer
from npu.config.spec import ModelSpec
from supervisor.process.auxiliary_main import Owner
from supervisor.process.linux import limit_memory

MAX_COMPILE_MEMORY_BYTES = 2 * 2**30

_Job = Constraint | FinishedAnswer


class Setup(msgspec.Struct, frozen=True):
    model: ModelSpec
    # For each compile. Past it the kernel ends the process with SIGPROF.
    cpu_limit_s: float
    niceness: int


class Compiled(msgspec.Struct, frozen=True, tag=True):
    grammar: str


class Refused(msgspec.Struct, frozen=True, tag=True):
    message: str
    code: str | None
    param: str | None


def serve(api: Owner) -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    setup = api.args(Setup)
    builder: GrammarBuilder | Refused
    try:
        builder = GrammarBuilder(grammar_tokenizer(setup.model))
    except (OSError, ValueError) as error:
        reason = f"This model's tokenizer does not support structured output: {error}"
        builder = Refused(reason, "unsupported_parameter", None)
    os.nice(setup.niceness)
    limit_memory(MAX_COMPILE_MEMORY_BYTES)
    api.ready()
    decoder: msgspec.json.Decoder[_Job] = msgspec.json.Decoder(_Job)
    while True:
        constraint = decoder.decode(api.receive(bytes))
        signal.setitimer(signal.ITIMER_PROF, setup.cpu_limit_s)
        outcome = builder if isinstance(builder, Refused) else _compile(builder, constraint)
        signal.setitimer(signal.ITIMER_PROF, 0)
        api.send(outcome)


def _compile(builder: GrammarBuilder, constraint: _Job) -> Compiled | Refused:
    try:
        if isinstance(constraint, FinishedAnswer):
            # Few servers ever need this import, and it would slow each start of the API.
            from actors.api.inputs.grammar.validation import validate

            validate(constraint)
            return Compiled("")
        return Compiled(builder.build(constraint))
    except ApiError as error:
        return Refused(error.message, error.code, error.param)
    except (RecursionError, MemoryError):
        reason = f"{constraint.param} is too deep or too large to compile"
        return Refused(reason, None, constraint.param)
