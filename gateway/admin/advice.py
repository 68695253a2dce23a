"""Why requests did not merge, in words, with what to change."""

from collections import Counter
from typing import Any

from gateway.admin.remedies import is_worth_ignoring, remedy
from gateway.batching.base import SHORT_TOKENS
from gateway.pipeline.diagnostics import TOGETHER_MS, Diagnostics, KeyPart, cause_of

# By kind: what keeps the requests apart, and what to change. {} is the header's or field's name.
_DIFFERENCES = {
    "header": (
        "The header {} differs",
        "If it is no credential and cannot change the answer, add {} to BATCHGATE_IGNORE_HEADERS. "
        "Merged calls then go without it.",
    ),
    "credential": (
        "The header {} differs",
        "It looks like a credential. It decides who pays, so every call must carry it. Callers "
        "merge if they use one account, as they do when the gateway holds the key "
        "(BATCHGATE_UPSTREAM_API_KEY).",
    ),
    "field": (
        "The body field {} differs",
        "A call has one value for it. Have callers send the same {}, or leave it out.",
    ),
    "query": ("The query string differs", "Have callers send the same one, such as api-version."),
    "path": (
        "The path or the upstream differs",
        "Give all callers the same base URL, unless they mean different deployments.",
    ),
    "tenant": (
        "The tenant differs",
        "Composite prompts and tenants with isolate = true never share a call with another tenant. "
        "Callers that trust each other can share one tenant.",
    ),
    "shape": (
        "The items are of different kinds",
        "Text does not merge with token ids, nor a stream with a whole reply, nor in a composite "
        "prompt a short item with a much longer one. This is expected.",
    ),
}
_PROMPT = (
    "The body field {} differs",
    "In a composite prompt only the last user message may differ. Move what changes, such as a "
    "date or a name, out of the system prompt and earlier turns.",
)
_IGNORABLE = (
    "The body field {} differs",
    "A call has one value for it. If a merged call can do without it, add {} to "
    "BATCHGATE_IGNORE_FIELDS.",
)
_SPECIAL = {
    KeyPart("field", "model"): (
        "The body field {} differs",
        "Each model has its own batches. If two names mean one model, use one of them.",
    ),
    KeyPart("field", "messages"): _PROMPT,
    KeyPart("field", "system"): _PROMPT,
    KeyPart("field", "instructions"): _PROMPT,
    KeyPart("field", "input"): _PROMPT,
    KeyPart("header", "content-type"): (
        "The header {} differs",
        "It is never ignored. Have all callers send exactly application/json.",
    ),
    **{
        KeyPart("header", name): (
            "The header {} differs",
            "It chooses the version or the features of the API, so a call must carry it. Have "
            "callers send the same one.",
        )
        for name in ("anthropic-version", "anthropic-beta", "openai-beta")
    },
    **{
        KeyPart("header", name): (
            "The header {} differs",
            "It is never ignored. Remove it in the proxy that is in front of the gateway.",
        )
        for name in ("origin", "x-http-method-override", "x-http-method", "x-method-override")
    },
}

