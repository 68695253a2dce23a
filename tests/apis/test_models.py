"""Finding the model in a form, or in a body that is not strict JSON."""

import pytest

from gateway.apis.models import MultipartScanner, model_in_doubtful_body

FORM = "multipart/form-data; boundary=b+1"
MODEL = b'Content-Disposition: form-data; name="model"\r\n\r\nwhisper-1'
DECOY = b'Content-Disposition: form-data; name="model"\r\n\r\ndecoy\r\n'
FILE = b'Content-Disposition: form-data; name="file"; filename="model"\r\n\r\n'
FILE += b"\xff" * 5000 + b"\r\n--other\r\n" + DECOY + b"--other"


def scan(content_type, parts, step):
    body = b"".join(b"--b+1\r\n%s\r\n" % part for part in parts) + b"--b+1--\r\n"
    scanner = MultipartScanner(content_type)
    found = (scanner.feed(body[at : at + step]) for at in range(0, len(body), step))
    return next((model for model in found if model is not None), None)


@pytest.mark.parametrize("step", [1, 7, 4096, 10**6])
@pytest.mark.parametrize(
    ("parts", "model"),
    [
        ([MODEL, FILE], "whisper-1"),
        ([FILE, MODEL], "whisper-1"),
        ([b"Content-Type: text/plain\r\ncontent-disposition: form-data; name=model\r\n\r\nw"], "w"),
        ([FILE], None),
        ([MODEL.replace(b'"model"', b'"model_id"')], None),
        ([MODEL.replace(b'"model"', b'"file"; filename="model"')], None),
    ],
)
def test_only_a_forms_own_model_field_is_read_however_it_is_cut(parts, model, step):
    assert scan(FORM, parts, step) == model


def test_a_boundary_may_be_quoted():
    assert scan('multipart/form-data; charset=utf-8; Boundary="b+1"', [MODEL], 9) == "whisper-1"


@pytest.mark.parametrize(
    ("body", "model"),
    [
        (b'\xef\xbb\xbf{"model": "m"}', "m"),
        ('{"model": "m"}'.encode("utf-16"), "m"),
        (b'{"metadata": {"model": "decoy"}, "t": NaN, "model": "m"}', "m"),
        (b'{"input": "\\ud800", "model": "\\u006d"}', "m"),
        (b'{"model": "m", "input": "cut sho', "m"),
        (b"input=a&model=org%2Fm+1&n=1", "org/m 1"),
        (b"base_model=decoy", ""),
        (b'{"model": 7, "t": NaN}', ""),
        (b'{"metadata": {"model": "decoy"}, "t": NaN}', ""),
        pytest.param(b"[" * 100_000, "", id="deep"),
    ],
)
def test_the_model_is_read_from_a_doubtful_body(body, model):
    assert model_in_doubtful_body(body) == model


def test_a_model_part_with_huge_headers_reads_the_same_however_it_is_cut():
    head = b'--b\r\nContent-Disposition: form-data; name="model"\r\nX: ' + b"x" * 5000
    tail = b"\r\n\r\nm\r\n--b--"
    whole, cut = (MultipartScanner("multipart/form-data; boundary=b") for _ in range(2))
    assert whole.feed(head + tail) == (cut.feed(head) or cut.feed(tail))
