"""Which upstream takes a request, going by the model that it names."""

from fnmatch import fnmatchcase

from gateway.apis.models import MAX_MODEL_CHARS, model_in_doubtful_body
from gateway.config.file import DEFAULT, Config, Upstream
from gateway.errors import Code, GatewayError
from gateway.pipeline.request import Request


class Router:
    def __init__(self, config: Config) -> None:
        upstreams = list(config.upstreams.values())
        self._patterns = [(pattern, each.name) for each in upstreams for pattern in each.models]
        # The upstream that each alias selects.
        self.aliases = {
            alias: _selected_by(alias, upstreams) for each in upstreams for alias in each.aliases
        }
        self._has_choice = bool(self._patterns or self.aliases)
        # Whether a request's model has to be found even where that takes some work.
        self.needs_model = self._has_choice or any(t.models for t in config.tenants.values())

    def pick_upstream(self, request: Request) -> str:
        """Sets the request's model, and returns its upstream's name. Raises GatewayError."""
        in_body, in_path = self.model_in_body(request), request.head.route.model
        request.model = (in_body or in_path)[:MAX_MODEL_CHARS]
        if not self._has_choice:
            return DEFAULT
        # Azure's clients name a model in the body and a deployment in the path. Either may match.
        if name := self.claimant(request.model) or (in_path and self.claimant(in_path)):
            return name
        if request.hides_model and not request.model and request.head.tenant.upstreams is not None:
            raise GatewayError(
                Code.not_allowed,
                "This tenant may use only some upstreams, and the request's model cannot be read. "
                "Use a standard Content-Encoding, and in a large form put `model` first.",
            )
        return DEFAULT

    def claimant(self, model: str) -> str:
        """The upstream that this model selects; "" if none claims it."""
        if name := self.aliases.get(model):
            return name
        for pattern, name in self._patterns:
            if fnmatchcase(model, pattern):
                return name
        return ""

    def model_in_body(self, request: Request) -> str:
        """Until `pick_upstream` has been called. For a WebSocket it is the one in the query."""
        if request.model:
            return request.model
        if request.fields is None:
            is_unread = self.needs_model and request.body and not request.unparsed
            return model_in_doubtful_body(request.body) if is_unread else ""
        model = request.fields.get("model")
        return model if type(model) is str else ""


def _selected_by(alias: str, upstreams: list[Upstream]) -> str:
    """The first that has the alias, unless that is only the fallback of one which claims it too."""
    holder = next(each for each in upstreams if alias in each.aliases)
    for other in upstreams:
        claims = alias in other.aliases or any(fnmatchcase(alias, each) for each in other.models)
        if claims and other.fallback == holder.name and holder.fallback != other.name:
            return other.name
    return holder.name
