"""A TOML file and --set overrides become a checked `Conf`, or one line that says what is wrong."""

import io
import json
import logging
import math
import os
import re
import reprlib
import tomllib
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from msgspec import inspect

from conf.combinations import conflicts
from conf.hosts import check_host_pattern, split_address
from conf.keys import KEYS, SECRET_KEYS, nearest_key
from conf.schema import Conf, ModelConf, Secret

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parent
_PROCESSOR = "model.processor"
_FREE_TABLES = (
    _PROCESSOR,
    "model.config_overrides",
    "model.sampling",
    "model.chat_template_kwargs",
)
_ENVS = ("encoder.env", "prefill.env", "decode.env")
# Of several variables, the first that is set wins.
_KEY_VARIABLES = {
    "api.key": ("VIGIL_API_KEY", "VLLM_API_KEY"),
    "admin.key": ("VIGIL_ADMIN_KEY",),
    "transfer.password": ("VIGIL_TRANSFER_PASSWORD",),
}
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|(API)?KEY|SECRET|PASS(WORD|WD)?)(_|$)", re.IGNORECASE)
_URL_WITH_USER = re.compile(r"[^/\s]:[^/\s]*@")  # as in HTTPS_PROXY
# This is not a valid key, so a printed conf that is loaded again is refused, not served unguarded.
_HIDDEN = "(set, not shown)"
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\s/*]+", re.IGNORECASE)


class ConfError(Exception):
    """The settings cannot be used. The message is one line for the operator."""


def load(
    path: str | None,
    overrides: Sequence[str] = (),
    why_unusable: Callable[[ModelConf], str | None] = lambda _: None,
) -> Conf:
    """Reads `path` (None: the packaged epd.toml), the keys' variables, then each `key=value`.

    Where an override names another model, `why_unusable` may reject the file's processor options.
    """
    file = _locate(path)
    try:
        values = dict(_flatten(_read(file)))
        changes = [change for override in overrides for change in _parse_override(override)]
        _drop_foreign_processor(values, changes, file, why_unusable)
        for key in _KEY_VARIABLES:
            if key not in dict(changes) and (variable := variable_for(key)):
                values[key] = _key_from_environment(variable)
        for key, value in changes:
            _assign(values, key, value)
        conf = _build(values)
    except RecursionError:
        raise ConfError(f"{file} or a --set value is nested too deeply") from None
    if conflict := next(conflicts(conf), None):
        raise ConfError(conflict)
    return conf


def variable_for(key: str) -> str | None:
    """The environment variable that gives a secret such as `api.key` its value, if one does."""
    for variable in _KEY_VARIABLES[key]:
        # vLLM reads an empty value as no key, and its deployments pass one.
        if (value := os.environ.get(variable)) or (value == "" and variable != "VLLM_API_KEY"):
            return variable
    return None


def render(conf: Conf) -> str:
    """The settings as TOML that loads to the same `Conf`, unless it has a secret.

    Keys without a value are left out.
    """
    return tomli_w.dumps(
        {
            name: {
                key: _shown(f"{name}.{key}", value)
                for key, value in table.items()
                if value is not None
            }
            for name, table in msgspec.to_builtins(conf).items()
        }
    )


def _shown(key: str, value: Any) -> Any:
    if key in _ENVS:
        return {
            name: _HIDDEN if _SECRET_VARIABLE.search(name) or _URL_WITH_USER.search(text) else text
            for name, text in value.items()
        }
    return _HIDDEN if key in SECRET_KEYS else value


def _locate(path: str | None) -> Path:
    if path is None:
        return _PACKAGE / "epd.toml"
    file = Path(path)
    packaged = _PACKAGE / file.name
    if file.parent == Path("conf") and not file.exists() and packaged.exists():
        return packaged
    return file


def _read(file: Path) -> dict[str, Any]:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ConfError(f"cannot read {file}: {error.strerror}") from None
    # TOML is UTF-8 by its spec, but Notepad adds a BOM and PowerShell's `>` writes UTF-16.
    encoding = json.detect_encoding(data)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfError(
            f"{file}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8"
        ) from None
    except ValueError as error:
        raise ConfError(f"{file} is not valid TOML: {error}{_lookalike(text, error)}") from None


def _lookalike(text: str, error: ValueError) -> str:
    """Names a curly quote or a no-break space, since the file looks right in an editor."""
    if place := re.search(r"at line (\d+), column (\d+)", str(error)):
        char = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not char.isascii():
            return f"; the character there is {unicodedata.name(char, ascii(char))}"
    return ""


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields (dotted key, value), for keys of the schema only."""
    for name, value in table.items():
        key = prefix + name
        is_table = key in Conf.__struct_fields__
        if key in KEYS:
            yield key, value
        elif isinstance(value, dict) and (value or is_table):
            yield from _flatten(value, f"{key}.")
        elif is_table:
            raise ConfError(f"{key} is a table, not a value; did you mean {nearest_key(key)}?")
        else:
            shown = key if key.isprintable() else repr(key)
            raise ConfError(f"unknown key {shown}; the nearest valid one is {nearest_key(key)}")


def _key_from_environment(variable: str) -> str:
    """Reads a key. An empty key is refused, since it is usually a secret that failed to arrive."""
    key = os.environ[variable].strip()  # an env file from Windows leaves a CR
    try:
        return msgspec.convert(key, Secret)
    except msgspec.ValidationError:
        raise ConfError(
            f"{variable} must be one or more ASCII letters, digits and punctuation marks; "
            "unset it to go without"
        ) from None


def _parse_override(override: str) -> list[tuple[str, Any]]:
    key, equals, text = (part.strip() for part in override.partition("="))
    secret = next((each for each in SECRET_KEYS if key.startswith(each)), None)
    if secret is not None and not (key == secret and equals):
        raise ConfError(f"--set takes key=value, as in {secret}=...")
    if not (key and equals):
        raise ConfError(f"--set takes key=value, as in decode.replicas=2, not {override!r}")
    try:
        override.encode()
    except UnicodeEncodeError:
        raise ConfError(f"--set {secret or override!r} is not valid UTF-8") from None
    value = _toml_or_string(text)
    if key.startswith(tuple(f"{table}." for table in _FREE_TABLES)):
        return [(key, value)]
    if key.rpartition(".")[0] in _ENVS:
        return [(key, value if isinstance(value, str) else text)]
    if key in KEYS and KEYS[key].takes(inspect.StrType) and not isinstance(value, str | list):
        value = text  # A model may be called 123, or true.
    return list(_flatten({key: value}))


def _toml_or_string(text: str) -> Any:
    try:
        document = tomllib.loads(f"value = {text}")
    except ValueError:
        return text
    return document["value"] if len(document) == 1 else text


def _drop_foreign_processor(
    values: dict[str, Any],
    changes: list[tuple[str, Any]],
    file: Path,
    why_unusable: Callable[[ModelConf], str | None],
) -> None:
    written_for = values.get("model.name")
    name = dict(changes).get("model.name", written_for)
    if written_for in (None, name) or not values.get(_PROCESSOR):
        return
    model = {key: value for key, value in changes if key in KEYS and key.startswith("model.")}
    if reason := why_unusable(_build(model | {_PROCESSOR: values[_PROCESSOR]}).model):
        del values[_PROCESSOR]
        log.warning("dropped [model.processor] of %s, which %r cannot use: %s", file, name, reason)


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Sets a key of the schema, or one entry at any depth of a key that is a table."""
    if key in KEYS:
        values[key] = value
        return
    section, field, *path = key.split(".")
    *parents, leaf = f"{section}.{field}", *path
    table = values
    for depth, name in enumerate(parents, start=1):
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            raise ConfError(f"cannot set {key}: {'.'.join(parents[:depth])} is not a table")
    table[leaf] = value


def _build(values: dict[str, Any]) -> Conf:
    if "model.name" not in values:
        raise ConfError("model.name is missing: give a hub id or a folder")
    tables: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        table, name = key.split(".")
        if name == "host" and isinstance(value, str):
            value = value.removeprefix("[").removesuffix("]")  # IPv6 as a URL writes it
        if KEYS[key].takes(inspect.ListType) and isinstance(value, str):
            value = [value]
        if key in _ENVS and isinstance(value, dict):  # as in HCCL_BUFFSIZE = 200
            value = {name: str(v) if type(v) is int else v for name, v in value.items()}
        _check_value(key, value)
        tables.setdefault(table, {})[name] = value
    return msgspec.convert(tables, Conf)


def _check_value(key: str, value: Any) -> None:
    try:
        msgspec.convert(value, KEYS[key].annotation)
    except msgspec.ValidationError:
        if key in SECRET_KEYS or key in _ENVS:
            raise ConfError(f"{key} must be {KEYS[key].expected()}") from None
        choice = KEYS[key].nearest_choice(value)
        hint = f'; did you mean "{choice}"?' if choice else ""
        raise ConfError(
            f"{key} must be {KEYS[key].expected()}, not {reprlib.repr(value)}{hint}"
        ) from None
    if key in _FREE_TABLES:
        _check_option(key, value)
    elif key in _ITEM_CHECKS:
        try:
            for item in [value] if isinstance(value, str) else value:
                _ITEM_CHECKS[key](item)
        except ValueError as error:
            raise ConfError(f"{key}: {error}") from None


def _check_origin(origin: str) -> None:
    if not _ORIGIN.fullmatch(origin):
        raise ValueError(
            f'{origin!r} is neither "*" nor an origin; write a scheme and a host with no path, '
            "as in https://chat.example.com or http://localhost:3000"
        )


def _check_proxy(url: str) -> None:
    """The message leaves the URL out, since it may hold a password."""
    if not (parts := re.fullmatch(r"https?://(?:[^\s/@]+@)?([^/@]+)/?", url, re.IGNORECASE)):
        raise ValueError("write an http(s) URL with no path, as in http://proxy.internal:3128")
    split_address(parts[1] if re.search(r":[0-9]+$", parts[1]) else f"{parts[1]}:80")


def _check_collector(url: str) -> None:
    if not (parts := re.fullmatch(r"https?://([^\s/@]+)(/\S*)?", url)):
        raise ValueError(
            "write the URL for OTLP over HTTP, not gRPC, as in http://collector:4318; "
            "credentials go in OTEL_EXPORTER_OTLP_HEADERS"
        )
    split_address(parts[1] if re.search(r":[0-9]+$", parts[1]) else f"{parts[1]}:80")


def _check_variable(name: str) -> None:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"{name!r} is not the name of an environment variable")


_ITEM_CHECKS: dict[str, Callable[[str], object]] = {
    "api.allowed_media_hosts": check_host_pattern,
    "api.media_proxy": _check_proxy,
    "tracing.otlp_endpoint": _check_collector,
    "api.cors_origins": _check_origin,
    "transfer.address": split_address,
    "cluster.ray_address": split_address,
    **dict.fromkeys(_ENVS, _check_variable),
}


def _check_option(key: str, value: Any) -> None:
    """Such a table may hold any names, but it must reach the actors unchanged."""
    match value:
        case dict():
            for name, item in value.items():
                _check_option(f"{key}.{name}", item)
        case list():
            for item in value:
                _check_option(key, item)
        case str():
            pass
        case int() if abs(value) < 2**63:
            pass
        case float() if math.isfinite(value):
            pass
        case _:
            raise ConfError(
                f"{key} must be a string, a boolean or a finite 64-bit number, "
                f"not {reprlib.repr(value)}"
            )
