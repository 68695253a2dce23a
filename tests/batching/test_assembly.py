import json

import pytest

from gateway.batching.base import BrokenResult
from gateway.batching.cohere import CohereEmbed
from gateway.batching.embeddings import Embeddings
from gateway.batching.moderations import Moderations
from gateway.batching.ollama import OllamaEmbed
from gateway.batching.tei import TeiEmbed
from gateway.pipeline.list_assembly import Assembly

SHAPES = [
    (Embeddings(), lambda v: {"data": [{"index": i, "embedding": x} for i, x in enumerate(v)]}),
    (TeiEmbed(), lambda v: v),
    (OllamaEmbed(), lambda v: {"embeddings": v, "model": "m"}),
    (Moderations(), lambda v: {"results": [x and {"scores": x} for x in v]}),
    (CohereEmbed(), lambda v: {"embeddings": {"int8": v, "float": v}, "texts": ["t"] * len(v)}),
]


@pytest.mark.parametrize(("batcher", "shape"), SHAPES)
async def test_rows_written_in_turn_make_the_whole_response(batcher, shape):
    vectors, assembly = [[number] * 50_000 for number in range(4)], Assembly(batcher, None)
    for piece in (vectors[:3], vectors[3:]):
        assembly.add(batcher.read(json.dumps(shape(piece)).encode(), len(piece)), 0)
    chunks = []
    while chunk := await assembly.read():
        chunks.append(chunk)
    assert json.loads(b"".join(chunks)) == shape(vectors)


@pytest.mark.parametrize(("batcher", "shape"), SHAPES)
def test_broken_results_are_told_from_unreadable_ones(batcher, shape):
    broken = (shape([[1], None]), shape([[1], []]), shape([[1], [float("nan")]]), {"error": "busy"})
    for document in broken:
        with pytest.raises(BrokenResult):
            batcher.read(json.dumps(document).encode(), 2)
