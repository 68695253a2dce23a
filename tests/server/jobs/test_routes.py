"""The Files and Batches API, as clients call it."""

import os

import openai
import pytest

from gateway.jobs.store import space
from gateway.server.jobs import spool, uploads
from tests.support.jobs import CHAT, HELD_KEY, file_of
from tests.support.replica import inputs
from tests.support.waiting import until

FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
TENANTS = '[tenants.red]\nkey_env = "RED"\n[tenants.blue]\nkey_env = "BLUE"\n'
KEYS = {"RED": "sk-a", "BLUE": "sk-b"}


def form(*parts):
    def written(name, value):
        named = f'name="{name}"' + ('; filename="a.jsonl"' if name == "file" else "")
        head = f"--edge\r\nContent-Disposition: form-data; {named}\r\nContent-Type: text/x\r\n\r\n"
        return head.encode() + value + b"\r\n"

    return b"".join(written(*part) for part in parts) + b"--edge--\r\n"


def post_form(replica, *parts):
    return replica.send("/v1/files", form(*parts), headers=FORM)


@pytest.mark.parametrize("purpose", ["batch", "fine-tune"])
@pytest.mark.parametrize("order", [1, -1], ids=["purpose first", "purpose last"])
async def test_an_upload_goes_whole_to_whoever_its_purpose_says(start, upstream, purpose, order):
    replica, content = await start(max_body_mb=0.1), os.urandom(900_000)
    reply = await post_form(replica, *[("purpose", purpose.encode()), ("file", content)][::order])
    assert (await replica.client().files.content(reply.json["id"])).content == content
    assert (reply.json["id"] in upstream.files) == (purpose != "batch")
    await until(lambda: not replica.gateway.pipeline.budget.used_bytes)


async def test_only_an_upload_whose_purpose_comes_last_needs_the_disk(start, monkeypatch):
    monkeypatch.setattr(spool, "_MAX_BYTES", 2_000_000)
    replica, purpose = await start(), ("purpose", b"batch")
    assert (await post_form(replica, purpose, ("file", bytes(2**21)))).status == 200
    assert (await post_form(replica, ("file", bytes(2**21)), purpose)).error == (429, "store_full")
    assert (await post_form(replica, ("file", bytes(800_000)), purpose)).status == 200


@pytest.mark.parametrize("name", ["expires_after[seconds]", "expires_after.seconds"])
async def test_a_file_lasts_30_days_unless_it_says_otherwise(start, name):
    replica, parts = await start(), [("purpose", b"batch"), ("file", b"{}")]
    for more, ttl_s in (([], 30 * 86_400), ([(name, b"3600")], 3600)):
        file = (await post_form(replica, *parts, *more)).json
        assert file["expires_at"] - file["created_at"] == ttl_s
    assert (await post_form(replica, *parts, (name, b"5"))).error == (400, "invalid_body")


async def test_a_refused_upload_says_why_and_keeps_nothing(start, monkeypatch):
    replica, purpose, file = await start(job_store_mb=2), ("purpose", b"batch"), ("file", b"{}")
    for body in (form(purpose), form(purpose, file, file), form(purpose, file)[:-12]):
        assert (await replica.send("/v1/files", body, headers=FORM)).error == (400, "invalid_body")
    with pytest.raises(openai.RateLimitError, match="JOB_STORE_MB"):
        await replica.client().upload(bytes(8 * 2**20))
    monkeypatch.setattr(uploads, "MAX_FILE_BYTES", 10)
    assert (await post_form(replica, purpose, ("file", bytes(11)))).error == (413, "body_too_large")
    assert await replica.jobs.store.read(space.held_bytes) == 0


async def test_a_batch_has_every_field_that_the_sdk_expects(start):
    client, expiry = (await start()).client(), {"anchor": "created_at", "seconds": 7200}
    options = {
        "metadata": {"run": "é\0"},
        "output_expires_after": expiry,
        "completion_window": "2d",
    }
    made = await client.submit(file_of(["a", "bc"]), **options)
    assert (made.status, made.request_counts.total) == ("validating", 0)
    assert (made.metadata, made.expires_at - made.created_at) == ({"run": "é\0"}, 2 * 86_400)
    batch = await client.ended(made)
    openai.types.Batch.model_validate(batch.to_dict(), strict=True)
    assert batch.created_at <= batch.in_progress_at <= batch.completed_at
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (5, 2)
    output = await client.files.retrieve(batch.output_file_id)
    openai.types.FileObject.model_validate(output.to_dict(), strict=True)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 7200)
    assert (await client.batches.cancel(batch.id)).status == "completed"
    with pytest.raises(openai.BadRequestError, match="purpose batch"):
        await client.batches.create(input_file_id=output.id, endpoint=CHAT, completion_window="24h")


async def test_a_bad_file_fails_its_batch_before_any_call(start, upstream):
    client = (await start()).client()
    batch = await client.ended(await client.submit(file_of(inputs(4000)) + b"oops"))
    [error] = batch.errors.data
    assert (batch.status, error.code, error.line) == ("failed", "invalid_json_line", 4001)
    assert not (upstream.calls or batch.error_file_id) and batch.failed_at


