"""Which upstream takes a request, going by the model that it names."""

from fnmatch import fnmatchcase

from gateway.apis.models import MAX_MODEL_CHARS, model_in_doubtful_body
from gateway.config.file import DEFAULT, Config
from gateway.errors import Code, GatewayError
from gateway.pipeline.request import Request


class Router:
    def __init__(self, config: Config) -> None:
        self.patterns = [
            (pattern, name)
            for name, upstream in config.upstreams.items()
            for pattern in upstream.models
        ]

    def pick_upstream(self, request: Request) -> str:
        """Sets the request's model, and returns its upstream's name. Raises GatewayError."""
        in_body = request.model or self._model_in_body(request)
        in_path = request.head.route.model
        request.model = (in_body or in_path)[:MAX_MODEL_CHARS]
        if not self.patterns:
            return DEFAULT
        # Azure's clients name a model in the body and a deployment in the path. Either may match.
        for model in (request.model, in_path or request.model):
            for pattern, name in self.patterns:
                if fnmatchcase(model, pattern):
                    return name
        if request.hides_model and not request.model and request.head.tenant.upstreams is not None:
            raise GatewayError(
                Code.not_allowed,
                "This tenant may use only some upstreams, and the request's model cannot be read. "
                "Use a standard Content-Encoding, and in a large form put `model` first.",
            )
        return DEFAULT

    def _model_in_body(self, request: Request) -> str:
        if request.fields is None:
            is_unread = self.patterns and request.body and not request.unparsed
            return model_in_doubtful_body(request.body) if is_unread else ""
        model = request.fields.get("model")
        return model if type(model) is str else ""
