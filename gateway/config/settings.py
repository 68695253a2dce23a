"""Every setting, defined once: for the environment, the flags, --help and the reference page."""

import argparse
import difflib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from gateway.config import values
from gateway.config.ignorable import FIELD_NAMES
from gateway.config.profiles import PROFILES
from gateway.config.redis_url import ALLOWED_FORMS, RedisAddress, parse_redis_url
from gateway.config.values import Address, Kind, number, one_of, whole

PREFIX = "BATCHGATE_"
MB = 2**20

UPSTREAM_KINDS = one_of("auto", *PROFILES)
COMPOSITE_MODES = one_of("off", "request", "auto", "always")
BATCH_APIS = one_of("auto", "openai", "anthropic", "off")
DEFER_MODES = one_of("off", "request", "low", "all")
BATCH_SIZES = whole(1, 4096)
WAITS_MS = number(0, 600_000)
RETRY_COUNTS = whole(0, 100)
QUEUE_TIMEOUTS_MS = whole(1, 86_400_000)

# What Kubernetes injects for a Service named batchgate or batchgate-something.
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)\w*)")


class SettingError(Exception):
    """A reason not to start. The message is one line for the operator, and holds no secret."""


class Definition(NamedTuple):
    name: str
    kind: Kind
    # As a user would write it. None: unset.
    default: str | None
    meaning: str
    secret: bool

    @property
    def variable(self) -> str:
        return PREFIX + self.name.upper()

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


def _setting(kind: Kind, default: str | None, meaning: str, *, secret: bool = False) -> Any:
    value = None if default is None else kind.parse(default)
    return field(default=value, repr=not secret, metadata={"is": (kind, default, meaning, secret)})


