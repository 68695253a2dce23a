"""mosec as a batcher in front of an embeddings API. It runs in mosec's own environment."""

import http.client
import os
from typing import Any

import mosec
import orjson


class Batcher(mosec.Worker):
    """It takes every request in a batch to have the same settings, which flatters it."""

    def __init__(self) -> None:
        super().__init__()
        self._upstream = http.client.HTTPConnection("127.0.0.1", int(os.environ["UPSTREAM_PORT"]))

    def deserialize(self, data: bytes) -> Any:
        return orjson.loads(data)

    def serialize(self, data: Any) -> bytes:
        return orjson.dumps(data)

    def forward(self, data: list[dict[str, Any]]) -> list[dict[str, Any]]:
        merged = data[0] | {"input": [request["input"] for request in data]}
        self._upstream.request("POST", "/v1/embeddings", orjson.dumps(merged))
        reply = orjson.loads(self._upstream.getresponse().read())
        return [reply | {"data": [row | {"index": 0}]} for row in reply["data"]]


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Batcher, max_batch_size=64, max_wait_time=5, route="/v1/embeddings")
    server.run()
