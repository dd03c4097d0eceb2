"""The flags that make up a conf, for every command that reads one."""

import argparse
import logging

from actors.planning.processor import why_unusable
from conf.hosts import is_loopback
from conf.loader import load
from conf.schema import Conf
from supervisor.commands.flags.vllm import add_vllm_flags

log = logging.getLogger(__name__)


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
    """Raises ConfError."""
    return load(flags.conf, flags.set, why_unusable)


def warn_if_unguarded(conf: Conf) -> None:
    """It is no refusal, since a gateway in front may check the keys."""
    if not conf.api.keys and not is_loopback(conf.api.host):
        log.warning(
            "api.host is %s and the API has no key, so anyone who reaches port %d can use it; "
            "set VIGIL_API_KEY",
            conf.api.host,
            conf.api.port,
        )
