"""Finding the model in a form, or in a body that is not strict JSON."""

import msgspec

from gateway.apis.models import MultipartScanner, model_in_doubtful_body
from tests.fuzz.target import Target, pieces

_PART = b"--b\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"


def _model_in_form(content_type, chunks):
    scanner = MultipartScanner(content_type)
    return next((model for chunk in chunks if (model := scanner.feed(chunk)) is not None), None)


def check_multipart(data):
    content_type, _, body = data.partition(b"\n")
    content_type = content_type[:300].decode(errors="surrogateescape")
    model = _model_in_form(content_type, [body])
    assert model == _model_in_form(content_type, pieces(body))
    return model


def check_doubtful_body(data):
    model = model_in_doubtful_body(data)
    # It goes into logs and error messages.
    model.encode()
    try:
        strict = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return model
    if type(strict) is dict:
        assert model == (strict["model"] if type(strict.get("model")) is str else "")
    return model


TARGETS = {
    "multipart": Target(
        check_multipart,
        [
            b"multipart/form-data; boundary=b\n" + _PART % (b'"model"', b"m") + b"--b--",
            b'multipart/form-data; boundary="b"\n'
            + _PART % (b'"file"; filename="model"\r\nContent-Type: audio/wav', b"\r\n--\0")
            + _PART % (b"model\r\nContent-Type: text/plain", b"m")
            + b"--b--",
        ],
    ),
    "doubtful-body": Target(
        check_doubtful_body,
        [
            b'{"input":[{"model":"inner"}],"model":"m"}',
            b'\xef\xbb\xbf{"model":"m\\ud800","top_p":NaN}',
            '{"model":"m"}'.encode("utf-16"),
            b'{"model": "m", "input": ',
            b"a=1&model=m%C3%A9+x",
        ],
    ),
}
