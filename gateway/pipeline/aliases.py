"""Giving a request's model the name that an upstream knows it by, wherever it is named."""

from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from gateway.apis.model_names import renamed_in_json, renamed_in_pairs, renamed_in_path
from gateway.apis.models import MAX_PART_BYTES, MultipartScanner
from gateway.errors import Code, GatewayError
from gateway.pipeline.request import Request

_LINE_BREAK = b"\r\n"


class Names(NamedTuple):
    """The models that a request names; "" where it names none."""

    in_body: str
    in_path: str

    def under(self, aliases: Mapping[str, str]) -> "Names":
        return Names(*(aliases.get(name, name) for name in self))


async def rename(request: Request, old: Names, new: Names, *, is_socket: bool = False) -> None:
    """Raises GatewayError if the body cannot be rewritten."""
    if old == new:
        return
    head = request.head
    path, mark, query = head.path.partition("?")
    if is_socket:
        query = renamed_in_pairs(query, old.in_body, new.in_body)
    elif old.in_body != new.in_body and request.upload:
        _rename_in_upload(request, request.upload, old.in_body.encode(), new.in_body.encode())
    elif old.in_body != new.in_body:
        await request.take_turn()
        _rename_in_body(request, old.in_body, new.in_body)
        await request.take_turn()
    if old.in_path != new.in_path:
        path = renamed_in_path(path, old.in_path, new.in_path)
    if (path := path + mark + query) != head.path:
        request.head = head.changed(path=path, route=head.route._replace(model=new.in_path))
    request.model = new.in_body or new.in_path


def _rename_in_body(request: Request, old: str, new: str) -> None:
    body = renamed_in_json(request.body, old, new)
    if body is None and request.fields is None:
        form = renamed_in_pairs(request.body.decode("latin-1"), old, new).encode("latin-1")
        body = form if form != request.body else None
    if body is None:
        raise GatewayError(Code.invalid_body, "A body that names an alias must be UTF-8 JSON.")
    request.raw = request.body = body
    request.noise = [each for each in request.noise if each[0].lower() != "content-encoding"]
    if request.fields:
        request.fields["model"] = new


def _rename_in_upload(
    request: Request, upload: AsyncIterator[bytes], old: bytes, new: bytes
) -> None:
    scanner = MultipartScanner(request.head.header("content-type"))
    request.upload = _renamed_form(upload, scanner, new)
    request.noise = [
        (name, str(int(value) + len(new) - len(old)) if name == "Content-Length" else value)
        for name, value in request.noise
    ]


async def _renamed_form(
    upload: AsyncIterator[bytes], scanner: MultipartScanner, model: bytes
) -> AsyncIterator[bytes]:
    """Holds back enough to see the whole field, wherever the chunks are cut."""
    # The first delimiter needs no line break before it, so one is added and then left out.
    held, skipped = _LINE_BREAK, len(_LINE_BREAK)
    async for chunk in upload:
        held += chunk
        if span := scanner.find(held):
            held = held[: span.start] + model + held[span.stop :]
            break
        if len(held) > 2 * MAX_PART_BYTES:
            yield held[skipped:-MAX_PART_BYTES]
            held, skipped = held[-MAX_PART_BYTES:], 0
    yield held[skipped:]
    async for chunk in upload:
        yield chunk
