"""From a caller's request head to the template that is stored, and back to a head for `submit`."""

import re

import orjson

from gateway.apis.registry import find_route
from gateway.config import query
from gateway.config.file import Config, Tenant
from gateway.config.settings import Settings
from gateway.errors import Code, GatewayError
from gateway.jobs.records import Job, Template
from gateway.pipeline.job_lines import LINE_TIMEOUT_MS
from gateway.pipeline.request import BatchingOptions, RequestHead
from gateway.pipeline.tenants import tenant_policy
from gateway.scheduling.model import Priority
from gateway.upstream.headers import CREDENTIAL_HEADERS, PAYER_HEADERS, may_be_credential

_ACCOUNT_HEADERS = PAYER_HEADERS - CREDENTIAL_HEADERS
# The last is how a JWT begins.
_TOKEN = re.compile(r"\s*((?i:bearer|basic) |eyJ)")
_ABOUT_THE_CALL = ("content-", "idempotency", "origin", "referer")


def _may_be_secret(name: str) -> bool:
    return may_be_credential(name) and name not in _ACCOUNT_HEADERS


def template_for(head: RequestHead, path: str, mode: str) -> Template:
    """It leaves out each header and query parameter that looks like a credential."""
    named = [(name.lower(), value) for name, value in head.headers]
    kept = [each for each in named if not (_may_be_secret(each[0]) or _TOKEN.match(each[1]))]
    kept = [each for each in kept if not any(word in each[0] for word in _ABOUT_THE_CALL)]
    # A line is a POST, whatever a header that overrides the method says.
    kept = [each for each in kept if "-method" not in each[0]]
    bare_path, _, asked = query.without_keys(path).partition("?")
    pairs = [each for each in asked.split("&") if each and _is_plain_parameter(each)]
    path = bare_path + ("?" + "&".join(pairs) if pairs else "")
    headers = orjson.dumps(sorted(kept, key=lambda header: header[0])).decode()
    return Template(head.tenant.name, path, headers, mode)


def _is_plain_parameter(pair: str) -> bool:
    return not (_may_be_secret(pair.partition("=")[0].lower()) or query.holds_key("?" + pair))


def head_for(job: Job, settings: Settings, config: Config) -> RequestHead:
    """Under the tenant's policy as it is now. Raises GatewayError."""
    template = job.template
    if config.has_keys and template.tenant not in config.tenants:
        raise GatewayError(Code.not_allowed, "This job's tenant is no longer configured.")
    entry = config.tenants.get(template.tenant, Tenant())
    policy = tenant_policy(settings, template.tenant, entry, Priority.LOW)
    policy.job_id, policy.queue_timeout_ms, policy.latency_ms = job.id, LINE_TIMEOUT_MS, 0
    route, headers = find_route("POST", template.path.partition("?")[0]), template.header_list
    names = {name for name, _ in headers}
    headers += [each for each in route.api.required_headers if each[0] not in names]
    headers.append(("Content-Type", "application/json"))
    batching = batching_options(settings, entry, template.mode)
    return RequestHead(policy, route, "POST", template.path, headers, (), batching)


def batching_options(settings: Settings, entry: Tenant, mode: str) -> BatchingOptions:
    """`mode` is the caller's X-Batchgate-Mode."""
    composite = entry.composite or settings.composite
    if composite != "off" and mode == "composite":
        composite = "always"
    return BatchingOptions("off" if composite == "request" else composite, mode == "direct")
