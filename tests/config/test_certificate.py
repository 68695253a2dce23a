"""The certificate's files, as they come and as they go wrong."""

import os
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from gateway.config.certificate import load_certificate
from gateway.config.settings import SettingError, load_settings
from tests.support.certificates import Certificates, first_of


@pytest.fixture
def files(tmp_path):
    return Certificates(tmp_path)


def load(files, **changed):
    environ = files.environ | {f"BATCHGATE_TLS_{n}_FILE": str(v) for n, v in changed.items()}
    return load_certificate(load_settings(environ | {"BATCHGATE_UPSTREAM_URL": "http://a"}))


def encrypted(key):
    password = serialization.BestAvailableEncryption(b"word")
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return serialization.load_pem_private_key(key, None).private_bytes(*form, password)


@pytest.mark.parametrize(
    "saved",
    [
        lambda pem: b"\xef\xbb\xbf" + pem,
        lambda pem: pem.replace(b"\n", b"\r\n"),
        lambda pem: b"Bag Attributes\n    friendlyName: a\n" + pem.rstrip(),
    ],
    ids=["bom", "crlf", "exported"],
)
def test_files_as_tools_save_them(files, saved):
    clean = load(files)
    for path in (files.cert, files.key):
        path.write_bytes(saved(path.read_bytes()))
    assert load(files) == clean and len(clean.chain) == 2


def test_one_file_may_hold_both(files):
    clean = load(files)
    files.cert.write_bytes(files.key.read_bytes() + files.cert.read_bytes())
    assert load(files, KEY=files.cert) == clean


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda cert, key: (key, cert), "CERT_FILE=.* whole certificates in PEM"),
        (lambda cert, key: (b"", key), "CERT_FILE=.* whole certificates in PEM"),
        (lambda cert, key: (cert[:-100], key), "CERT_FILE=.* whole certificates in PEM"),
        (lambda cert, key: (first_of(cert), key), "CERT_FILE=.* in PEM"),
        (lambda cert, key: (cert.decode().encode("utf-16"), key), "CERT_FILE=.* ASCII"),
        (lambda cert, key: (cert, key[:100]), "KEY_FILE=.* whole private key"),
        (lambda cert, key: (cert, cert), "KEY_FILE=.* whole private key"),
        (lambda cert, key: (cert, key[:50] + key[90:]), "damaged"),
        (lambda cert, key: (cert, encrypted(key)), "KEY_FILE=.* is encrypted"),
    ],
)
def test_a_wrong_file_is_named(files, spoil, named):
    cert, key = spoil(*files.issue())
    files.cert.write_bytes(cert)
    files.key.write_bytes(key)
    with pytest.raises(SettingError, match=named):
        load(files)


@pytest.mark.parametrize("key_type", trustme.KeyType)
def test_another_certificates_key_is_named(files, key_type):
    files.key.write_bytes(files.issue(key_type=key_type)[1])
    with pytest.raises(SettingError, match="is not the key of the first certificate"):
        load(files)


def test_a_wrong_path_is_named_and_a_pasted_key_is_not_shown(files, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, named in [
        ("", "CERT_FILE is set without BATCHGATE_TLS_KEY_FILE"),
        (tmp_path / "none", "No such file"),
        (tmp_path / "pipe", "regular file"),
        (files.key.read_text(), "not its content"),
    ]:
        with pytest.raises(SettingError, match=named) as raised:
            load(files, KEY=path)
        assert "BEGIN" not in str(raised.value)
    assert load(files, KEY="", CERT="") is None


def test_a_certificate_outside_its_dates_is_warned_of(files):
    begins, day = datetime(2030, 1, 1, tzinfo=UTC), timedelta(days=1)
    files.write(not_before=begins, not_after=begins + 2 * day)
    early, valid, late = (load(files).warnings(begins + days * day) for days in (-1, 1, 3))
    assert "not valid before 2030-01-01" in early[0] and "expired at 2030-01-03" in late[0]
    assert valid == []
