from pathlib import Path

import pytest

from supervisor.admin.listeners import CannotListen, tls_context, url
from tests.certificates import certificate


def refusal(cert, key):
    with pytest.raises(CannotListen) as caught:
        tls_context("api", cert, key)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_no_certificate_means_plain_http():
    assert tls_context("api", None, None) is None


def test_the_key_may_be_in_its_own_file_or_in_the_certificates(tmp_path):
    cert, key = certificate(tmp_path)
    (both := tmp_path / "both.pem").write_text(Path(key).read_text() + Path(cert).read_text())
    assert tls_context("api", cert, key) is not None
    assert tls_context("api", str(both), None) is not None


def test_a_bad_file_is_named_with_its_conf_key(tmp_path):
    cert, key = certificate(tmp_path)
    gone = str(tmp_path / "gone")
    assert refusal(gone, key) == f"cannot read {gone} (api.tls_cert): No such file or directory"
    assert refusal(cert, str(tmp_path)) == f"cannot read {tmp_path} (api.tls_key): Is a directory"
    assert refusal(key, cert) == f"{key} (api.tls_cert) holds no PEM certificate"
    assert refusal(cert, cert) == f"{cert} (api.tls_key) holds no PEM private key"
    assert refusal(cert, None).endswith("holds no PEM private key; set api.tls_key")


@pytest.mark.parametrize("options", [{}, {"algorithm": ["ed25519"]}])
def test_the_key_of_another_certificate_is_refused(tmp_path, options):
    cert, _ = certificate(tmp_path)
    _, other = certificate(tmp_path, "other", **options)
    assert "(api.tls_key) does not belong to" in refusal(cert, other)


def test_an_encrypted_key_is_refused_without_a_prompt(tmp_path):
    assert "is encrypted" in refusal(*certificate(tmp_path, passphrase="secret"))


def test_a_url_has_the_scheme_and_brackets_that_it_needs():
    assert url("127.0.0.1", 1) == "http://127.0.0.1:1"
    assert url("::1", 1, tls=True) == "https://[::1]:1"
