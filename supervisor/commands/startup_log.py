"""What the log says while the tree starts, and once it has."""

import asyncio
import json
import logging
import shlex
from pathlib import Path

import msgspec

from actors.api.inputs.model_rules import Defaults, ModelRules
from conf.loader import variable_for
from npu.config.identity import fingerprint
from npu.config.spec import ModelSpec
from npu.config.tokenizer_files import SavedTokenizer
from npu.models.qwen2_5_vl.bounds import PixelBounds
from npu.models.resolution import Resolution
from supervisor.admin.entries import describe
from supervisor.tree.supervisor import Supervisor

log = logging.getLogger(__name__)

_PROGRESS_S = 5.0


def describe_model(model: ModelSpec) -> list[str]:
    """The defaults in force. Raises ModelError."""
    folder = Path(model.folder)
    spellings = SavedTokenizer(folder).added_tokens()
    stops = [f"{id} {spellings[id]!r}" if id in spellings else str(id) for id in model.eos_tokens]
    lines = [
        f"stop tokens: {', '.join(stops) or 'none, so every answer runs to max_tokens'}",
        f"sampling defaults: {_sampling(ModelRules.of(model).defaults)}",
    ]
    if model.vision is not None:
        size = f"{_image_size(model.vision.resolution)}; at most {model.max_image_rows:,} tokens"
        lines.append(f"image size: {size} an image")
    if any(folder.glob("adapter_model.*")):
        lines.append("the LoRA adapter in the model's folder is not applied; merge it to serve it")
    return lines


def describe_identity(model: ModelSpec) -> str:
    return f"the model in {model.folder} has the fingerprint {fingerprint(model)}"


def _image_size(resolution: Resolution) -> str:
    if isinstance(resolution, PixelBounds):
        return f"{resolution.min_pixels:,} to {resolution.max_pixels:,} pixels"
    if not resolution.split:
        return f"one tile of {resolution.tile} pixels a side"
    return f"longest edge {resolution.longest_edge} pixels, in tiles of {resolution.tile}"


def _sampling(defaults: Defaults) -> str:
    values = msgspec.structs.asdict(defaults)
    if not values.pop("do_sample"):
        values["temperature"] = 0
    if limit := values.pop("max_new_tokens"):
        values["max_tokens"] = limit
    return ", ".join(f"{name} {value}" for name, value in values.items())


async def show_progress(supervisor: Supervisor) -> None:
    """Logs the start's progress until every actor is ready."""
    while True:
        try:
            await asyncio.wait_for(supervisor.all_ready.wait(), _PROGRESS_S)
            return
        except TimeoutError:
            entries = describe(supervisor).values()
        late = [each for each in entries if each.state not in ("ready", "standby")]
        places = "; ".join(f"{each.name}: {each.activity or each.state}" for each in late[:8])
        log.info("%d of %d actors are ready; %s", len(entries) - len(late), len(entries), places)


def greet(model: str, api: str, admin: str, *, keyed: bool) -> None:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
    variable = variable_for("api.key") or "VIGIL_API_KEY"
    key = f' -H "Authorization: Bearer ${variable}"' if keyed else ""
    log.info("serving %s at %s/v1; the status page is at %s/", model, api, admin)
    log.info(
        "try: curl %s%s -H 'Content-Type: application/json' -d %s",
        shlex.quote(f"{api}/v1/chat/completions"),
        key,
        shlex.quote(json.dumps(body)),
    )
