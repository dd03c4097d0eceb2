"""The commands that restart, stop or start an actor of a running server, losing no request."""

from urllib.parse import quote

from supervisor.commands.admin_port import AdminPort, parse, parser_for, replica_of, run

_OUTCOMES = {
    "restart": "has been restarted, and is ready",
    "stop": "has been stopped",
    "start": "is ready",
}
_FORCE = {
    "restart": "even if its stage then has no replica for a while",
    "stop": "even the API, and even if requests outlast supervisor.drain_s",
}


def main(argv: list[str], command: str = "restart") -> int:
    parser = parser_for(command, f"{command.title()}s an actor, and waits until that is done.")
    parser.add_argument(
        "name",
        metavar="NAME",
        help="such as decode-0; a rank means its replica, and a stage each of its replicas in turn",
    )
    parser.set_defaults(force=False)
    if command in _FORCE:
        parser.add_argument("--force", action="store_true", help=_FORCE[command])
    flags = parse(parser, argv)

    def change(port: AdminPort, name: str) -> str:
        path = f"/admin/actors/{quote(name, safe='', errors='replace') or '-'}/{command}"
        answer = port.call(path, {"force": flags.force, "wait": True})
        return f"{answer['replica']} {_OUTCOMES[command]}"

    def change_each(port: AdminPort) -> str:
        stage = (replica_of(each) for each in port.actors()["actors"] if each["role"] == flags.name)
        *earlier, last = dict.fromkeys(stage) or [flags.name]
        for name in earlier:
            print(change(port, name), flush=True)
        return change(port, last)

    return run(flags, change_each)
