"""Valkey, or any server that speaks its protocol, such as Redis."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import valkey

from actors.transfer.remote.backends.base import StoreFault
from conf.hosts import split_address
from conf.schema import TransferConf

_READ_BYTES = 256 << 10


class Client:
    def __init__(self, conf: TransferConf, timeout_s: float) -> None:
        assert conf.address is not None
        host, port = split_address(conf.address)
        # The pool replaces a connection that the server has closed, before it is next used.
        pool = valkey.ConnectionPool(
            host=host,
            port=port,
            username=conf.username,
            password=conf.password,
            socket_timeout=timeout_s,
            socket_read_size=_READ_BYTES,
            **(_tls_options(conf) if conf.tls else {}),
        )
        self._server = valkey.Valkey(connection_pool=pool)
        try:
            with _faults():
                self._server.ping()
        except StoreFault as fault:
            raise StoreFault(_with_cure(str(fault), conf)) from None

    def put(self, segments: Mapping[str, memoryview], expiry_s: int) -> None:
        with _faults(), self._server.pipeline(transaction=False) as pipeline:
            for name, data in segments.items():
                pipeline.set(name, data, ex=expiry_s)
            _answers(pipeline)

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        with _faults(), self._server.pipeline(transaction=False) as pipeline:
            for name in names:
                pipeline.get(name)
            return _answers(pipeline)

    def delete(self, names: Sequence[str]) -> None:
        with _faults():
            self._server.delete(*names)


def _answers(pipeline: Any) -> list[Any]:
    """Left to raise by itself, a pipeline would quote the failed command with its data."""
    answers: list[Any] = pipeline.execute(raise_on_error=False)
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return answers


def _tls_options(conf: TransferConf) -> dict[str, Any]:
    return {
        "connection_class": valkey.SSLConnection,
        "ssl_check_hostname": True,  # the client's default takes any trusted certificate
        "ssl_ca_certs": _readable(conf.tls_ca, "transfer.tls_ca"),
        "ssl_certfile": _readable(conf.tls_cert, "transfer.tls_cert"),
        "ssl_keyfile": _readable(conf.tls_key, "transfer.tls_key"),
        "ssl_password": "",  # or else OpenSSL asks at the terminal for a key's passphrase
    }


def _readable(path: str | None, key: str) -> str | None:
    """OpenSSL's own error does not say which file it could not open."""
    if path is None:
        return None
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.name
    except OSError as error:
        raise StoreFault(f"cannot read {path} ({key}): {error.strerror}") from None


def _with_cure(reason: str, conf: TransferConf) -> str:
    """Adds a hint, since a wrong TLS setting shows only as a closed or silent connection."""
    reason, said = reason.rstrip("."), reason.lower()
    if "certificate verify failed" in said:
        return f"{reason}; its certificate must name this address, and transfer.tls_ca its issuer"
    if "pem lib" in said or "[x509" in said:
        return f"{reason}; transfer.tls_ca, tls_cert and tls_key must be PEM, with no passphrase"
    if any(words in said for words in ("closed", "reset", "broken pipe", "eof", "alert")):
        if not conf.tls:
            return f"{reason}; if it speaks TLS, set transfer.tls = true"
        return f"{reason}; it may demand a certificate that it trusts, in transfer.tls_cert"
    if conf.tls and ("timeout" in said or "wrong version" in said):
        return f"{reason}; if it does not speak TLS, set transfer.tls = false"
    return reason


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except valkey.exceptions.OutOfMemoryError as error:
        raise StoreFault(f"OOM {error}") from None  # the client strips the error code
    except valkey.AuthenticationError as error:
        cure = "check transfer.password or VIGIL_TRANSFER_PASSWORD, and transfer.username"
        raise StoreFault(f"{str(error).rstrip('.')}; {cure}") from None
    except valkey.ValkeyError as error:
        raise StoreFault(" ".join(str(error).split())) from None
