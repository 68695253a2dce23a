"""Which upstream takes a request, going by its model."""

import json
import re
from fnmatch import fnmatchcase

from gateway.batching.base import Json
from gateway.config.file import DEFAULT, Config
from gateway.pipeline.planner import Planner

_LONGEST_MODEL = 256
_MODEL = re.compile(rb'"model"\s*:\s*"([^"\\]{1,256})"')


class Router:
    def __init__(self, config: Config, services: dict[str, Planner]) -> None:
        self.services = services
        self.by_model = [
            (pattern, services[name])
            for name, upstream in config.upstreams.items()
            for pattern in upstream.models
        ]

    def service_for(self, model: str) -> Planner:
        for pattern, service in self.by_model:
            if fnmatchcase(model, pattern):
                return service
        return self.services[DEFAULT]

    def model_of(self, fields: Json | None, plain: bytes) -> str:
        """A body too doubtful to merge still must not reach the wrong upstream."""
        if fields is not None:
            model = fields.get("model")
        else:
            model = _doubtful_model(plain) if self.by_model else None
        return model[:_LONGEST_MODEL] if type(model) is str else ""


def _doubtful_model(plain: bytes) -> object:
    try:
        # Unlike the strict parser, this takes lone surrogates, NaN, a BOM and UTF-16.
        model = json.loads(plain)["model"]
    except (ValueError, RecursionError, LookupError, TypeError):
        found = _MODEL.search(plain)
        return found and found[1].decode(errors="replace")
    return model.encode(errors="replace").decode() if type(model) is str else None
