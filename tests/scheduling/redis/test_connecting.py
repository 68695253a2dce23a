"""REDIS_URL, passwords and TLS. The contract suite already logs in as a restricted user."""

import re
from urllib.parse import urlencode

import pytest
import redis.asyncio
from structlog.testing import capture_logs

from gateway.config.redis_url import parse_redis_url
from gateway.config.values import Address
from gateway.scheduling.model import Limits
from gateway.scheduling.redis.link import LinkError, connect, locate
from gateway.scheduling.redis.scripts import CACHE_PUT, Stepper
from tests.scheduling.peers import NEVER_MS, answer_to, group
from tests.scheduling.redis.deployments import (
    ACL_RECIPE,
    ADMIN_PASSWORD,
    LOGIN,
    SENTINEL_PASSWORD,
    USER,
    Certificates,
    Cluster,
    Sentinel,
    Single,
    server_has_tls,
)
from tests.support.valkey import free_port
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://cache", "redis://cache:6379"),
        ("REDIS://cache:7000/", "redis://cache:7000"),
        ("rediss://me:word@cache/3?ssl_ca_certs=/ca.pem", "rediss://cache:6379/3"),
        ("redis://[::1]", "redis://[::1]:6379"),
        ("redis://[::1]:7000/0", "redis://[::1]:7000"),
        ("redis+cluster://:word@a,b:7001", "redis+cluster://a:6379,b:7001"),
        (
            "rediss+sentinel://a,b:1/queue/2?sentinel_password=word",
            "rediss+sentinel://a:26379,b:1/queue/2",
        ),
    ],
)
def test_urls_are_read_and_shown_without_secrets(url, shown):
    address = parse_redis_url(url)
    assert str(address) == shown
    assert "word" not in repr(address)


@pytest.mark.parametrize(
    ("login", "username", "password"),
    [(":a%3Fb%25", None, "a?b%"), ("me:a@b/c:d+e", "me", "a@b/c:d+e"), ("m%40e:x", "m@e", "x")],
)
def test_logins_keep_every_character(login, username, password):
    address = parse_redis_url(f"redis+sentinel://{login}@a/queue?sentinel_password=a+b%26")
    assert (address.username, address.password) == (username, password)
    assert address.options == {"sentinel_password": "a+b&"}


@pytest.mark.parametrize(
    "url",
    [
        *("cache:6379", "http://cache", "redis+ring://cache", "redis://", "redis://:word@"),
        *("redis://a:0", "redis://a:65536", "redis://a:x", "redis://a,b", "redis+cluster://a,"),
        *("redis://a/x", "redis://a/-1", "redis://a/0/1", "redis+cluster://a/1"),
        *("redis+sentinel://a", "redis://a?timeout=1", "redis://a?ssl_ca_certs=/ca.pem"),
        *("redis://a#note", "redis://a b", "redis://::1", "redis://[::1"),
        "redis://a?sentinel_password=word",
    ],
)
def test_bad_urls_are_refused(url):
    with pytest.raises(ValueError):
        parse_redis_url(url)


async def assert_carries_a_batch(site):
    origin, leader, key = await site.join(), await site.join(), group(2, NEVER_MS)
    member = origin.submit(key)
    await origin.settle()
    leader.submit(key)
    await leader.serve(1)
    assert await until(lambda: origin.answers) == [(member, answer_to(member))]


async def complaint(site):
    """What a replica logs when it cannot get in. It serves requests all the same."""
    with capture_logs() as logs:
        peer = await site.join(state="alone")
        [line] = await until(lambda: logs)
    member = peer.submit(group())
    assert ((await peer.next()).members, line["event"]) == ([member], "redis_away")
    return line["problem"]


@pytest.fixture(params=["single", "cluster", "sentinel"])
def deployment(request):
    return request.getfixturevalue(request.param)


async def test_a_password_alone_logs_in_as_the_default_user(deployment, open_site):
    site = open_site(deployment)
    site.url = site.url.replace(LOGIN, f":{ADMIN_PASSWORD}")
    await assert_carries_a_batch(site)


async def test_a_wrong_password_is_reported_but_not_logged(deployment, open_site):
    site = open_site(deployment)
    site.url = site.url.replace(LOGIN, f"{USER}:mistaken")
    problem = await complaint(site)
    assert "Authentication" in problem
    assert "mistaken" not in problem


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [(SENTINEL_PASSWORD, "mistaken", "Authentication"), ("/queue", "/other", "no service named")],
)
async def test_a_mistake_about_the_sentinel_is_named(sentinel, open_site, right, wrong, said):
    site = open_site(sentinel)
    site.url = site.url.replace(right, wrong)
    assert said in await complaint(site)


async def test_a_dead_first_node_is_skipped(cluster, sentinel):
    for deployment in (cluster, sentinel):
        dead = f"@127.0.0.1:{free_port()}"
        found = await locate(parse_redis_url(deployment.url.replace("@", dead + ",")), "key")
        assert found[0].port == (await deployment.holder("key")).port
        with pytest.raises(LinkError):
            url = deployment.url.replace(f"@127.0.0.1:{deployment.seeds[0]}", dead)
            await locate(parse_redis_url(url), "key")


