"""Self-signed certificates for loopback, made with the openssl program."""

import shutil
import subprocess

import pytest

_ELLIPTIC = ("ec", "-pkeyopt", "ec_paramgen_curve:prime256v1")
_LOOPBACK = "DNS:localhost,IP:127.0.0.1,IP:::1"


def certificate(folder, name="server", *, algorithm=_ELLIPTIC, passphrase=None, names=_LOOPBACK):
    """The paths of a new certificate and of its key."""
    if shutil.which("openssl") is None:
        pytest.skip("needs the openssl program")
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", *algorithm, "-days", "2"]
    command += ["-subj", "/CN=localhost", "-out", cert, "-keyout", key]
    command += ["-addext", f"subjectAltName={names}"]
    command += ["-passout", f"pass:{passphrase}"] if passphrase else ["-nodes"]
    subprocess.run(command, check=True, capture_output=True)
    return str(cert), str(key)
