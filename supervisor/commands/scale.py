"""Sets how many replicas a stage of a running server has, and waits until that is so."""

from supervisor.commands.admin_port import AdminPort, parse, parser_for, run


def main(argv: list[str]) -> int:
    parser = parser_for("scale", __doc__)
    parser.add_argument("stage", metavar="STAGE", help="encoder, prefill or decode")
    parser.add_argument("replicas", metavar="N", type=int)
    parser.add_argument(
        "--force", action="store_true", help="even with no room, or if none that is ready stays"
    )
    flags = parse(parser, argv)

    def scale(port: AdminPort) -> str:
        port.actors()  # that it is the server which the flags describe
        body = {"stage": flags.stage, "replicas": flags.replicas, "force": flags.force}
        port.call("/admin/scale", body | {"wait": True})
        return f"{flags.stage} has {flags.replicas} replica{'' if flags.replicas == 1 else 's'}"

    return run(flags, scale)
