import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.server.jobs.multipart import FormReader, Part

TYPE = 'multipart/form-data; boundary="edge"'
NEAR_MISSES = st.lists(st.sampled_from([b"\r", b"\n", b"--", b"dg", b"\r\n--edg", b"x"]))


def read(form, chunk_bytes):
    reader, parts, content = FormReader(TYPE), [], b""
    for at in range(0, len(form), chunk_bytes):
        for part, data, is_last in reader.feed(form[at : at + chunk_bytes]):
            content += data
            if is_last:
                parts.append((part, content))
                content = b""
    return parts, reader.has_ended


@given(st.lists(NEAR_MISSES.map(b"".join), max_size=3), st.integers(1, 200), st.booleans())
def test_a_form_reads_the_same_wherever_it_is_cut(contents, chunk_bytes, has_preamble):
    head = '--edge\r\ncontent-disposition: form-data; name="f"; filename="é.jsonl"\r\n\r\n'.encode()
    form = b"".join(head + content + b"\r\n" for content in contents) + b"--edge--\r\nafter"
    parts = [(Part("f", "é.jsonl"), content) for content in contents]
    assert read(b"before\r\n" * has_preamble + form, chunk_bytes) == (parts, True)


@pytest.mark.parametrize("form", [b"--edge\r\n" + b"x" * 10_000, b"--edge\r\n\r\n\r\n" * 100])
def test_a_part_head_and_the_number_of_parts_are_bounded(form):
    with pytest.raises(ValueError, match="too"):
        read(form, 100)
