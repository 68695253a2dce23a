from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.batching.base import SplitError
from gateway.batching.sse import MAX_EVENT_BYTES, Event, EventReader, encode_event
from tests.batching.replies import cut


def read(chunks):
    reader = EventReader()
    return [event for chunk in chunks for event in reader.feed(chunk)]


def test_every_way_of_cutting_a_short_stream_gives_the_same_events():
    raw = b"data:a\r\ndata\r\n\r"
    for count in range(len(raw)):
        for places in combinations(range(1, len(raw)), count):
            assert read(cut(raw, places)) == [Event(b"", b"a\n")]


def test_marks_comments_and_unfinished_events_are_dropped():
    raw = "\ufeffdata:語\n\n: ping\r\n\r\nid: 1\revent: e\rdata:  b\r\rdata: unfinished\n".encode()
    for places in combinations(range(len(raw)), 2):
        assert read(cut(raw, places)) == [Event(b"", "語".encode()), Event(b"e", b" b")]


@given(
    events=st.lists(
        st.builds(Event, st.sampled_from([b"", b"e"]), st.text("a: \n語").map(str.encode))
    ),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    data=st.data(),
)
def test_written_events_read_back(events, newline, data):
    raw = b"".join(encode_event(event.data, event.name) for event in events).replace(b"\n", newline)
    assert read(cut(raw, data.draw(st.lists(st.integers(0, len(raw)))))) == events


@pytest.mark.parametrize("places", [[], [MAX_EVENT_BYTES + 1]])
def test_an_oversized_event_is_refused_whole_or_in_parts(places):
    with pytest.raises(SplitError):
        read(cut(b"data: " + b"x" * MAX_EVENT_BYTES + b"\n\n", places))
