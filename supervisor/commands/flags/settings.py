"""The flags that make up a conf, for every command that reads one."""

import argparse

from actors.planning.processor import why_unusable
from conf.loader import load
from conf.schema import Conf
from supervisor.commands.flags.vllm import add_vllm_flags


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
