"""all-MiniLM-L6-v2 on onnxruntime, behind OpenAI's /v1/embeddings.

Like most hand-written model servers it runs each call as one forward pass and does not batch
across calls. Run it as `python -m loadtest.model_server PORT MODEL.onnx TOKENIZER.json PASSES`.
With 1 for PASSES, a pass has every core, which is onnxruntime's default. With more, that many
single-threaded passes run side by side, which suits small calls better and large ones worse.
"""

import asyncio
import base64
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime
import orjson
import uvloop
from aiohttp import web
from tokenizers import Tokenizer

from loadtest.client import HOST
from loadtest.simulated.replies import error_body

MAX_ITEMS = 2048
MAX_TOKENS_PER_ITEM = 256


class Model:
    def __init__(self, weights: str, tokenizer: str, passes: int) -> None:
        self.passes = passes
        onnxruntime.disable_telemetry_events()
        self._tokenizer = Tokenizer.from_file(tokenizer)
        # The file pads everything to a fixed length, which would waste a lone call's time.
        self._tokenizer.enable_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS_PER_ITEM)
        options = onnxruntime.SessionOptions()
        if passes > 1:
            options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])

    def embed(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Unit vectors, and the mask that tells tokens from padding."""
        encoded = self._tokenizer.encode_batch(texts)
        ids = np.array([item.ids for item in encoded], dtype=np.int64)
        mask = np.array([item.attention_mask for item in encoded], dtype=np.int64)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        states = self._session.run(None, feed)[0]
        pooled = np.einsum("itd,it->id", states, mask.astype(np.float32))
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True), mask


def _texts_of(body: Any) -> list[str]:
    value = body.get("input") if isinstance(body, dict) else None
    texts = value if isinstance(value, list) else [value]
    if not 0 < len(texts) <= MAX_ITEMS or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"input must be a string or a list of 1 to {MAX_ITEMS} strings")
    return texts


def _reply(body: dict[str, Any], vectors: np.ndarray, tokens: int) -> bytes:
    if body.get("encoding_format") == "base64":
        encoded = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
    else:
        encoded = vectors.tolist()
    rows = [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(encoded)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    reply = {"object": "list", "data": rows, "model": body.get("model"), "usage": usage}
    return orjson.dumps(reply)


def application(model: Model) -> web.Application:
    workers = ThreadPoolExecutor(model.passes)
    counts: Counter[str] = Counter()

    async def embeddings(request: web.Request) -> web.Response:
        try:
            body = orjson.loads(await request.read())
            texts = _texts_of(body)
        except ValueError as error:
            problem = error_body(str(error), "invalid_request_error")
            return web.Response(status=400, body=problem, content_type="application/json")
        loop = asyncio.get_running_loop()
        vectors, mask = await loop.run_in_executor(workers, model.embed, texts)
        tokens = int(mask.sum())
        counts.update(calls=1, items=len(texts), tokens=tokens, padded_tokens=mask.size)
        return web.Response(body=_reply(body, vectors, tokens), content_type="application/json")

    async def report(_: web.Request) -> web.Response:
        return web.json_response(counts)

    app = web.Application()
    app.add_routes([web.post("/v1/embeddings", embeddings), web.get("/counts", report)])
    return app


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    web.run_app(
        application(Model(sys.argv[2], sys.argv[3], int(sys.argv[4]))),
        host=HOST,
        port=int(sys.argv[1]),
        access_log=None,
        handler_cancellation=True,
        loop=uvloop.new_event_loop(),
    )
