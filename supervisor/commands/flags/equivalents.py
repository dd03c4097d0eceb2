"""vLLM's flags that take effect, each as a shorthand for `--set`."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from supervisor.commands.flags import speculation
from supervisor.commands.flags.words import Arity, Given

# The last of each flag on the command line, by name.
Line = Mapping[str, Given]

_DTYPES = {"half": "float16", "float": "float32"}
_VIDEO_KEYS = {"fps": "video_fps", "num_frames": "video_frames"}
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


@dataclass(frozen=True)
class Equivalent:
    keys: str
    # Returns the keys' value, or None if this value changes nothing. Raises ValueError.
    read: Callable[[Given, Line], object] = lambda flag, _: flag.text
    arity: Arity = "one"
    # The value is a table, whose entries are set one by one, beside those that the conf has.
    by_entry: bool = False


def count(text: str) -> int:
    if (parts := re.fullmatch(r"([0-9]+(?:\.[0-9]+(?=\D))?)([kKmMgG]?)", text.strip())) is None:
        raise ValueError(f"{text!r} is not a count such as 20000, 20k or 32K")
    return int(Decimal(parts[1]) * _SCALES[parts[2]])


def _count(flag: Given, _: Line) -> int:
    return count(flag.text)


def _number(flag: Given, _: Line) -> float:
    if not re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?", text := flag.text.strip()):
        raise ValueError(f"{flag.text!r} is not a number")
    return int(text) if text.lstrip("-").isdigit() else float(text)


def _all(flag: Given, _: Line) -> list[str]:
    return [flag.text, *flag.values[1:]]


def _table(flag: Given, _: Line) -> dict[str, Any]:
    return flag.table()


def _origins(flag: Given, line: Line) -> object:
    return json.loads(flag.text) if flag.text.lstrip().startswith("[") else _all(flag, line)


def _max_len(flag: Given, _: Line) -> int | str:
    return "auto" if flag.text.lower() in ("auto", "-1") else count(flag.text)


def _kv_cache_mb(flag: Given, line: Line) -> float:
    """vLLM counts one card's bytes, and Vigil counts those of all an engine's ranks."""
    ranks = line.get("--tensor-parallel-size")
    return count(flag.text) * (count(ranks.text) if ranks else 1) / 2**20


def media_limit(flag: Given, kind: str) -> int | None:
    """Takes {"image": 4} and the older image=4. Audio is refused whatever its limit."""
    pairs = {} if flag.path else dict(re.findall(r"(\w+)\s*=\s*(\w+)", flag.text))
    limit = (pairs or flag.table()).get(kind)
    limit = limit.get("count") if isinstance(limit, dict) else limit
    return None if limit is None else count(str(limit))


def _video_sampling(flag: Given, _: Line) -> dict[str, Any]:
    """The entries of [api]. A value of -1 lifts vLLM's own limit, which Vigil does not have."""
    video = (given := flag.table()).get("video", {})
    if "image" in given:
        raise ValueError("Vigil has no options for reading images, so drop those")
    if not isinstance(video, dict) or video.keys() - _VIDEO_KEYS:
        raise ValueError("Vigil takes only `fps` and `num_frames` for video, so drop the others")
    return {_VIDEO_KEYS[key]: value for key, value in video.items() if value != -1}


def _quantization(flag: Given, _: Line) -> str | None:
    if flag.text in ("ascend", "int8"):
        return "int8"  # This leaves a W8A8 checkpoint as it is.
    if flag.text == "int4":
        return "int4"
    method = flag.text.lower().removeprefix("auto_").removesuffix("_marlin")
    if method in ("gptq", "awq", "compressed-tensors", "none"):
        return None  # The checkpoint says so itself.
    raise ValueError(
        f"Vigil has no {flag.text!r}; serve a W8A8, GPTQ or AWQ checkpoint, "
        "or the unquantized one with --quantization int8 or int4"
    )


def _generation_config(flag: Given, _: Line) -> str:
    return "none" if flag.text == "vllm" else flag.text


def _collector(flag: Given, _: Line) -> str:
    """vLLM speaks gRPC by default, also to a URL that begins with http://."""
    if re.fullmatch(r"https?://[^/]*:4317/?", flag.text):
        raise ValueError(
            "4317 is the port for gRPC, and Vigil sends OTLP over HTTP, so name the collector's "
            "port 4318; if 4317 does take HTTP, end the URL with /v1/traces"
        )
    return flag.text


EQUIVALENTS = {
    "--model": Equivalent("model.name"),
    "--revision": Equivalent("model.revision"),
    "--served-model-name": Equivalent("model.served_name", _all, "many"),
    "--device": Equivalent("model.device"),
    "--dtype": Equivalent("model.dtype", lambda flag, _: _DTYPES.get(flag.text, flag.text)),
    "--quantization": Equivalent("model.quantization", _quantization),
    "--max-model-len": Equivalent("model.max_len", _max_len),
    "--chat-template": Equivalent("model.chat_template"),
    "--default-chat-template-kwargs": Equivalent(
        "model.chat_template_kwargs", _table, by_entry=True
    ),
    "--hf-overrides": Equivalent("model.config_overrides", _table, by_entry=True),
    "--rope-scaling": Equivalent("model.config_overrides.rope_scaling", _table),
    "--rope-theta": Equivalent("model.config_overrides.rope_theta", _number),
    "--generation-config": Equivalent("model.generation_config", _generation_config),
    "--override-generation-config": Equivalent("model.sampling", _table, by_entry=True),
    "--mm-processor-kwargs": Equivalent("model.processor", _table, by_entry=True),
    "--limit-mm-per-prompt": Equivalent(
        "api.max_images", lambda flag, _: media_limit(flag, "image")
    ),
    "--media-io-kwargs": Equivalent("api", _video_sampling, by_entry=True),
    "--language-model-only": Equivalent(
        "api.max_images", lambda flag, _: 0 if flag.is_on else None, "none"
    ),
    "--host": Equivalent("api.host"),
    "--port": Equivalent("api.port", _number),
    "--api-key": Equivalent("api.key", _all, "many"),
    "--allowed-origins": Equivalent("api.cors_origins", _origins, "many"),
    "--ssl-certfile": Equivalent("api.tls_cert"),
    "--ssl-keyfile": Equivalent("api.tls_key"),
    "--seed": Equivalent("api.seed", _number),
    "--max-num-queued-reqs": Equivalent("api.max_queue", _count),
    "--otlp-traces-endpoint": Equivalent("tracing.otlp_endpoint", _collector),
    "--shutdown-timeout": Equivalent("supervisor.drain_s", _number),
    "--tensor-parallel-size": Equivalent("prefill.tensor_parallel decode.tensor_parallel", _number),
    "--data-parallel-size": Equivalent("decode.replicas", _number),
    "--gpu-memory-utilization": Equivalent("memory.fraction", _number),
    "--device-memory-utilization": Equivalent("memory.fraction", _number),
    "--kv-cache-memory-bytes": Equivalent("engine.kv_cache_mb", _kv_cache_mb),
    "--max-num-seqs": Equivalent("engine.max_sequences", _count),
    "--max-num-batched-tokens": Equivalent("engine.max_batch_tokens", _count),
    **dict.fromkeys(speculation.FLAGS, Equivalent("speculation.method")),
    "--enforce-eager": Equivalent("engine.graphs", lambda flag, _: not flag.is_on, "none"),
    "--enable-prefix-caching": Equivalent(
        "engine.prefix_cache", lambda flag, _: flag.is_on, "none"
    ),
}
