"""The routes that Mistral adds to OpenAI's."""

from dataclasses import replace

from gateway.apis import openai
from gateway.apis.base import Api

APIS = (
    replace(openai.COMPLETIONS, path="/fim/completions"),
    replace(openai.CHAT, path="/agents/completions", native=None, composite=None),
    Api("/chat/moderations", operation="moderations"),
    *map(Api, ("/classifications", "/chat/classifications", "/ocr", "/watermarking/detect")),
)
