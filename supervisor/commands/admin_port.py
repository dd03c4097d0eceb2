"""How the commands reach the admin port of a running server."""

import argparse
import json
import ssl
import sys
import urllib.request
from collections.abc import Callable, Mapping
from http.client import HTTPException
from typing import Any

from conf.loader import ConfError, load
from conf.schema import AdminConf, ApiConf
from supervisor.admin.listeners import url
from supervisor.commands.flags.settings import add_conf_flags, refuse
from supervisor.commands.flags.vllm import parse_flags
from supervisor.telemetry.logs import printable

FAILED = 1
BAD_FLAG = 2
_TIMEOUT_S = 10


class Failure(Exception):
    pass


class AdminPort:
    def __init__(self, flags: argparse.Namespace) -> None:
        """Raises ConfError."""
        refuse(flags.problems)
        conf = load(flags.conf, flags.set)
        admin = conf.admin
        names_api = flags.url is None and any(each.startswith("api.port=") for each in flags.set)
        self._api_port = conf.api.port if names_api else None
        own = url_of(admin)
        self._url, self._key = (flags.url or own).rstrip("/"), admin.key
        if not self._url.startswith(("http://", "https://")):
            raise ConfError(f"--url must begin with http:// or https://, not {flags.url!r}")
        tls = ssl.create_default_context()
        if flags.url is None and admin.tls_cert is not None:
            # Trust exactly the certificate that the server was given, whatever names it was issued
            # for.
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.check_hostname = False
            tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            try:
                tls.load_verify_locations(admin.tls_cert)
            except OSError as error:
                raise ConfError(f"cannot use {admin.tls_cert} (admin.tls_cert): {error}") from None
        # With no handlers for proxies and redirects, the key goes nowhere else.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler(context=tls))

    def actors(self) -> dict[str, Any]:
        """GET /admin/actors. Raises Failure, also if --port shows that another server is meant."""
        answer: dict[str, Any] = self.call("/admin/actors")
        if self._api_port not in (None, port := answer.get("api_port", self._api_port)):
            raise Failure(
                f"the server at {self._url} has its API on port {port}, not {self._api_port}; "
                "give the admin port of the one you mean, with --set admin.port=N or --url"
            )
        return answer

    def call(self, path: str, body: Mapping[str, object] | None = None) -> Any:
        """A GET, or with a body a POST that lasts as long as its change. Raises Failure."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self._url + path, data, headers)
            with self._opener.open(request, timeout=None if data else _TIMEOUT_S) as response:
                status, text = response.status, response.read()
        except (OSError, ValueError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise Failure(f"no answer from {self._url}: {cause}") from None
        try:
            answer = json.loads(text)
            if status < 300:
                return answer
            message = answer["error"]["message"].replace('{"force": true}', "--force")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure(f"{self._url} is not Vigil's admin port") from None
        if status == 401:
            message = f"{self._url} needs its admin.key; give it in VIGIL_ADMIN_KEY or by --conf"
        elif status == 404 and not answer["error"].get("code"):
            message = f"{self._url} is not Vigil's admin port"
        raise Failure(message)


def url_of(port: AdminConf | ApiConf) -> str:
    """The URL at which a client on the server's host reaches the port."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(port.host, port.host)
    return url(host, port.port, tls=port.tls_cert is not None)


def parser_for(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"vigil {command}", description=description, allow_abbrev=False
    )
    parser.add_argument("--url", help="of the admin port (default: where the conf puts it)")
    add_conf_flags(parser)
    return parser


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Takes the rest of the server's own command line too, with its model."""
    flags = parse_flags(parser, argv, takes_model=True)
    if flags.model is not None and not is_model(flags.model):
        flags.problems.append("there is one argument too many; see --help")
    return flags


def is_model(word: str) -> bool:
    """No actor or stage has a name like a hub id or a folder."""
    return "/" in word


def replica_of(actor: Mapping[str, Any]) -> str:
    return str(actor["name"]).partition(".")[0]


def run(flags: argparse.Namespace, action: Callable[[AdminPort], str]) -> int:
    """Prints what `action` returns, or one line of error. Returns the exit status."""
    try:
        print(action(AdminPort(flags)))
    except (ConfError, Failure) as error:
        print(f"vigil: {printable(str(error))}", file=sys.stderr)
        return BAD_FLAG if isinstance(error, ConfError) else FAILED
    except KeyboardInterrupt:
        print("vigil: interrupted; a change that has begun goes on", file=sys.stderr)
        return FAILED
    return 0
