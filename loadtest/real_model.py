"""The real embedding model as the load sees it: its files, texts to send, and the right vectors."""

import base64
import itertools
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loadtest.client import Client, post
from loadtest.load import RunError
from loadtest.questions import EMBEDDINGS_PATH, Question, Workload, read_vectors

MODEL = "Xenova/all-MiniLM-L6-v2"
# Batched arithmetic may round differently. Two different texts are much further apart.
TOLERANCE = 1e-4

Reference = dict[str, np.ndarray]

_WHO = ("The courier", "Our auditor", "A tenant", "The night nurse", "My landlord", "A student")
_DID = ("asked about", "cancelled", "paid for", "complained about", "approved", "lost", "found")
_WHAT = ("the invoice", "a train ticket", "the new boiler", "two parcels", "the spare key")
_WHEN = ("on Monday", "after lunch", "last winter", "this morning", "before the storm")


def download() -> tuple[Path, Path]:
    """The weights and the tokenizer, from the Hugging Face cache if they are there."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # The library reads those variables when it is imported.
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetch(name: str) -> Path:
        if isinstance(cached := try_to_load_from_cache(MODEL, name), str):
            return Path(cached)
        print(f"Downloading {name} of {MODEL}, once ...")
        try:
            return Path(hf_hub_download(MODEL, name))
        except Exception as error:  # The library lets its HTTP client's own errors through.
            raise RunError(
                f"could not download {name} of {MODEL} (about 90 MB in all) from Hugging Face.\n"
                "Check the connection, set HTTPS_PROXY, or name a mirror in HF_ENDPOINT; then "
                f"run this again.\n({type(error).__name__}: {str(error)[:300]})"
            ) from error

    return fetch("onnx/model.onnx"), fetch("tokenizer.json")


def _sentences() -> list[str]:
    return [" ".join(parts) + "." for parts in itertools.product(_WHO, _DID, _WHAT, _WHEN)]


def passages(count: int) -> list[str]:
    """Different texts of four sentences, as a document is cut into for an index."""
    rng, sentences = random.Random(1), _sentences()
    return [" ".join(rng.sample(sentences, 4)) for _ in range(count)]


def texts(count: int, long_share: float = 0.0) -> list[str]:
    """Different sentences of about 12 tokens; the long ones are twelve such sentences."""
    rng = random.Random(1)
    sentences = _sentences()
    chosen = rng.sample(sentences, count)
    for index in rng.sample(range(count), round(count * long_share)):
        chosen[index] = " ".join([chosen[index], *rng.sample(sentences, 11)])
    return chosen


@dataclass(frozen=True, eq=False)
class Vectors:
    """Equal to others of the same shape that are within the tolerance."""

    rows: np.ndarray

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Vectors)
            and self.rows.shape == other.rows.shape
            and bool(np.abs(self.rows - other.rows).max() <= TOLERANCE)
        )


def _read(body: bytes) -> Vectors:
    by_index = dict(read_vectors(body))
    packed = (base64.b64decode(by_index[index]) for index in range(len(by_index)))
    return Vectors(np.array([np.frombuffer(row, "<f4") for row in packed]))


def _request(batch: Sequence[str], headers: dict[str, str] | None = None) -> bytes:
    value = batch[0] if len(batch) == 1 else batch
    body = {"model": MODEL, "input": value, "encoding_format": "base64"}
    return post(EMBEDDINGS_PATH, body, headers)


async def reference_vectors(port: int, corpus: Sequence[str]) -> Reference:
    """What the model server answers to each text alone. This also warms it up."""
    client = Client(port)
    try:
        return {t: _read((await client.send(_request([t]), 60)).body).rows[0] for t in corpus}
    finally:
        client.hang_up()


def workload(
    reference: Reference, items: int = 1, headers: dict[str, str] | None = None
) -> Workload:
    """Goes round the texts, `items` to a request.

    Keep fewer items open than there are texts, or the gateway gains by removing repeats.
    """
    corpus = list(reference)
    batches = (corpus[at : at + items] for at in range(0, len(corpus) - items + 1, items))
    return itertools.cycle(
        Question(
            batch[0],
            _request(batch, headers),
            _read,
            Vectors(np.array([reference[t] for t in batch])),
        )
        for batch in batches
    )
