"""What each way of failing means, in words, with what to do about it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from gateway.errors import Code
from gateway.telemetry.activity import Failure
from gateway.telemetry.records import CLIENT_CLOSED
from gateway.upstream.faults import Verdict
from gateway.upstream.recent_calls import CallError


class Meaning(NamedTuple):
    what: str
    advice: str = ""


_READ_IT = "The caller's error message says what is wrong."
_UNREACHABLE = Meaning(
    "No connection to the upstream, or its reply broke off",
    "See that the server is running and that its URL is right. `batchgate check` tries it.",
)
_TIMEOUT = Meaning(
    "The upstream was silent until the timeout",
    "It may be stuck or overloaded. BATCHGATE_UPSTREAM_TIMEOUT_S is how long the gateway waits.",
)
_KEY = Meaning(
    "The upstream refused the key",
    "Check the key that callers send, or the one that the gateway holds for this upstream.",
)
_UNPAID = Meaning("The account is out of credit or quota", "See the provider's billing page.")
_LIMITED = Meaning(
    "The upstream's rate limit was reached",
    "Set BATCHGATE_UPSTREAM_RPM or BATCHGATE_UPSTREAM_TPM to the provider's limit, so that "
    "requests wait in the gateway and merge.",
)
_SERVER = Meaning("The upstream had an error of its own", "Its log or status page may say why.")

_BY_CODE = {
    Code.invalid_header: Meaning("An X-Batchgate header is invalid", _READ_IT),
    Code.invalid_body: Meaning("The request's body is invalid", _READ_IT),
    Code.invalid_api_key: Meaning(
        "The caller has no valid tenant key", "`batchgate keygen` makes one."
    ),
    Code.not_allowed: Meaning("The tenant may not use this model or route", _READ_IT),
    Code.not_found: Meaning("The gateway has no such file, batch or route", _READ_IT),
    Code.body_too_large: Meaning("The body is too large", "BATCHGATE_MAX_BODY_MB is the limit."),
    Code.queue_full: Meaning(
        "The gateway's queue was full",
        "Requests come faster than they can be sent. Slow the callers, or raise "
        "BATCHGATE_MAX_QUEUED_PER_TENANT or BATCHGATE_MAX_QUEUED_MB.",
    ),
    Code.store_full: Meaning(
        "The job store is full", "Delete old files, or raise BATCHGATE_JOB_STORE_MB."
    ),
    Code.internal_error: Meaning("The gateway itself failed", "Its log has request_failed events."),
    Code.upstream_error: Meaning("The upstream failed a merged call", _SERVER.advice),
    Code.upstream_unreachable: _UNREACHABLE,
    Code.queue_timeout: Meaning(
        "Timed out in the queue",
        "A limit or the tenant's quota held the request for too long. Raise that limit, or "
        "BATCHGATE_QUEUE_TIMEOUT_MS for work that can wait.",
    ),
    Code.store_unavailable: Meaning("The job store cannot be reached"),
    Code.draining: Meaning("This replica was shutting down"),
    Code.upstream_timeout: _TIMEOUT,
}
_BY_STATUS = {
    401: _KEY,
    402: _UNPAID,
    403: Meaning("The upstream forbade the request", "The key may lack access to this model."),
    404: Meaning(
        "The upstream has no such route or model",
        "Check the model's name, the caller's base URL and BATCHGATE_UPSTREAM_URL.",
    ),
    429: _LIMITED,
    CLIENT_CLOSED: Meaning(
        "The caller left before its reply", "Its own timeout may be shorter than the wait."
    ),
}
_BY_VERDICT = {
    Verdict.NEVER_SENT: _UNREACHABLE._replace(what="No connection could be made"),
    Verdict.LOST: _UNREACHABLE._replace(what="The connection was lost"),
    Verdict.SILENT: _TIMEOUT,
    Verdict.SERVER_ERROR: _SERVER,
    Verdict.KEY_REFUSED: _KEY._replace(advice="Check the key that the gateway holds for it."),
    Verdict.UNPAID: _UNPAID,
    Verdict.OUT_OF_QUOTA: _UNPAID,
}


def meaning_of(status: int, code: str = "") -> Meaning:
    # A merged call's error is withheld from its members, but keeps the upstream's status.
    if code and not (code == Code.upstream_error.name and status in _BY_STATUS):
        return _BY_CODE.get(Code[code], Meaning(code))
    refused = Meaning("The upstream refused the request", _READ_IT)
    return _BY_STATUS.get(status, _SERVER if status >= 500 else refused)


def meaning_of_call(error: CallError) -> Meaning:
    meaning = _BY_VERDICT.get(error.verdict) or meaning_of(error.status)
    if error.status < 400:
        return meaning
    return meaning._replace(what=f"{meaning.what} ({error.status})")


def listed(failures: Mapping[Failure, int]) -> list[dict[str, Any]]:
    """The most common first."""
    return [
        {"status": status, "code": code or None, "requests": count}
        | meaning_of(status, code)._asdict()
        for (status, code), count in Counter(failures).most_common()
    ]
