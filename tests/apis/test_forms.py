"""Which multipart forms name one model beyond doubt."""

import pytest

from gateway.apis.forms import PlainForm

TYPE, END = "multipart/form-data; boundary=b", b"--b--\r\n"


def part(parameters, value=b"other"):
    return b"--b\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % (parameters, value)


MODEL = part(b'name="model"', b"m")
FILE = part(b'name=file; filename="a b.wav"\r\nContent-Type: audio/wav', b'name="model"' * 2000)


def passed(body, size):
    form = PlainForm(TYPE, "m")
    chunks = [form.feed(body[at : at + size]) for at in range(0, len(body), size)]
    return b"".join(chunks) + form.feed(b"", is_last=True)


@pytest.mark.parametrize("size", [1, 5000, 10**6])
def test_a_plain_form_passes_unchanged(size):
    body = FILE + MODEL + part(b'name="include[]"') + part(b'name="model_id"') + FILE + END
    assert passed(body, size) == body


@pytest.mark.parametrize("size", [7, 10**6])
@pytest.mark.parametrize(
    "body",
    [
        b"{}\r\n" + MODEL,
        MODEL + END + part(b"name=model"),
        MODEL + FILE + part(b'name="Model"'),
        MODEL + part(b'name="model[]"'),
        MODEL + part(b"name*=utf-8''%6dodel"),
        MODEL + part(rb'name="mod\el"'),
        MODEL + part(b'name="a"; name="model"'),
        MODEL + part(b'name="a"\r\n ; name="model"'),
        MODEL + part(b'name="model"').replace(b"\r", b""),
        part(b'name="a"; filename="; name=model;"', b"m"),
    ],
    ids=range(10),
)
def test_any_other_is_refused(body, size):
    with pytest.raises(ValueError):
        passed(body + FILE + END, size)


@pytest.mark.parametrize("content_type", ["audio/wav", TYPE + "; boundary=c"])
def test_it_needs_one_boundary(content_type):
    with pytest.raises(ValueError, match="boundary"):
        PlainForm(content_type, "m")
