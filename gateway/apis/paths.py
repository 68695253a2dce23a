"""The usual paths of the routes that the gateway calls on its own account."""

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
MODEL_LIST = "/v1/models"

# By the value of `keep_warm_route`.
BY_NAME = {"chat": CHAT, "messages": MESSAGES, "completions": COMPLETIONS, "embeddings": EMBEDDINGS}
# By the body field that holds a request's items.
BY_ITEMS_FIELD = {
    "messages": CHAT,
    "prompt": COMPLETIONS,
    "input": EMBEDDINGS,
    "inputs": "/embed",
    "texts": "/v2/embed",
}