@dataclass(frozen=True, slots=True)
class Settings:
    upstream_url: str = _setting(
        values.UPSTREAM_URLS,
        None,
        "The base URL of the LLM API, or of each server of a pool. It is required.",
    )
    upstream_kind: str = _setting(
        UPSTREAM_KINDS,
        "auto",
        "The provider or server, whose caps and quirks then apply. auto goes by the host name.",
    )
    upstream_api_key: str | None = _setting(
        values.KEY,
        None,
        "A key that the gateway sends to the upstream. If it is unset, each caller's own key is "
        "forwarded.",
        secret=True,
    )
    upstream_timeout_s: float = _setting(
        number(0.01),
        "600",
        "How many seconds the upstream may stay silent. A call's total time has no limit.",
    )
    listen: Address = _setting(values.ADDRESS, "127.0.0.1:8790", "Where the proxy listens.")
    admin_listen: Address = _setting(
        values.ADDRESS, "127.0.0.1:8791", "Where probes, metrics and the status page are served."
    )
    tls_cert_file: str | None = _setting(
        values.FILE_PATH,
        None,
        "The proxy speaks HTTPS with this PEM certificate chain. The admin port stays HTTP.",
    )
    tls_key_file: str | None = _setting(
        values.FILE_PATH, None, "The private key of TLS_CERT_FILE, in PEM form with no password."
    )
    admin_token: str | None = _setting(
        values.KEY,
        None,
        "A token that the status page and the metrics then need, as a bearer token or a Basic "
        "password. The two probes do not need it.",
        secret=True,
    )
    redis_url: RedisAddress | None = _setting(
        Kind(ALLOWED_FORMS, parse_redis_url),
        None,
        "A Redis through which replicas share one queue and one quota. If it is unset, each has "
        "its own.",
        secret=True,
    )
    fleet_secret: str | None = _setting(
        values.TEXT,
        None,
        "A secret that all replicas share. It is mixed into the keys that encrypt what goes "
        "through Redis.",
        secret=True,
    )
    max_batch_size: int = _setting(
        BATCH_SIZES,
        "256",
        "The most items in a merged call. The provider's own cap applies if it is lower.",
    )
    max_batch_tokens: int | None = _setting(
        whole(1),
        None,
        "The most tokens in a merged call, by estimate. If it is unset, UPSTREAM_KIND decides.",
    )
    max_wait_ms: float = _setting(
        WAITS_MS,
        "20",
        "How long a batch may wait for more requests to join it, counted from its oldest request.",
    )
    adaptive: bool = _setting(
        values.BOOLEAN,
        "true",
        "If true, a batch waits only when more requests are likely, and the gateway finds the "
        "best batch size and concurrency. If false, a batch is sent when it is full or its wait "
        "is up.",
    )
    queue_timeout_ms: int = _setting(
        QUEUE_TIMEOUTS_MS, "30000", "How long a request may wait for capacity before it gets 503."
    )
    max_in_flight: int | None = _setting(
        whole(1),
        None,
        "The most calls that may be open at once, over all replicas. A stream counts until it "
        "ends.",
    )
    reserved_high: int = _setting(
        whole(0),
        "0",
        "How many of the calls that may be open at once are kept for high priority requests.",
    )
    endpoint_max_in_flight: int | None = _setting(
        whole(1),
        None,
        "The most calls that may be open at once on each server of a pool. The pool's own limit "
        "is the sum over its healthy servers.",
    )
    retries: int = _setting(
        RETRY_COUNTS,
        "0",
        "How many times a request is sent again after a temporary 429, a 5xx or a lost "
        "connection. If it is above 0, every request also waits when the upstream asks for a "
        "pause.",
    )
    high_latency_ms: float = _setting(
        number(1), "500", "The latency target of high priority requests."
    )
    upstream_rpm: float | None = _setting(
        number(0.01), None, "The most calls to the upstream in a minute, over all replicas."
    )
    upstream_tpm: int | None = _setting(
        whole(1),
        None,
        "The most tokens that the upstream is asked to handle in a minute, over all replicas.",
    )
    max_queued_per_tenant: int = _setting(
        whole(1), "10000", "How many of one tenant's requests may wait in one replica."
    )
    max_queued_mb: float = _setting(
        number(0.001),
        "256",
        "How many MB of requests one replica may hold. One tenant may take half.",
    )
    max_body_mb: float = _setting(
        number(0.001),
        "64",
        "The largest JSON body, after decompression. Uploads are streamed, so it does not limit "
        "them.",
    )
    composite: str = _setting(
        COMPOSITE_MODES,
        "request",
        "When several chat requests are put in one prompt: never, when a request's header asks, "
        "when it pays, or whenever they are eligible.",
    )
    composite_max_size: int = _setting(
        whole(1, 100), "16", "The most requests in one composite prompt."
    )
    audit_rate: float = _setting(
        number(0, 1),
        "0",
        "The share of merged requests that are also sent alone, in the background, and compared.",
    )
    cache_ttl_s: float = _setting(
        number(0), "0", "How many seconds repeatable results are cached. 0 turns the cache off."
    )
    cache_mb: float = _setting(
        number(0.001), "64", "The cache's size for each upstream, in a replica and again in Redis."
    )
    ignore_headers: tuple[str, ...] | None = _setting(
        values.NAMES,
        None,
        "More headers that may differ between requests without keeping them from merging.",
    )
    ignore_fields: frozenset[str] | None = _setting(
        FIELD_NAMES,
        None,
        "Body fields, such as user, seed or store, that may differ between requests without "
        "keeping them from merging. A merged call leaves them out.",
    )
    job_store: str | None = _setting(
        values.STORE_LOCATION,
        None,
        "Where batches and deferred requests are kept: SQLite for one machine, or PostgreSQL. If "
        "it is unset, jobs are off.",
        secret=True,
    )
    job_store_mb: float = _setting(
        number(0.001),
        "10240",
        "The size at which the job store refuses new work. One tenant may take half.",
    )
    batch_api: str = _setting(
        BATCH_APIS,
        "auto",
        "The upstream's own Batch API, which jobs then use. auto goes by UPSTREAM_KIND. With "
        "off, jobs use the gateway's queue.",
    )
    defer: str = _setting(
        DEFER_MODES,
        "request",
        "Which ordinary requests are run as jobs: none, those whose header asks, "
        "also those of low priority, or all.",
    )
    defer_wait_s: float = _setting(
        number(0, 86_400), "10", "How long deferred requests gather for a provider's batch."
    )
    defer_deadline_s: float = _setting(
        number(0.001), "86400", "After this long, a deferred request is sent as an ordinary call."
    )
    config: str | None = _setting(
        values.TEXT, None, "The path of the TOML file of tenants and upstreams."
    )
    allow_anonymous: bool = _setting(
        values.BOOLEAN,
        "false",
        "If true, a gateway that holds an upstream key may listen beyond loopback even though no "
        "tenant has a key.",
    )
    allow_paths: tuple[str, ...] | None = _setting(
        values.PATHS, None, "More paths that tenants may reach with a key that the gateway holds."
    )
    drain_timeout_s: float = _setting(
        number(0), "600", "After SIGTERM, how long open requests may take to finish."
    )
    log_level: str = _setting(
        one_of("debug", "info", "warning", "error"), "info", "The lowest level that is logged."
    )
    log_format: str = _setting(
        one_of("auto", "json", "console"),
        "auto",
        "The form of log lines. auto is console on a terminal, and json elsewhere.",
    )


