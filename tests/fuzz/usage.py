"""Reading usage from a response, and sharing it among the members of a call."""

import json

import msgspec

from gateway.apis.registry import find_route
from gateway.apis.usage import UsageReader
from gateway.batching import raw_json
from gateway.batching.base import SplitError
from gateway.batching.usage import read_usage, share_usage
from tests.fuzz.target import Target, pieces, random_for, split_option

_JSON, _SSE = "application/json", "text/event-stream"
# Stands for a long run of text, so that a short input can outgrow the reader's blocks and windows.
_FILLER = b"~"
_COUNTS = b'{"prompt_tokens":9,"completion_tokens":4,"total_tokens":13}'
_RESPONSES = [
    (
        "/v1/chat/completions",
        _JSON,
        b'{"choices":[{"message":{"content":"~"}}],"usage":%b}' % _COUNTS,
    ),
    ("/v1/embeddings", _JSON, b'{"usage":%b,"data":["~",{"usage":{"prompt_tokens":1}}]}' % _COUNTS),
    (
        "/v1/chat/completions",
        _SSE,
        b'data: {"choices":[{"delta":{"content":"~"}}]}\n\ndata: {"usage":%b}\n\n' % _COUNTS,
    ),
    (
        "/v1/messages",
        "",
        b'event: a\r\ndata: {"message":{"usage":{"input_tokens":5}}}\r\n\r\n'
        b'data: {"usage":{"output_tokens":2}}\r\n',
    ),
    ("/v1/responses", _SSE, b'data: {"response":{"output":"~","usage":{"input_tokens":5}}}\n\n'),
    (
        "/v1beta/models/g:streamGenerateContent",
        _JSON,
        b'[{"text":"~"},{"usageMetadata":{"promptTokenCount":3}}]',
    ),
    ("/generate", _JSON, b'[{"text":"~","meta_info":%b},{"meta_info":%b}]' % (_COUNTS, _COUNTS)),
    (
        "/api/chat",
        "application/x-ndjson",
        b'{"response":"~"}\n{"prompt_eval_count":3,"eval_count":2}',
    ),
]


def _assert_sane(usage):
    if usage is not None:
        assert all(type(count) is int and 0 <= count < 2**63 for count in usage[:4])
        assert usage.exempt_tokens <= usage.cached_tokens <= usage.input_tokens


def _read(path, content_type, chunks):
    reader = UsageReader(find_route("POST", path).api.usage, {"Content-Type": content_type})
    for chunk in chunks:
        reader.feed(chunk)
    usage = reader.finish()
    _assert_sane(usage)
    return usage


def check_reader(data):
    (path, content_type, _), data = split_option(data, _RESPONSES)
    usage = _read(path, content_type, [data])
    cut_usage = _read(path, content_type, pieces(data))
    # Only the ends of a long document are read, so its usage may be missed, but is never wrong.
    assert usage == cut_usage or len(data) > 2**16
    long = data.replace(_FILLER, b"x" * 150_000, 1)
    found = _read(path, content_type, pieces(long, 20_000))
    if path == "/v1/embeddings" and found is not None and _is_object(data):
        assert found == usage
    return usage


def _is_object(data):
    def once_each(pairs):
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a repeated key")
        return dict(pairs)

    try:
        msgspec.json.decode(data)
        return type(json.loads(data, object_pairs_hook=once_each)) is dict
    except (ValueError, RecursionError):
        return False


def check_shares(data):
    try:
        counts = raw_json.decode(raw_json.VALUE, data)
    except SplitError:
        return None
    usage = read_usage(counts)
    _assert_sane(usage)
    rng = random_for(data)
    members = range(rng.randint(1, 5))
    weights = [[rng.choice((0, 1, 7, 10**6)) for _ in members] for _ in range(2)]
    shares = share_usage(counts, *weights)
    assert len(shares) == len(members)
    for share in shares:
        msgspec.json.encode(share)
        _assert_sane(read_usage(share))
    pending = [(counts, shares)]
    while pending:
        whole, parts = pending.pop()
        if type(whole) is dict and None not in parts:
            pending += ((whole[name], [part[name] for part in parts]) for name in whole)
        elif type(whole) is int:
            assert sum(parts) == whole
            assert whole < 0 or min(parts) >= 0
    return usage


TARGETS = {
    "usage-reader": Target(
        check_reader, [bytes([at]) + body for at, (_, _, body) in enumerate(_RESPONSES)]
    ),
    "usage-shares": Target(
        check_shares,
        [
            _COUNTS[:-1] + b',"prompt_tokens_details":{"cached_tokens":3},"cost":0.25}',
            b'{"input_tokens":5,"cache_read_input_tokens":9,"iterations":[{"output_tokens":70}]}',
            b'{"promptTokenCount":3,"thoughtsTokenCount":2,"totalTokenCount":9.0}',
            b'{"completion_tokens":7,"reasoning_tokens":5,"prompt_tokens":2,"cached_tokens":1}',
        ],
    ),
}
