"""Vigil: an OpenAI-compatible inference server in which no request waits in silence."""

import argparse
import importlib
import io
import logging
import signal
import sys
from functools import partial

from conf.loader import ConfError, render
from npu.config.spec import ModelError
from supervisor import __version__
from supervisor.commands.flags.secrets import hide_secrets
from supervisor.commands.flags.settings import (
    add_conf_flags,
    load_accepted,
    log_ignored,
    missing_extras,
    warn_if_unguarded,
)
from supervisor.commands.flags.vllm import parse_flags
from supervisor.telemetry import logs

log = logging.getLogger("supervisor")

GAVE_UP = 1
BAD_CONF = 2
COMMANDS = {
    "status": "prints a running server's tree",
    "restart": "drains and replaces an actor, or each replica of a stage",
    "stop": "drains and stops an actor or a stage",
    "start": "starts an actor or a stage that was stopped or has failed",
    "scale": "sets a stage's number of replicas",
    "reload": "moves to the conf and the model as they are now, losing no request",
    "doctor": "tests the device, and prints what a bug report needs",
    "verify": "compares the answers of two servers",
    "drill": "injects faults into a tree of its own, and times the recovery",
}


def main() -> int:
    hide_secrets()
    if sys.argv[1:2] in (["stop"], ["start"]):
        from supervisor.commands import restart

        return restart.main(sys.argv[2:], sys.argv[1])
    if sys.argv[1:] and sys.argv[1] in COMMANDS:
        command = importlib.import_module(f"supervisor.commands.{sys.argv[1]}")
        return int(command.main(sys.argv[2:]))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))  # until the tree runs, nothing needs a drain
    takes_model = sys.argv[1:2] == ["serve"]
    parse = partial(parse_flags, _parser(), sys.argv[1 + takes_model :], takes_model=takes_model)
    flags = parse()
    logs.configure("supervisor")
    signal.signal(signal.SIGHUP, lambda *_: log.warning("got SIGHUP, with no tree to reload"))

    # The slow imports, now that a signal is safe.
    import uvloop

    from actors.planning.devices import log_choice
    from actors.planning.fit import require_fit
    from actors.planning.report import describe
    from actors.topology import build_tree
    from supervisor.admin.listeners import CannotListen, listen
    from supervisor.commands.flags.model import choose_model
    from supervisor.commands.reloading.release import CommandLine, Release
    from supervisor.commands.serve import serve
    from supervisor.tree.spec import draw
    from supervisor.tree.supervisor import GaveUp, StartRefused

    try:
        with logs.held_back():
            written = conf = load_accepted(flags)
            logs.configure("supervisor", conf.log.format)
        problems = [*flags.problems, *missing_extras(conf)]
        conf, model = choose_model(conf, problems, for_plan=flags.check)
        log_ignored(flags)
        warn_if_unguarded(conf)
        if flags.check:
            from supervisor.commands.model_check import check_files

            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly after `| head`
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8")  # as TOML must be, whatever the locale
            on_cards = bool(conf.memory.cards_mb)
            print(*draw(build_tree(conf, model)), sep="\n")
            print(*describe(conf, model, on_cards=on_cards), sep="\n")
            require_fit(conf, model, on_cards=on_cards)
            print(*check_files(conf, model), sep="\n")
            print("", render(conf), sep="\n")
            return 0
        require_fit(conf, model)
        api = listen("api", conf.api.host, conf.api.port)
        admin = listen("admin", conf.admin.host, conf.admin.port)
        log_choice(conf, model)
        with logs.own_output_logged():
            uvloop.run(
                serve(Release.of(written, conf, model), CommandLine(flags, parse), api, admin)
            )
    except (ConfError, ModelError, CannotListen, StartRefused) as error:
        logs.last_line(str(error))
        return BAD_CONF
    except GaveUp as error:
        logs.last_line(f"giving up: {error}")
        return GAVE_UP
    finally:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)  # a late one must not change the exit status
    return 0


def _parser() -> argparse.ArgumentParser:
    commands = (f"  {name:10}{meaning}" for name, meaning in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="vigil",
        usage=(
            "%(prog)s serve [MODEL] [FLAG ...]   serves, given a `vllm serve` line\n"
            "       %(prog)s [FLAG ...]                 serves\n"
            "       %(prog)s COMMAND ..."
        ),
        description=__doc__,
        epilog="\n".join(["commands, each with its own --help:", *commands]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # one that works today could become ambiguous with a later flag
    )
    parser.add_argument("--version", action="version", version=f"vigil {__version__}")
    add_conf_flags(parser)
    parser.add_argument(
        "--check",
        action="store_true",
        help="checks the conf, prints the tree, memory plan and settings, and starts nothing",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