async def test_a_user_without_channels_still_takes_part(fragile):
    await fragile.deployment.servers[0].command("ACL", "SETUSER", USER, "resetchannels")
    await assert_carries_a_batch(fragile)


async def test_the_documented_acl_allows_everything_that_the_gateway_does(fragile):
    server = fragile.deployment.servers[0]
    await server.command(*ACL_RECIPE.split())
    fragile.url = f"redis://batchgate:PASSWORD@127.0.0.1:{server.port}/1"
    await assert_carries_a_batch(fragile)
    scheduler = fragile.peers[0].scheduler
    await until(lambda: scheduler.replicas == 2)
    cache = fragile.prefix + "cache", fragile.prefix + "cache-order"
    scheduler.tell(("SET", fragile.prefix + "warm", 1, "PX", 1000))
    scheduler.tell(("EVALSHA", CACHE_PUT.sha, 2, *cache, 1000, 1, "evicted", "value"))
    await fragile.peers[0].settle()
    assert await server.command("ACL", "LOG") == []


@pytest.mark.parametrize(
    ("right", "used"), [("+fcall", "fcall"), ("-fcall", "evalsha"), ("-function", "evalsha")]
)
async def test_steps_run_as_a_script_only_where_functions_are_refused(fragile, right, used):
    server = fragile.deployment.servers[0]
    await server.command("ACL", "SETUSER", USER, right)
    await assert_carries_a_batch(fragile)
    stats = await server.command("INFO", "commandstats")
    assert ("cmdstat_evalsha" in stats) == (used == "evalsha")


async def test_the_script_touches_only_the_keys_that_it_declares(fragile):
    server, touched = fragile.deployment.servers[0], set()
    address = {"host": "127.0.0.1", "port": server.port, "protocol": 2, **server.client}
    async with redis.asyncio.Redis(**address) as client, client.monitor() as monitor:
        one, other = await fragile.join(slots=1), await fragile.join(slots=1)
        running = await one.occupy()
        other.submit(group())
        await other.settle()
        # One replica's step grants the other's permit.
        one.finish(running)
        await other.serve(1)
        await other.scheduler.stop()
        await server.command("ECHO", "end")
        while (seen := await monitor.next_command())["command"] != "ECHO end":
            if seen["client_type"] == "lua":
                touched |= set(re.findall(r"batchgate:\S+", seen["command"]))
    declared = Stepper(fragile.prefix, "").command(Limits(), [], b"")
    assert touched == set(declared[3 : 3 + declared[2]])


@pytest.fixture
def tls_folder(tmp_path):
    if not server_has_tls():
        pytest.skip("this server was built without TLS; set TEST_REDIS_SERVER to one that has it")
    return tmp_path


@pytest.mark.parametrize("kind", [Single, Sentinel, Cluster])
async def test_tls_with_a_client_certificate(tls_folder, deploy, open_site, kind):
    await assert_carries_a_batch(open_site(await deploy(kind, Certificates(tls_folder))))


@pytest.mark.parametrize("flaw", ["authority", "name"])
async def test_a_certificate_that_does_not_verify_is_refused(tls_folder, deploy, open_site, flaw):
    name = "other.invalid" if flaw == "name" else "127.0.0.1"
    deployment = await deploy(Single, Certificates(tls_folder, name))
    if flaw == "authority":
        del deployment.options["ssl_ca_certs"]
    assert "CERTIFICATE_VERIFY_FAILED" in (await complaint(open_site(deployment))).upper()


@pytest.mark.parametrize("kind", [Sentinel, Cluster])
async def test_an_announced_address_may_prove_the_host_in_the_url(
    tls_folder, deploy, open_site, kind
):
    site = open_site(await deploy(kind, Certificates(tls_folder, "localhost")))
    site.url = site.url.replace("@127.0.0.1", "@localhost")
    await assert_carries_a_batch(site)


@pytest.mark.parametrize(
    ("certified", "seed", "chosen", "is_accepted"),
    [
        ("127.0.0.1", "seed.invalid", "", True),
        ("b.invalid", "a.invalid,b.invalid", "", True),
        ("other.invalid", "seed.invalid", "", False),
        ("other.invalid", "seed.invalid", "other.invalid", True),
        ("seed.invalid", "seed.invalid", "other.invalid", False),
        ("127.0.0.1", "seed.invalid", "other.invalid", False),
    ],
)
async def test_the_names_that_an_announced_address_may_prove(
    tls_folder, deploy, certified, seed, chosen, is_accepted
):
    deployment = await deploy(Single, Certificates(tls_folder, certified))
    options = deployment.options | ({"ssl_server_name": chosen} if chosen else {})
    # Only the announced address is dialled, so the seeds are never looked up.
    address = parse_redis_url(f"rediss+cluster://{LOGIN}@{seed}?{urlencode(options)}")
    connecting = connect(address, Address("127.0.0.1", deployment.seeds[0]))
    if is_accepted:
        await (await connecting).close()
    else:
        with pytest.raises(LinkError, match="CERTIFICATE_VERIFY_FAILED"):
            await connecting
