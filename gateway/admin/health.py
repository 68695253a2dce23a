"""Whether the gateway is working, judged from the rest of /stats. No I/O, no clock."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from gateway.admin.failures import meaning_of
from gateway.telemetry.activity import Activity

Json = dict[str, Any]
Level = Literal["failing", "degraded", "note"]

_LEVELS = ("failing", "degraded", "note")
# Fewer than this may be a stray browser, or one bad request.
_MIN_FAILURES = 3
_FAILING_SHARE, _DEGRADED_SHARE = 0.9, 0.05
_MISSED_SHARE = _FAILED_LINES_SHARE = 0.1
# An endpoint's state is only history once it has had no call for this long.
_STALE_S = 60
_OUTAGE_SHOWN_S = 300
# A long answer looks like a hang at first. It is an outage at this multiple of `max_silence_s`.
_SILENCE_FACTOR = 3
# The errors after which a fallback is tried. None stands for no reply.
_FALLS_BACK = (None, 502, 503, 529)
_LAG_MS = 250
_MAX_PROBLEMS = 12


class Problem(NamedTuple):
    level: Level
    what: str
    advice: str = ""
    # How long ago it began, if that is known.
    since_s: int | None = None


def health(stats: Json, latest: Activity, *, is_healthy: bool) -> Json:
    """`latest` is the last few seconds' requests, or enough of them to judge by."""
    problems = [
        *_of_process(stats, is_healthy=is_healthy),
        *(problem for each in stats["upstreams"] for problem in _of_upstream(each, stats)),
        *_of_requests(latest),
        *_of_features(stats),
        *_of_batches(stats["jobs"]["batches"] if stats["jobs"] else []),
    ]
    problems.sort(key=lambda problem: _LEVELS.index(problem.level))
    state = problems[0].level if problems and problems[0].level != "note" else _untroubled(stats)
    return {"state": state, "problems": [each._asdict() for each in problems[:_MAX_PROBLEMS]]}


def _untroubled(stats: Json) -> str:
    if stats["recent"]["answered"]:
        return "working"
    has_work = (
        any(each["in_flight"] for each in stats["upstreams"])
        or any(each["waiting_for"] for each in stats["tenants"])
        or (stats["jobs"] and stats["jobs"]["lines_waiting"])
    )
    return "waiting" if has_work else "idle"


def _of_process(stats: Json, *, is_healthy: bool) -> Iterator[Problem]:
    if not is_healthy:
        yield Problem("failing", "A background task has stopped", "Restart this replica.")
    if not stats["ready"]:
        yield Problem("degraded", "This replica is starting or shutting down")
    if (stats["recent"]["loop_lag_p99_ms"] or 0) > _LAG_MS:
        advice = "That delays every request. Give it more CPU, or add replicas."
        yield Problem("note", "This replica is short of CPU", advice)


def _is_down(endpoint: Json) -> bool:
    if endpoint["state"] == "silent":
        return bool(endpoint["since_s"] >= _SILENCE_FACTOR * endpoint["max_silence_s"])
    return bool(endpoint["state"] == "failing" and endpoint["last_call_s"] <= _STALE_S)


def _falls_back(upstream: Json, stats: Json) -> bool:
    """Whether its requests go on to a fallback that is up. Those in hanging calls do not."""
    fallbacks = (each for each in stats["upstreams"] if each["name"] == upstream["fallback"])
    return any(not all(map(_is_down, each["endpoints"])) for each in fallbacks) and all(
        each["state"] == "failing" and each["last_error"]["status"] in _FALLS_BACK
        for each in upstream["endpoints"]
    )


