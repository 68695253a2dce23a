"""The status page's files."""

import re

import pytest
from yarl import URL


async def test_each_file_that_the_page_names_is_served_under_its_policy(launch, http):
    replica, wanted, types = await launch(), [URL("/")], set()
    for path in wanted:
        async with http.get(replica.admin + str(path)) as reply:
            assert reply.status == 200, path
            assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
            types.add(reply.content_type)
            named = re.findall(r'"([\w./]+\.(?:js|css))"', await reply.text())
        wanted += {path.join(URL(each)) for each in named} - set(wanted)
    assert types == {"text/html", "text/css", "text/javascript"}


@pytest.mark.parametrize("name", ["absent.js", "..%2Froutes.py"])
async def test_no_other_file_is(launch, http, name):
    async with http.get(URL(f"{(await launch()).admin}/page/{name}", encoded=True)) as reply:
        assert reply.status == 404
