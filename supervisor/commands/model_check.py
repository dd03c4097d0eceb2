"""What `--check` and a reload find out about the model's files."""

import asyncio
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import msgspec
import uvloop

from actors.api.errors import ApiError
from actors.api.inputs.model_rules import ModelRules
from actors.api.inputs.tokenizer.chat import ChatTokenizer
from actors.api.openai.request.chat import parse_chat
from actors.planning.download import pin_weights
from conf.schema import Conf, ModelConf
from npu.config.folder import missing_weights
from npu.config.spec import ModelError, ModelSpec
from npu.config.tokenizer_files import SavedTokenizer
from npu.platform.survey import NO_AUTOLOAD
from supervisor.commands.startup_log import describe_identity, describe_model
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry.background import in_background

_CHAT = b'{"messages": [{"role": "user", "content": "%s"}]}'


def check_files(conf: Conf, model: ModelSpec) -> list[str]:
    """Lines to print. Raises ModelError for whatever in the files would stop a start."""
    folder = Path(model.folder)
    lines, missing = describe_model(model), missing_weights(folder)
    # A plan may be made from the config files alone.
    if not missing or SavedTokenizer(folder).exists():
        lines.append(_check_chat(conf.model, model))
    if model.draft is not None:
        missing += missing_weights(Path(model.draft.folder))
    if missing:
        return [*lines, f"weight files that are not here yet: {len(missing)}, such as {missing[0]}"]

    async def pin() -> None:
        await pin_weights(model, AwakeClock(), conf.supervisor.load_timeout_s)

    uvloop.run(pin())
    _check_tensors(model, conf.supervisor.load_timeout_s)
    return [*lines, describe_identity(model)]


async def check_apart(conf: Conf, model: ModelSpec, *, tensors: bool) -> None:
    """Checks a pinned model for a supervisor that runs. Raises ModelError.

    A tokenizer holds the GIL while it loads, so that is done in a process of its own.
    """
    timeout_s = conf.supervisor.load_timeout_s
    checks = [partial(_run_check, __name__, (conf.model, model), "the tokenizer", timeout_s)]
    checks += [partial(_check_tensors, model, timeout_s)] if tensors else []
    await asyncio.gather(*(in_background("check", check) for check in checks))


def _check_chat(conf: ModelConf, model: ModelSpec) -> str:
    tokenizer = ChatTokenizer(
        model.folder,
        model.image_placeholder,
        model.image_frame,
        conf.chat_template,
        conf.chat_template_kwargs,
    )
    if tokenizer.info["chat_template"] is None:
        return "chat template: none, so only /v1/completions works; model.chat_template gives one"
    rules, limit = ModelRules.of(model), model.text.max_positions
    try:
        [tokens], [others] = (
            tokenizer.encode_chat(parse_chat(_CHAT % text, rules), limit)
            for text in (b"Hello", b"Goodbye")
        )
    except ApiError as error:
        raise ModelError(f"the chat template cannot render a user's message: {error}") from None
    if tokens == others:
        raise ModelError("the chat template does not write a user's message into the prompt")
    if max(tokens) >= model.text.vocab:
        raise ModelError(
            f"a chat has the token {max(tokens)}, but config.json's vocab_size is "
            f"{model.text.vocab}; the tokenizer is another model's, or has tokens that were added "
            "without resize_token_embeddings"
        )
    return f"chat template: the message 'Hello' becomes {len(tokens)} tokens"


def _check_tensors(model: ModelSpec, timeout_s: float) -> None:
    _run_check("npu.runner.dry_run", model, "the tensors", timeout_s)


def _run_check(module: str, subject: object, what: str, timeout_s: float) -> None:
    """Runs a module that reads `subject` from its input, and prints what is wrong with it."""
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-m", module],
            input=msgspec.msgpack.encode(subject),
            capture_output=True,
            timeout=timeout_s,
            env=os.environ | NO_AUTOLOAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # a SIGHUP for the server's group must not end it
        )
    except subprocess.TimeoutExpired:
        limit = f"{timeout_s:g} s (supervisor.load_timeout_s)"
        raise ModelError(f"{what} could not be checked within {limit}") from None
    except OSError as error:
        raise ModelError(f"{what} could not be checked: {error}") from None
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModelError(f"{what} could not be checked: {cause or result.returncode}")
    if finding := result.stdout.decode(errors="replace").strip():
        raise ModelError(finding)


if __name__ == "__main__":
    try:
        _check_chat(
            *msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[ModelConf, ModelSpec])
        )
    except ModelError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