def _of_upstream(upstream: Json, stats: Json) -> Iterator[Problem]:
    is_out = all(map(_is_down, upstream["endpoints"])) and not _falls_back(upstream, stats)
    level: Level = "failing" if is_out else "degraded"
    for endpoint in upstream["endpoints"]:
        yield from _of_endpoint(endpoint, level)
    if any(each["paused_s"] for each in upstream["learned"]):
        what = f"Calls are paused after a 429 from the upstream “{upstream['name']}”"
        yield Problem("degraded", what, "Requests wait in the gateway until the pause is over.")
    if upstream["queue"] == "alone":
        what = f"Redis is away, so this replica batches alone for “{upstream['name']}”"
        advice = "Requests are still served, within this replica's share of each limit."
        yield Problem("degraded", what, advice)


def _of_endpoint(endpoint: Json, level: Level) -> Iterator[Problem]:
    name, state, since_s = endpoint["name"], endpoint["state"], endpoint["since_s"]
    error, outage = endpoint["last_error"], endpoint["last_outage"]
    if state == "silent":
        advice = "It may be stuck, or these answers may take unusually long."
        yield Problem(level, f"{name} is not answering", advice, since_s)
    elif state in ("failing", "degraded"):
        what = f"{name} is failing" if state == "failing" else f"Some calls to {name} are failing"
        if endpoint["last_call_s"] > _STALE_S:
            what = f"{name} failed when it was last called"
        yield Problem(level, f"{what}. {error['what']}", error["advice"], since_s)
    elif outage and outage["ended_ago_s"] <= _OUTAGE_SHOWN_S:
        advice = f"It failed for {outage['lasted_s']:,} s. {outage['what']}."
        yield Problem("note", f"{name} has recovered", advice, outage["ended_ago_s"])


def _of_requests(latest: Activity) -> Iterator[Problem]:
    failures, requests = latest.failures, latest.requests
    failed = failures.total()
    if failed < max(_MIN_FAILURES, _DEGRADED_SHARE * requests):
        return
    [((status, code), _)] = failures.most_common(1)
    meaning = meaning_of(status, code)
    what = f"{failed:,} of the last {requests:,} requests failed. {meaning.what} ({status})"
    level: Level = "failing" if failed >= _FAILING_SHARE * requests else "degraded"
    yield Problem(level, what, meaning.advice)


def _of_features(stats: Json) -> Iterator[Problem]:
    if stats["jobs"] and not stats["jobs"]["store"]["up"]:
        advice = f"Jobs wait, and new ones are refused: {stats['jobs']['store']['problem']}"
        yield Problem("degraded", "The job store cannot be used", advice)
    for tenant in stats["tenants"]:
        missed, judged = tenant["recent"]["missed"], tenant["recent"]["met"]
        judged += missed
        if missed >= max(_MIN_FAILURES, _MISSED_SHARE * judged):
            what = f"{tenant['name']} missed its latency target on {missed:,} of {judged:,}"
            advice = (
                "The target may be shorter than the upstream's own time. Other requests make way "
                "for it only under BATCHGATE_MAX_IN_FLIGHT or BATCHGATE_ENDPOINT_MAX_IN_FLIGHT."
            )
            yield Problem("degraded", f"{what} requests in the last minute", advice)
    for subject in stats["audits"]["subjects"]:
        if subject["state"] != "merging":
            what = f"Merging changed the answers of {subject['model']} for {subject['tenant']}"
            advice = "Run `batchgate compare` on these requests."
            if subject["state"] == "stopped":
                advice = f"Its requests go unmerged for ten minutes. {advice}"
            yield Problem("degraded", what, advice)


def _of_batches(batches: list[Json]) -> Iterator[Problem]:
    """Their lines are not requests, and a line that is refused is no fault of its endpoint."""
    for batch in batches:
        if batch["status"].startswith("cancel") or (batch["ended_ago_s"] or 0) > _OUTAGE_SHOWN_S:
            continue
        failed, ended = batch["failed"], batch["failed"] + batch["completed"]
        if failed >= max(_MIN_FAILURES, _FAILED_LINES_SHARE * ended):
            what = f"{failed:,} of {ended:,} lines failed in {batch['id']} of {batch['tenant']}"
            yield Problem("degraded", what, "The batch's results say why each one failed.")
