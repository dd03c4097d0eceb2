"""Starts the conf's tree on spare ports, makes it slow, and injects each fault into each actor.

It then starts the tree again with the default restart settings, for repeated faults, frozen
auxiliary processes and a flood. A third tree measures how long resumed streams pause. All of that
happens under load. The exit status is 1 if a bound is missed, a request is lost in silence, an
answer is wrong or a working actor is restarted.
"""

import argparse
import asyncio
import math
import secrets
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import tomli_w

from conf.loader import ConfError
from conf.schema import Conf
from supervisor.commands.admin_port import BAD_FLAG, FAILED
from supervisor.commands.flags.settings import add_conf_flags, load_conf
from supervisor.commands.flags.vllm import parse_flags
from supervisor.drill.client import LoadError
from supervisor.drill.load_tests import CROWD
from supervisor.drill.machine import describe_cpu
from supervisor.drill.questions import TIE_16_BIT, TIE_FLOAT32
from supervisor.drill.recovery.measure import RECOVERY, Streams
from supervisor.drill.runner import LOAD_TEST_PATIENCE_S, PARTS, RECOVERY_S, DrillRunner, Plan
from supervisor.drill.server import Server, ServerError
from supervisor.drill.sustained.trials import SUSTAINED
from supervisor.telemetry.logs import printable

# The supervisor bounds each phase of a start. This ends the wait for a replica that has failed.
_START_S = 4 * 3600
# Overrides for settings that would hide a fault, refuse the drill's requests, or touch the real
# server's resources. None removes a key.
_CHANGES: dict[str, dict[str, object]] = {
    "api": {
        **dict.fromkeys(("key", "tls_cert", "tls_key")),
        **dict.fromkeys(("request_timeout_s", "max_output_tokens", "max_images")),
        "max_queue": 2 * CROWD,
        "queue_timeout_s": LOAD_TEST_PATIENCE_S,
    },
    "admin": {"faults": True, **dict.fromkeys(("key", "tls_cert", "tls_key"))},
    "log": {"incident_dir": None},
    "supervisor": {"max_restarts": 1_000_000, "on_hang": "restart", "drain_delay_s": 0.0},
    "router": {"on_failure": "fail"},
}
# Sustained faults run on a second tree, with the default limits on restarts and on the queue.
_SUSTAINED_CHANGES: dict[str, dict[str, object]] = _CHANGES | {
    "api": _CHANGES["api"] | {"max_queue": None},
    "supervisor": _CHANGES["supervisor"]
    | dict.fromkeys(("max_restarts", "restart_window_s", "give_up_after_s")),
}
_RECOVERY_CHANGES: dict[str, dict[str, object]] = _CHANGES | {
    "router": {"on_failure": "resume"},
    "prefill": {"replicas": 0},
    "decode": {"replicas": 1},
}


def main(argv: list[str]) -> int:
    flags = parse_flags(_parser(), argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        problems = _drill(load_conf(flags), flags)
    except (ConfError, ServerError) as error:
        print("vigil:", *map(printable, str(error).splitlines()), sep="\n  ", file=sys.stderr)
        return BAD_FLAG
    except KeyboardInterrupt:
        print("vigil: interrupted", file=sys.stderr)
        return FAILED
    print(*map(printable, problems or ["Every bound held."]), sep="\n")
    print(f"On {describe_cpu()}.")
    return FAILED if problems else 0


def _drill(conf: Conf, flags: argparse.Namespace) -> list[str]:
    """Raises ServerError if a tree does not start."""
    roles = {
        role: conf.supervisor_for(role) for role in ("api", "transfer", "keeper", *conf.stages)
    }
    plan = Plan(
        flags.only,
        flags.rounds,
        TIE_FLOAT32 if conf.model.dtype == "float32" else TIE_16_BIT,
        {role: (each.heartbeat_timeout_s, each.stall_timeout_s) for role, each in roles.items()},
        flags.load_s,
        Streams(flags.streams, flags.tokens),
    )
    problems = []
    trees = [
        (_CHANGES, {*PARTS} - {*SUSTAINED, RECOVERY}),
        (_SUSTAINED_CHANGES, {*SUSTAINED}),
        (_RECOVERY_CHANGES, {RECOVERY}),
    ]
    for changes, own in trees:
        if parts := [part for part in plan.parts if part in own]:
            problems += _run(_changed(conf, changes), replace(plan, parts=parts))
    return problems


def _run(conf_text: str, plan: Plan) -> list[str]:
    # Fault injection is on, so random keys keep other users of this host out.
    keys = {name: secrets.token_hex() for name in ("VIGIL_API_KEY", "VIGIL_ADMIN_KEY")}
    with tempfile.TemporaryDirectory(prefix="vigil-drill-") as folder:
        (file := Path(folder, "drill.toml")).write_text(conf_text, encoding="utf-8")
        with Server(conf=str(file), env=keys, cwd=Path.cwd(), ready_timeout_s=_START_S) as server:
            course = DrillRunner(server, plan)
            try:
                asyncio.run(course.run())
            except (LoadError, ServerError, OSError) as error:
                return [*course.problems, *f"stopped early: {server.error(error)}".splitlines()]
            return course.problems


def _changed(conf: Conf, changes: dict[str, dict[str, object]]) -> str:
    tables = {
        name: {k: v for k, v in (table | changes.get(name, {})).items() if v is not None}
        for name, table in msgspec.to_builtins(conf).items()
    }
    return tomli_w.dumps(tables)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m supervisor drill", description=__doc__, allow_abbrev=False
    )
    add_conf_flags(parser)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=PARTS,
        default=PARTS,
        metavar="PART",
        help=f"some of: {', '.join(PARTS)}",
    )
    parser.add_argument(
        "--rounds",
        type=_count,
        default=1,
        help="injections for each cell, of which the worst counts",
    )
    parser.add_argument(
        "--load-s",
        type=_seconds,
        default=0.0,
        metavar="SECONDS",
        help=f"the model's load time, which a restart may take on top of {RECOVERY_S:g} s",
    )
    parser.add_argument(
        "--streams", type=_count, default=Streams.count, help=f"the streams of {RECOVERY}"
    )
    parser.add_argument(
        "--tokens", type=_count, default=Streams.tokens, help="the length of each at the fault"
    )
    return parser


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
