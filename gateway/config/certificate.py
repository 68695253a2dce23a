"""The proxy's TLS certificate: reading its two files, and saying what is wrong with them."""

import os
import ssl
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from cryptography import x509

from gateway.config.settings import MB, PREFIX, SettingError, Settings

_CERT, _KEY = f"{PREFIX}TLS_CERT_FILE", f"{PREFIX}TLS_KEY_FILE"


@dataclass(frozen=True, slots=True)
class Certificate:
    """Two are equal if they present the same chain."""

    # The server's own certificate is first.
    chain: tuple[x509.Certificate, ...]
    context: ssl.SSLContext = field(compare=False)

    @property
    def expires(self) -> datetime:
        return self.chain[0].not_valid_after_utc

    @property
    def names(self) -> list[str]:
        """The hosts and addresses under which clients accept it."""
        for extension in self.chain[0].extensions:
            if isinstance(extension.value, x509.SubjectAlternativeName):
                return [str(name.value) for name in extension.value]
        return []

    def warnings(self, now: datetime) -> list[str]:
        """It is served all the same: a clock may be wrong, and not every client verifies."""
        if now > self.expires:
            return [f"{_CERT} expired at {shown_time(self.expires)}: clients will refuse it"]
        if now < (begins := self.chain[0].not_valid_before_utc):
            return [f"{_CERT} is not valid before {shown_time(begins)}: clients will refuse it"]
        return []


def shown_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def load_certificate(settings: Settings) -> Certificate | None:
    """None if the proxy speaks plain HTTP. Raises SettingError."""
    cert_path, key_path = settings.tls_cert_file, settings.tls_key_file
    if not (cert_path or key_path):
        return None
    if not (cert_path and key_path):
        given, missing = (_CERT, _KEY) if cert_path else (_KEY, _CERT)
        raise SettingError(f"{given} is set without {missing}: set both, or neither")
    cert, key = f"{_CERT}={cert_path!r}", f"{_KEY}={key_path!r}"
    cert_pem, key_pem = _read(_CERT, cert_path), _read(_KEY, key_path)
    try:
        chain = tuple(x509.load_pem_x509_certificates(cert_pem))
    except (ValueError, x509.InvalidVersion):
        chain = ()
    # The parser passes over a last certificate that is cut short.
    if not chain or len(chain) != cert_pem.count(b"-----BEGIN CERTIFICATE"):
        raise SettingError(f"{cert} must hold whole certificates in PEM form, as ASCII text")

    def no_password() -> str:
        # OpenSSL would otherwise ask for one on the terminal.
        raise SettingError(f"{key} is encrypted: remove its password with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(cert_path, key_path, no_password)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise SettingError(f"{key} is not the key of the first certificate in {cert}") from None
        if key_pem.count(b"PRIVATE KEY-----") < 2:
            problem = f"{key} must hold a whole private key in PEM form, as ASCII text"
            raise SettingError(problem) from None
        why = reason.lower().replace("_", " ") if reason else "one of them is damaged"
        raise SettingError(f"{cert} and {key} cannot be used: {why}") from None
    return Certificate(chain, context)


def _read(variable: str, path: str) -> bytes:
    # OpenSSL opens it again, which a pipe does not allow.
    if os.path.exists(path) and not os.path.isfile(path):
        raise SettingError(f"{variable}={path!r} must be a regular file")
    try:
        with Path(path).open("rb") as file:
            return file.read(MB)
    except OSError as error:
        raise SettingError(f"{variable}={path!r} cannot be read: {error.strerror}") from None
