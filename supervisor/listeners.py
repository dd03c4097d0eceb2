"""The ports that the supervisor holds for as long as it runs."""

import socket

# Connections made while the API restarts wait here, instead of being refused.
BACKLOG = 4096


class CannotListen(Exception):
    pass


def listen(table: str, host: str, port: int) -> socket.socket:
    """`table` names the conf keys in the error."""
    try:
        # Of a name with both kinds of address, such as localhost, clients expect IPv4 to work.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(
            address, family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        where = url(host, port).removeprefix("http://")
        raise CannotListen(
            f"cannot listen on {where} ({table}.host, {table}.port): {cause}"
        ) from None


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