_ALONE = {
    "route": (
        "The route takes no list",
        "It is passed through, and still counts against the limits. Some routes merge only when "
        "BATCHGATE_UPSTREAM_KIND says which server this is.",
    ),
    "composite_off": (
        "Chat requests, with composite prompts off",
        "For short answers under a shared prompt, set BATCHGATE_COMPOSITE=auto, or send "
        "X-Batchgate-Mode: composite. Items can then influence each other: "
        "try `batchgate compare` first.",
    ),
    "body": (
        "The body cannot be merged safely",
        "It is passed through unchanged, and its X-Batchgate-Detail names the cause.",
    ),
    "long": (
        "The answers may be long",
        f"Side by side they finish sooner. If they are short, set max_tokens to {SHORT_TOKENS} or "
        "less. If a request cap is the trouble, set BATCHGATE_UPSTREAM_RPM: they merge under it.",
    ),
    "losing": (
        "Composite prompts were failing",
        "The model's replies to this prompt were too often unusable, so merging it is paused. "
        "Lower BATCHGATE_COMPOSITE_MAX_SIZE, or use a model with structured output.",
    ),
    "no_saving": (
        "A composite prompt would have saved no tokens",
        "These requests share too little text. Put the shared instructions in the system prompt, "
        "or in a template of 200 characters or more. If calls are what is scarce, set "
        "BATCHGATE_UPSTREAM_RPM or BATCHGATE_COMPOSITE=always.",
    ),
    "drift": (
        "Audits found that merging changed answers",
        "This prompt or model goes unmerged for ten minutes. Run `batchgate compare` on these "
        "requests, then lower the batch size or turn merging off for them.",
    ),
    "sparse": (
        "No similar request was waiting",
        "Normal in light traffic. To merge more, send requests concurrently, or make them wait "
        "with BATCHGATE_ADAPTIVE=false and a higher BATCHGATE_MAX_WAIT_MS.",
    ),
    "full": (
        "The request filled a call by itself",
        "Nothing is lost. If the upstream takes more, raise BATCHGATE_MAX_BATCH_SIZE or "
        "BATCHGATE_MAX_BATCH_TOKENS. A size that it has refused is avoided for a few minutes.",
    ),
    "costly": (
        "Merging would have been slower",
        "The upstream has room, and most of a call's time goes on its text. Requests merge again "
        "when they have to queue. If calls are what is scarce, set BATCHGATE_UPSTREAM_RPM.",
    ),
    "urgent": (
        "The request would not wait",
        "High priority, and a queue timeout close to BATCHGATE_MAX_WAIT_MS, do not wait for "
        "a batch. Keep them for requests that need it.",
    ),
    "asked": ("The caller asked to go alone", "Remove X-Batchgate-Mode: direct to let it merge."),
    "fallback": (
        "An earlier call failed",
        "The request was sent again by itself. batchgate_fallbacks_total and the log say why.",
    ),
}
_GROUPS = {
    **dict.fromkeys(("idle", "waited", "paced"), "sparse"),
    **dict.fromkeys(("priority", "hurried"), "urgent"),
    "cut": "full",
}
_APART = "The differences named above keep requests apart, so start with those."


def _grouped(alone: Counter[str]) -> Counter[str]:
    grouped: Counter[str] = Counter()
    for reason, count in alone.items():
        grouped[_GROUPS.get(reason, reason)] += count
    return grouped


def explain(
    diagnostics: Diagnostics, alone_before: Counter[str], now_ms: float, *, has_redis: bool
) -> list[dict[str, Any]]:
    """What keeps batch keys apart, then why requests went alone; the most common first.

    `alone_before` is `diagnostics.alone` as it was a minute ago.
    """
    rows: list[dict[str, Any]] = []
    for part, finding in sorted(diagnostics.findings.items(), key=lambda pair: -pair[1].keys):
        is_ignorable = part.kind == "field" and is_worth_ignoring(part.name)
        usual = _IGNORABLE if is_ignorable else _DIFFERENCES[part.kind]
        what, advice = _SPECIAL.get(part, usual)
        rows.append(
            {
                "cause": part.kind,
                "name": part.name,
                "what": what.format(part.name),
                "advice": advice.format(part.name),
                "merge_keys": finding.keys,
                "last_seen_s": round((now_ms - finding.seen_ms) / 1000),
                "current": now_ms - finding.seen_ms < 2 * TOGETHER_MS,
            }
        )
    recent = _grouped(diagnostics.alone - alone_before)
    is_kept_apart = any(row["current"] for row in rows)
    for cause, count in _grouped(diagnostics.alone).most_common():
        if cause in _ALONE:
            what, advice = _ALONE[cause]
            if cause == "sparse" and not has_redis:
                advice += " Several replicas can share a queue through BATCHGATE_REDIS_URL."
            # The usual advice would send the reader the wrong way.
            if cause == "sparse" and is_kept_apart:
                advice = _APART
            row = {"cause": cause, "what": what, "advice": advice, "requests": count}
            row |= {"recent_requests": recent[cause], "current": recent[cause] > 0}
            rows.append(row | {"details": _details(diagnostics, cause)})
    return rows


def _details(diagnostics: Diagnostics, cause: str) -> list[dict[str, Any]]:
    return [
        {"detail": str(detail), "advice": remedy(detail), "requests": requests}
        for detail, requests in Counter(diagnostics.details).most_common()
        if cause_of(detail) == cause
    ]
