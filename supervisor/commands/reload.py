"""Has a running server read its conf and its model again, and waits until it has moved to them."""

from supervisor.commands.admin_port import AdminPort, parse, parser_for, run
from supervisor.telemetry.logs import printable


def main(argv: list[str]) -> int:
    parser = parser_for("reload", __doc__)
    parser.add_argument(
        "--force",
        action="store_true",
        help="even if the old replicas must stop first, or requests outlast supervisor.drain_s",
    )
    flags = parse(parser, argv)

    def reload(port: AdminPort) -> str:
        port.actors()  # that it is the server which the flags describe
        answer = port.call("/admin/reload", {"force": flags.force, "wait": True})
        if not answer["changed"]:
            return "nothing has changed"
        model = port.call("/admin/model")
        return printable(
            f"reloaded, with changes to {', '.join(answer['changed'])}; "
            f"serving {model['name']}, with the fingerprint {model['fingerprint']}"
        )

    return run(flags, reload)
