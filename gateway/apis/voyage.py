"""The routes that Voyage adds to /embeddings and /rerank."""

from gateway.apis.base import Api

APIS = (
    Api("/multimodalembeddings", operation="embeddings"),
    Api("/contextualizedembeddings", operation="embeddings"),
)