DEFINITIONS = tuple(Definition(item.name, *item.metadata["is"]) for item in fields(Settings))


def add_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    group = parser.add_argument_group(
        "settings", f"Each is also a variable: --max-wait-ms is {PREFIX}MAX_WAIT_MS. The flag wins."
    )
    for setting in DEFINITIONS:
        if only is not None and setting.name not in only:
            continue
        default = f" Default: {setting.default}." if setting.default else ""
        text = f"{setting.meaning} Takes {setting.kind.allowed}.{default}"
        bare: dict[str, Any] = (
            {"nargs": "?", "const": "true"} if setting.kind is values.BOOLEAN else {}
        )
        group.add_argument(setting.flag, metavar="VALUE", help=text, **bare)
        if setting.secret:
            group.add_argument(
                f"{setting.flag}-file", metavar="PATH", help="The same, from a file."
            )


def as_variables(flags: Mapping[str, Any]) -> dict[str, str]:
    return {PREFIX + name.upper(): text for name, text in flags.items() if type(text) is str}


def load_settings(environ: Mapping[str, str], flags: Mapping[str, Any] | None = None) -> Settings:
    """`flags` is the parsed command line, as `vars(args)`."""
    flagged, chosen = as_variables(flags or {}), {}
    for setting in DEFINITIONS:
        read = read_secret if setting.secret else _read_variable
        text = read(flagged, setting.variable) or read(environ, setting.variable)
        if text := text if _keeps_quotes(setting) else values.unquoted(text):
            chosen[setting.name] = _parse(setting, text)
    settings = Settings(**chosen)
    if not settings.upstream_url:
        raise SettingError(
            f"{PREFIX}UPSTREAM_URL is not set: it must be an http:// or https:// URL, "
            "such as https://api.openai.com/v1"
        )
    _require_certificates(settings, environ)
    return settings


def _keeps_quotes(setting: Definition) -> bool:
    """A key works with its quotes if whatever else holds it was given the same env file."""
    return setting.secret and setting.kind in (values.KEY, values.TEXT)


def _require_certificates(settings: Settings, environ: Mapping[str, str]) -> None:
    """OpenSSL ignores a missing file, and every connection then fails."""
    options = settings.redis_url.options if settings.redis_url else {}
    paths = {f"{PREFIX}REDIS_URL: {name}": options[name] for name in options if name[:4] == "ssl_"}
    if "https://" in settings.upstream_url.lower():
        paths["SSL_CERT_FILE"] = environ.get("SSL_CERT_FILE", "")
    for name, path in paths.items():
        if path and not os.access(path, os.R_OK):
            raise SettingError(f"{name}={path!r} is not allowed: it must be a readable file")


