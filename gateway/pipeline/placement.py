"""What a call needs of its endpoint, and what its result shows of that endpoint's health."""

from collections.abc import Sequence

from gateway.apis.affinity import conversation_key, keeps_state
from gateway.pipeline.call import Call, Result
from gateway.pipeline.request import Affinity, Request
from gateway.pipeline.tenants import has_quota, keyed_digest
from gateway.scheduling.model import Flow
from gateway.upstream.balancing import Demand, owner
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.faults import Verdict

NO_AFFINITY = Affinity()
MAY_BE_THE_REQUEST = (
    Verdict.SERVER_ERROR,
    Verdict.LOST,
    Verdict.SILENT,
    Verdict.KEY_REFUSED,
    Verdict.UNPAID,
)


async def affinity_of(request: Request) -> Affinity:
    """Read once, and only for a pool."""
    if request.affinity is None:
        api = request.head.route.api
        await request.take_turn()
        if keeps_state(api, request.body):
            request.affinity = Affinity(keeps_state=True)
        elif api.generates:
            await request.take_turn()
            request.affinity = Affinity(request.session.encode() or conversation_key(request.body))
        else:
            request.affinity = NO_AFFINITY
    return request.affinity


def own_endpoint(request: Request, endpoints: Sequence[Endpoint]) -> Endpoint:
    """Where its tenant's state is kept."""
    return owner(endpoints, request.head.tenant.name.encode(errors="replace"))


def on_own_endpoint(flow: Flow, scope: str, endpoint: Endpoint) -> tuple[Flow, str]:
    """The flow and the scope in which a request that keeps state waits for its permit.

    Its endpoint's pauses are all that concern it. The cap keeps a tenant to that endpoint's slots
    over all replicas, each of which sees only its own calls there.
    """
    if endpoint.max_in_flight and not has_quota(flow):
        name = keyed_digest(endpoint.hash_key, flow.tenant)
        flow = Flow(f"{flow.priority}{name}", flow.weight, max_in_flight=endpoint.max_in_flight)
    return flow, scope and scope[:16] + endpoint.hash_key[:8].hex()


def estimated_tokens(call: Call) -> int:
    if call.inputs:
        return call.inputs[0].base_tokens + sum(each.tokens for each in call.inputs)
    return sum(r.estimate().limited_tokens for r in call.requests if isinstance(r, Request))


def tenant_of(call: Call) -> str:
    """Empty for a call that holds several tenants' requests."""
    tenant = call.requests[0].flow.tenant
    return tenant if all(each.flow.tenant == tenant for each in call.requests) else ""


def demand_of(call: Call, affinity: Affinity) -> Demand:
    is_high = any(not each.flow.priority for each in call.requests)
    runs_model = call.target.api.runs_model
    return Demand(tenant_of(call), call.scope, runs_model, is_high, affinity.conversation)


def report_health(
    endpoint: Endpoint, call: Call, result: Result, began_ms: float, now_ms: float
) -> None:
    health, verdict, api = endpoint.health, result.verdict, call.target.api
    if verdict is Verdict.ANSWERED:
        # A server whose model has crashed may still list it, and may still refuse a bad request.
        if api.runs_model and result.status < 400:
            health.succeeded(began_ms, now_ms)
    elif verdict is Verdict.NEVER_SENT:
        health.failed(began_ms, now_ms)
    elif verdict is Verdict.SILENT:
        health.was_silent(tenant_of(call), began_ms, now_ms)
    elif verdict is Verdict.KEY_REFUSED:
        # Providers also answer 401 for a wrong organisation, or for what is outside a key's scope.
        health.suspect(tenant_of(call), began_ms, now_ms)
    elif verdict in MAY_BE_THE_REQUEST:
        health.erred(tenant_of(call), began_ms, now_ms)
