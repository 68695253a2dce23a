"""/classify on infinity-emb, directly and through the gateway."""

import pytest

from tests.real.clients import assert_one_batch, each, post

INPUTS = [
    ["A wonderful film."],
    ["It broke in a week.", "Fine, I suppose.", "The best soup that I have had in years."],
    ["Dull."],
    ["It broke in a week."],
]
CLASSIFY = {"path": "/v1/classify", "model": "sentiment"}


def labels(reply):
    return [[one["label"] for one in row] for row in reply.body["data"]]


def scores(reply):
    return [one["score"] for row in reply.body["data"] for one in row]


@pytest.mark.parametrize("raw_scores", [False, True])
async def test_each_caller_gets_its_own_labels(infinity_classifier, start_gateway, raw_scores):
    fields = CLASSIFY | {"raw_scores": raw_scores}
    direct = await each(post, infinity_classifier.url, INPUTS, **fields)
    merged = await each(post, start_gateway(infinity_classifier), INPUTS, **fields)

    assert_one_batch(merged)
    assert labels(direct[0]) != labels(direct[2]), "a mix-up would not show"
    for reply, expected in zip(merged, direct, strict=True):
        assert reply.body.keys() == expected.body.keys()
        assert labels(reply) == labels(expected)
        assert scores(reply) == pytest.approx(scores(expected), abs=1e-3)
    assert len({reply.body["id"] for reply in merged}) == len(INPUTS)


async def test_a_bare_text_is_refused_as_it_is_directly(infinity_classifier, start_gateway):
    direct = await post(infinity_classifier.url, "Dull.", **CLASSIFY)
    gateway = start_gateway(infinity_classifier)
    refused, *served = await each(post, gateway, ["Dull.", *INPUTS], **CLASSIFY)

    assert refused.body == direct.body and refused.body["status"] == 422
    assert_one_batch(served)
