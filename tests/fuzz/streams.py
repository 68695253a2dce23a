"""Server-sent events, and the demultiplexers that read them."""

import json
import re
from codecs import BOM_UTF8
from contextlib import suppress

import msgspec

from gateway.batching.base import SplitError
from gateway.batching.sse import DONE, EventReader, encode_event
from tests.batching.composite.wire import CHAT, MESSAGES, Callers
from tests.batching.replies import merge
from tests.fuzz.target import Target, pieces, split_option, with_options

_RANDOM_ID = re.compile(rb'[0-9a-f]{24}"')
_ASKS = {"stream_options": {"include_usage": True}}


def _events(chunks):
    reader = EventReader()
    return [event for chunk in chunks for event in reader.feed(chunk)]


def _events_by_the_standard(data):
    events, name, lines = [], b"", []
    for line in re.split(rb"\r\n|\r|\n", data.removeprefix(BOM_UTF8))[:-1]:
        if not line:
            events += [(name, b"\n".join(lines))] * bool(lines)
            name, lines = b"", []
        elif field := re.fullmatch(rb"(data|event)(?:: ?(.*))?", line):
            if field[1] == b"data":
                lines.append(field[2] or b"")
            else:
                name = field[2] or b""
    return events


def check_sse(data):
    events = _events([data])
    assert events == _events_by_the_standard(data)
    assert events == _events(pieces(data, 5))
    assert events == _events(encode_event(event.data, event.name) for event in events)
    return events


def _finished_streams(merged, chunks):
    """By member. What an unfinished one was sent depends on the cuts, and it is never an answer."""
    callers = Callers(merged).play(chunks)
    for member, stream in callers.streams.items():
        events = _events([stream])
        ends = [
            event for event in events if event == (b"", b"[DONE]") or event.name == b"message_stop"
        ]
        assert not ends or (member in callers.ended and ends == events[-1:]), "it looks complete"
        for event in events[: len(events) - len(ends)]:
            # The demultiplexer forwards the upstream's strings unread, bad UTF-8 included.
            msgspec.json.decode(event.data, type=msgspec.Raw)
    return {member: _RANDOM_ID.sub(b'"', callers.streams[member]) for member in callers.ended}


def check_completion_stream(data):
    (kind, tenants, n), data = split_option(
        data,
        [
            ("generic", "abc", 1),
            ("vllm", "aaa", 1),
            ("azure", "abc", 1),
            ("llamacpp", "aaa", 1),
            ("vllm", "abc", 2),
        ],
    )
    bodies = [
        {"prompt": prompt, "stream": True, "n": n, **more}
        for prompt, more in (("a", _ASKS), ("b", {}), (["c", "d"], _ASKS))
    ]
    merged = merge("/v1/completions", bodies, kind, list(tenants))
    whole = _finished_streams(merged, [data])
    assert whole == _finished_streams(merged, pieces(data))
    return whole


def _completion_seed(**more):
    usage = {"prompt_tokens": 8, "completion_tokens": 4, "total_tokens": 12}
    chunks = [
        {"id": "cmpl-1", "choices": [{"index": index, "text": "é", "finish_reason": end}], **more}
        for index, end in [(0, None), *((index, "stop") for index in range(4))]
    ]
    chunks.append({"choices": [], "usage": usage})
    return b"".join(encode_event(json.dumps(chunk).encode()) for chunk in chunks) + DONE


def check_composite_stream(data):
    (api, more), data = split_option(data, [(CHAT, {}), (CHAT, _ASKS), (MESSAGES, {})])
    merged = api.merge(["one", "two", "three"], stream=True, max_tokens=2, **more)
    whole = _finished_streams(merged, [data])
    assert whole == _finished_streams(merged, pieces(data))
    with suppress(SplitError):
        merged.split(data, {})
    return whole


_TEXTS = ['{"1":"ye', 's","2":"n\\u00e9",', '"3":"maybe"}']

TARGETS = {
    "sse": Target(
        check_sse, [b"\xef\xbb\xbfdata: a\r\ndata\r\n\r\n", b": hi\nevent: e\ndata:{}\r\rid: 1\n"]
    ),
    "completion-stream": Target(
        check_completion_stream,
        with_options(
            _completion_seed(),
            _completion_seed(usage={"prompt_tokens": 2, "completion_tokens": 1}, timings={}),
            _completion_seed(prompt_filter_results=[{"prompt_index": 3}]),
            count=5,
        ),
    ),
    "composite-stream": Target(
        check_composite_stream,
        [
            *with_options(b"".join(CHAT.events(_TEXTS)), count=2),
            b"\1" + b"".join(CHAT.events(_TEXTS[:2], end="length")),
            b"\2" + b"".join(MESSAGES.events(_TEXTS)),
            b"\2" + b"".join(MESSAGES.events(_TEXTS[:2], end="max_tokens", thought="hm")),
        ],
    ),
}
