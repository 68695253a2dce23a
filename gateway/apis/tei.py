"""Text Embeddings Inference, which counts tokens in a response header."""

from gateway.apis.base import Api, Native
from gateway.apis.error_shapes import flat_error
from gateway.apis.usage import UsageFormat
from gateway.batching.lists import TOKENS_HEADER
from gateway.batching.tei import TeiEmbed, TeiEmbedSparse, TeiPredict

_USAGE = UsageFormat(header=TOKENS_HEADER)
EMBED = Api(
    "/embed",
    operation="embeddings",
    usage=_USAGE,
    error_shape=flat_error,
    example=lambda text, _: {"inputs": text},
    native=TeiEmbed(),
)

APIS = (
    EMBED,
    Api("/embed_sparse", usage=_USAGE, native_on={"tei": Native(TeiEmbedSparse(), EMBED.example)}),
    Api("/predict", usage=_USAGE, native_on={"tei": Native(TeiPredict(), EMBED.example)}),
    *(
        Api(path, usage=_USAGE)
        for path in ("/embed_all", "/similarity", "/predict_tokens", "/vertex")
    ),
    Api("/decode", runs_model=False),
)
