"""The flags that make up a conf, for every command that reads one."""

import argparse
import logging
from collections.abc import Sequence
from importlib.metadata import distributions

from actors.planning.processor import why_unusable
from conf.hosts import is_loopback
from conf.loader import ConfError, load
from conf.schema import Conf
from supervisor.commands.flags.vllm import add_vllm_flags

log = logging.getLogger(__name__)

_TRACING = ("opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http")


def add_conf_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--conf", metavar="FILE", help="a TOML file (default: conf/epd.toml)")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="overrides one key, and may be repeated; the value is TOML, or else a bare string",
    )
    add_vllm_flags(parser)


def load_conf(flags: argparse.Namespace) -> Conf:
    """Raises ConfError, with everything that is wrong with the flags that `parse_flags` gave."""
    conf = load_accepted(flags)
    refuse(flags.problems)
    return conf


def load_accepted(flags: argparse.Namespace) -> Conf:
    """As `load_conf`, but the caller must `refuse` the flags' problems if this returns."""
    try:
        return load(flags.conf, flags.set, why_unusable)
    except ConfError as error:
        raise ConfError(one_message([*flags.problems, str(error)])) from None


def refuse(problems: Sequence[str]) -> None:
    if problems:
        raise ConfError(one_message(problems))


def one_message(problems: Sequence[str]) -> str:
    if len(problems) == 1:
        return problems[0]
    numbered = (f"({number}) {problem}" for number, problem in enumerate(problems, start=1))
    return f"{len(problems)} things must change: {' '.join(numbered)}"


def missing_extras(conf: Conf) -> list[str]:
    if conf.tracing.otlp_endpoint and not all(any(distributions(name=n)) for n in _TRACING):
        return ["tracing.otlp_endpoint is set, so run `pip install 'vigil-serve[tracing]'`"]
    return []


def log_ignored(flags: argparse.Namespace) -> None:
    if flags.ignored:
        log.info("these flags of vLLM change nothing in Vigil: %s", ", ".join(flags.ignored))


def warn_if_unguarded(conf: Conf) -> None:
    """Warns about an open port. It does not refuse, since a gateway may check the keys."""
    if not conf.api.keys and not is_loopback(conf.api.host):
        log.warning(
            "api.host is %s and the API has no key, so anyone who reaches port %d can use it; "
            "set VIGIL_API_KEY",
            conf.api.host,
            conf.api.port,
        )
