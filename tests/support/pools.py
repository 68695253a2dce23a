"""Config files for tests of several endpoints or upstreams."""

KEYS = {"KEY_1": "sk-one", "KEY_2": "sk-two", "KEY_3": "sk-three"}


def urls(*servers):
    return ",".join(getattr(server, "url", server) for server in servers)


def keyed_pool(*servers, each=(), name="default"):
    """One endpoint with a key of its own for each server. `each` has their further lines."""
    extras = [*each, *[""] * len(servers)]
    return "".join(
        f'[[upstreams.{name}.endpoints]]\nurl = "{urls(server)}"\napi_key_env = "{key}"\n{extra}\n'
        for server, key, extra in zip(servers, KEYS, extras, strict=False)
    )


def key_of(call):
    return call.http.headers.get("Authorization", "").removeprefix("Bearer ")
