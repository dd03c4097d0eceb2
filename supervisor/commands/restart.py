"""Replaces an actor of a running server, losing no request, and waits until that is done."""

from urllib.parse import quote

from supervisor.commands.admin_port import AdminPort, parser_for, run


def main(argv: list[str]) -> int:
    parser = parser_for("restart", __doc__)
    parser.add_argument("name", metavar="NAME", help="such as decode-0; a rank means its replica")
    parser.add_argument(
        "--force", action="store_true", help="even if its stage then has no replica for a while"
    )
    flags = parser.parse_args(argv)

    def restart(port: AdminPort) -> str:
        path = f"/admin/actors/{quote(flags.name, safe='', errors='replace') or '-'}/restart"
        answer = port.call(path, {"force": flags.force, "wait": True})
        return f"{answer['replica']} has been restarted, and is ready"

    return run(flags, restart)
