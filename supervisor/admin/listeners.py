"""The ports that the supervisor holds for as long as it runs."""

import socket
import ssl
from typing import NoReturn

# Connections made while the API restarts wait here, instead of being refused.
BACKLOG = 4096
# OpenSSL's errors for a key that does not match the certificate. It gives the second if their
# algorithms differ.
_MISMATCHES = ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")


class CannotListen(Exception):
    pass


def listen(table: str, host: str, port: int) -> socket.socket:
    """`table` names the conf keys in the error."""
    try:
        # Prefer IPv4 for a name that has both kinds of address, such as localhost: clients expect
        # it.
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


def tls_context(table: str, cert: str | None, key: str | None) -> ssl.SSLContext | None:
    """None for plain HTTP. Raises CannotListen, with one line that names the file at fault."""
    if cert is None:
        return None
    cert_file = f"{cert} ({table}.tls_cert)"
    key_file = cert_file if key is None else f"{key} ({table}.tls_key)"
    for path, named in ((cert, cert_file), (key or cert, key_file)):
        try:
            open(path, "rb").close()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise CannotListen(f"cannot read {named}: {cause}") from None
    try:  # OpenSSL's error for a pair does not say which of the two it could not parse
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cert)
    except ssl.SSLError:
        raise CannotListen(f"{cert_file} holds no PEM certificate") from None

    def ask_passphrase() -> NoReturn:  # without this callback, OpenSSL would prompt at the terminal
        raise CannotListen(f"the key in {key_file} is encrypted; give one with no passphrase")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(cert, key, ask_passphrase)
    except ssl.SSLError as error:
        if error.reason in _MISMATCHES:
            raise CannotListen(f"the key in {key_file} does not belong to {cert_file}") from None
        if error.reason in (None, "PEM_LIB"):
            hint = f"; set {table}.tls_key" if key is None else ""
            raise CannotListen(f"{key_file} holds no PEM private key{hint}") from None
        raise CannotListen(f"cannot use {cert_file}: {error.reason}") from None
    return context


def url(host: str, port: int, *, tls: bool = False) -> str:
    scheme = "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