def _parse(setting: Definition, text: str) -> Any:
    try:
        return setting.kind.parse(text)
    except values.Refused as error:
        raise SettingError(f"{setting.variable} is not allowed: {error}") from None
    except ValueError:
        # A URL can carry a key in its login or its query.
        hidden = setting.secret or (
            setting.kind is values.UPSTREAM_URLS and re.search("[@?]", text)
        )
        shown = " (value not shown)" if hidden else f"={text!r}"
        raise SettingError(
            f"{setting.variable}{shown} is not allowed: it must be {setting.kind.allowed}"
        ) from None


def _read_variable(environ: Mapping[str, str], variable: str) -> str:
    return environ.get(variable, "").strip()


def secret_path(environ: Mapping[str, str], variable: str) -> str:
    return values.unquoted(_read_variable(environ, f"{variable}_FILE"))


def read_secret(environ: Mapping[str, str], variable: str) -> str:
    """The variable's value, or the text of the file that `<variable>_FILE` names, or ""."""
    text = _read_variable(environ, variable)
    path = secret_path(environ, variable)
    if not path:
        return text
    if text:
        raise SettingError(f"{variable} and {variable}_FILE are both set: set one")
    try:
        text = read_text(Path(path)).strip()
    except ValueError as error:
        raise SettingError(f"{variable}_FILE={path!r} {error}") from None
    if not text:
        raise SettingError(f"{variable}_FILE={path!r} is empty: it must hold the secret")
    return text


def read_text(path: Path, max_bytes: int = 16 * MB) -> str:
    """A text file as an editor may have saved it. The ValueError says what is wrong with it."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if len(raw) > max_bytes:
        raise ValueError(f"is larger than {max_bytes // MB} MB")
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not UTF-8 at line {line}: save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def unknown_variables(environ: Mapping[str, str], named: Collection[str] = ()) -> list[str]:
    """A warning for each variable with our prefix that nothing reads, and for each key in quotes.

    `named` are the variables that hold the config file's keys.
    """
    keys = [*(setting.variable for setting in DEFINITIONS if _keeps_quotes(setting)), *named]
    quoted = [
        f"{name} is in quotes, which are used as part of it: remove them unless they are meant"
        for name in sorted(environ)
        if name in keys and values.unquoted(text := environ[name].strip()) != text
    ]
    known = [setting.variable for setting in DEFINITIONS]
    known += [f"{setting.variable}_FILE" for setting in DEFINITIONS if setting.secret]
    return quoted + [
        f"{name} is not a setting{did_you_mean(name, known, PREFIX)}"
        for name in sorted(environ)
        if name.startswith(PREFIX)
        and name not in known
        and name.removesuffix("_FILE") not in named
        and not _SERVICE_LINK.fullmatch(name)
        and not (name.endswith("_PORT") and "://" in environ[name])
    ]


def did_you_mean(word: str, known: Collection[str], prefix: str = "") -> str:
    stems = [name.removeprefix(prefix) for name in known]
    close = difflib.get_close_matches(word.removeprefix(prefix), stems, n=1)
    return f"; did you mean {prefix}{close[0]}?" if close else ""


def reference_table() -> str:
    """The table in docs/configuration.md."""
    rows = ["| Name | Default | Meaning | Takes |", "|---|---|---|---|"]
    for setting in DEFINITIONS:
        default = f"`{setting.default}`" if setting.default else "unset"
        name = f"`{setting.name.upper()}`" + (" (secret)" if setting.secret else "")
        allowed = setting.kind.allowed.replace("*", "`*`")
        rows.append(f"| {name} | {default} | {setting.meaning} | {allowed} |")
    return "\n".join(rows)