async def test_a_bad_order_names_its_field(start):
    replica = await start(TENANTS, KEYS, upstream_api_key=HELD_KEY, allow_paths="/v1/batches")
    client = replica.client()
    good = {"input_file_id": (await client.upload(b"{}")).id, "endpoint": CHAT}
    routes = ("/v1/fine_tuning/jobs", "/v1/models", "/v1/threads/x/embeddings", f"{CHAT}?a=1", None)
    routes += ("/v1/batches", "/v1/batches/batch_theirs/cancel", "/v1/audio/speech")
    for name, values in {
        "endpoint": (*routes, "/v1/files/../embeddings", "/v1beta/models/g:streamGenerateContent"),
        "completion_window": ("1h", "8d", 24),
        "metadata": ([], {"a": 1}, {"a": "x" * 513}, dict.fromkeys("abcdefghijklmnopq", "")),
        "output_expires_after": ("soon", {"seconds": 1}, {"anchor": "now", "seconds": 3600}),
    }.items():
        for value in values:
            with pytest.raises(openai.BadRequestError, match=name):
                await client.batches.create(**good | {"completion_window": "24h", name: value})


async def test_lists_page_to_their_end_while_their_items_are_deleted(start):
    replica = await start()
    client = replica.client()
    made = [await client.submit(b"bad") for _ in range(5)]
    assert [x.id async for x in client.batches.list(limit=2)] == [x.id for x in made[::-1]]
    pages = client.files.list(limit=2, order="asc")
    deleted = [(await client.files.delete(file.id)).id async for file in pages]
    assert deleted == [batch.input_file_id for batch in made]
    empty = {"object": "list", "data": [], "first_id": None, "last_id": None, "has_more": False}
    assert (await replica.send("/v1/files", method="GET")).json == empty
    for query in ("limit=0", "limit=101", "limit=x", "after=%00"):
        assert (await replica.send(f"/v1/batches?{query}", method="GET")).status == 400


@pytest.mark.parametrize("config", [TENANTS, None], ids=["tenant keys", "name and credential"])
async def test_only_the_owner_sees_its_work_even_under_a_new_fleet_secret(start, config):
    batch = await (await start(config, KEYS, fleet_secret="old")).client().submit(file_of(["a"]))
    replica = await start(config, KEYS, fleet_secret="new")
    others = [replica.client("sk-b")]
    others += [] if config else [replica.client(default_headers={"X-Batchgate-Tenant": "x"})]
    for other in others:
        order = {"input_file_id": batch.input_file_id, "endpoint": CHAT, "completion_window": "24h"}
        for call in (
            *(act(batch.id) for act in (other.batches.retrieve, other.batches.cancel)),
            *(act(batch.input_file_id) for act in (other.files.content, other.files.delete)),
            other.batches.create(**order),
        ):
            with pytest.raises(openai.NotFoundError):
                await call
        assert (await other.files.list()).data == (await other.batches.list()).data == []
    assert not await replica.client().results(batch, ["a"])


async def test_a_key_in_an_api_gateways_header_is_part_of_the_owner(start):
    replica = await start()
    first, second, again = (
        replica.client("unused", default_headers={"Ocp-Apim-Subscription-Key": key, **other})
        for key, other in (("a", {}), ("b", {}), ("a", {"OpenAI-Project": "p", "Cookie": "c"}))
    )
    file = await first.upload(b"{}")
    assert (await again.files.list()).data == [file]
    assert (await second.files.list()).data == []


async def test_a_line_cannot_override_its_method(start, upstream):
    names = ("X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override")
    client = (await start(TENANTS, KEYS, upstream_api_key=HELD_KEY)).client()
    batch = await client.submit(file_of(["a"]), extra_headers=dict.fromkeys(names, "GET"))
    assert not await client.results(batch, ["a"])
    assert not any(name in upstream.calls[0].http.headers for name in names)


async def test_what_is_not_the_gateways_is_treated_as_before(start, upstream):
    replica, anthropic = await start(), {"anthropic-version": "2023-06-01"}
    for path, headers in (("?purpose=fine-tune", {}), ("/file-theirs", {}), ("", anthropic)):
        await replica.send("/v1/files" + path, method="GET", headers=headers)
    assert len(upstream.batch_calls) == 3
    guarded = await start(TENANTS, KEYS, upstream_api_key=HELD_KEY)
    assert (await guarded.send("/v1/files/file-theirs", method="GET")).error == (403, "not_allowed")
    refused = await post_form(guarded, ("purpose", b"fine-tune"), ("file", b"{}"))
    assert refused.error == (403, "not_allowed")


async def test_a_web_page_cannot_spend_the_held_key(start):
    replica, page = await start(upstream_api_key=HELD_KEY), {"Origin": "https://page.example"}
    with pytest.raises(openai.PermissionDeniedError):
        await replica.client(default_headers=page).upload(b"{}")
    assert (await replica.chat("a", mode="deferred", headers=page)).error == (403, "not_allowed")


async def test_azures_client_and_curl_work_too(start, upstream):
    replica = await start()
    azure = replica.client(base_url=replica.url + "/openai", default_query={"api-version": "1"})
    assert not await azure.results(await azure.submit(file_of(["a"]), "/chat/completions"), ["a"])
    assert upstream.calls[0].http.raw_path == "/openai/v1/chat/completions"
    client = replica.client()
    await client.ended(await client.submit(file_of(["a"]), "/chat/completions"))
    assert upstream.calls[1].http.raw_path == CHAT
    order = {"input_file_id": (await azure.upload(file_of(["b"]))).id, "endpoint": CHAT}
    curl = {"Content-Type": "application/x-www-form-urlencoded"}
    assert (await replica.send("/v1/batches", order, headers=curl)).json["object"] == "batch"
