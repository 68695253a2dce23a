"""Results as they cross Redis."""

from gateway.errors import Code, GatewayError
from gateway.pipeline.response import Response
from gateway.pipeline.wire import RemoteRequest, RemoteResult
from gateway.scheduling.model import Flow


def test_an_error_whose_message_is_not_utf8_still_reaches_its_caller():
    request = RemoteRequest(Flow("1" + "a" * 16), 1, "", "", 0, b"")
    result = RemoteResult.of(request, Response.of(GatewayError(Code.queue_timeout)), None, None)
    result.body = b"\xe3!"
    assert result.response().error.code is Code.queue_timeout
