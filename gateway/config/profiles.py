"""What each kind of upstream accepts, as data."""

from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True, slots=True)
class Profile:
    kind: str
    hosts: tuple[str, ...] = ()
    # Where a key that the gateway holds goes. "authorization" takes it as a bearer token.
    auth_header: str = "authorization"
    # Caps that the upstream enforces on one call. None: there is none, or none is known.
    max_items: int | None = None
    max_tokens: int | None = None
    max_bytes: int | None = None
    # It pads a batch to its longest item, so items of similar length should go together.
    self_hosted: bool = False
    # /completions takes a list of prompts.
    prompt_lists: bool = True
    # It is known to number a stream's choices by their prompts. Others must show that they do.
    numbers_choices: bool = False
    # It serves /chat/completions/batch.
    chat_batch: bool = False
    # The usage of a call with several prompts counts only the first of them.
    first_prompt_usage: bool = False
    # A streamed choice's own usage comes with its last chunk.
    choice_usage: bool = False
    # With `continuous_usage_stats`, each chunk of a stream carries its choice's usage so far.
    running_usage: bool = False
    # A content filter's verdict on a streamed choice can come after that choice's last token.
    late_annotations: bool = False
    # Lower-case fragments of an error body that mean "out of money" whatever the status.
    billing_marks: tuple[str, ...] = ()
    # In lower case, how a JSON string starts in a 400 that means "bad key".
    bad_key_marks: tuple[str, ...] = ()
    # Statuses under 500 that mean that the server failed.
    server_statuses: tuple[int, ...] = ()
    # Its request limit header may be for a shorter time than a minute, with nothing to show it.
    unknown_request_period: bool = False
    # From IGNORE_FIELDS, not from the kind: body fields that a merged call leaves out.
    ignored_fields: frozenset[str] = frozenset()


PROFILES = {
    profile.kind: profile
    for profile in (
        Profile(
            "openai",
            ("api.openai.com", "*.api.openai.com"),
            max_items=2048,
            max_tokens=300_000,
            numbers_choices=True,
        ),
        Profile(
            "azure",
            ("*.openai.azure.com", "*.cognitiveservices.azure.com", "*.services.ai.azure.com"),
            auth_header="api-key",
            max_items=2048,
            max_tokens=300_000,
            numbers_choices=True,
            late_annotations=True,
            unknown_request_period=True,
        ),
        Profile(
            "anthropic",
            ("api.anthropic.com",),
            auth_header="x-api-key",
            max_bytes=32_000_000,
            prompt_lists=False,
            billing_marks=("credit balance", "usage limits", "spend limit"),
        ),
        Profile(
            "gemini",
            ("generativelanguage.googleapis.com",),
            max_items=100,
            prompt_lists=False,
            bad_key_marks=(
                "api_key_invalid",
                "api key not valid",
                "api key expired",
                "please pass a valid api key",
            ),
        ),
        Profile(
            "mistral", ("api.mistral.ai",), max_items=512, max_tokens=16_384, prompt_lists=False
        ),
        Profile("cohere", ("api.cohere.com", "api.cohere.ai"), max_items=96, prompt_lists=False),
        Profile(
            "voyage", ("api.voyageai.com",), max_items=1000, max_tokens=120_000, prompt_lists=False
        ),
        Profile(
            "vllm",
            max_items=1024,
            self_hosted=True,
            numbers_choices=True,
            chat_batch=True,
            running_usage=True,
        ),
        Profile("sglang", self_hosted=True, running_usage=True),
        Profile(
            "tei",
            max_items=32,
            max_bytes=2_000_000,
            server_statuses=(424,),
            self_hosted=True,
            prompt_lists=False,
        ),
        Profile(
            "llamacpp",
            self_hosted=True,
            numbers_choices=True,
            first_prompt_usage=True,
            choice_usage=True,
        ),
        Profile("ollama", self_hosted=True, prompt_lists=False),
        Profile("infinity", max_items=2048, self_hosted=True, prompt_lists=False),
        Profile("generic", self_hosted=True),
    )
}


def profile_for(kind: str, host: str) -> Profile:
    if kind != "auto":
        return PROFILES[kind]
    for profile in PROFILES.values():
        if any(fnmatchcase(host.lower(), pattern) for pattern in profile.hosts):
            return profile
    return PROFILES["generic"]
