"""The runs of jobs notice a line that is lost, repeated, swapped or billed again."""

import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from loadtest import job_faults
from loadtest.command import show
from loadtest.job_rig import check_results


def row(custom_id, body, status=200):
    return json.dumps({"custom_id": custom_id, "response": {"status_code": status, "body": body}})


A, B = row("a", "A"), row("b", "B")


@pytest.mark.parametrize(
    ("rows", "verdicts"),
    [
        ([B, A], {"right": 2}),
        ([A], {"right": 1, "missing": 1}),
        ([A, B, A], {"right": 2, "repeated": 1}),
        ([A, B, row("c", "C")], {"right": 2, "unknown": 1}),
        ([row("a", "B"), row("b", "A")], {"wrong": 2}),
        ([A, row("b", "B", 500)], {"right": 1, "failed": 1}),
    ],
)
def test_only_one_right_answer_for_each_line_meets_the_target(rows, verdicts):
    caller = job_faults.Caller([], random.Random())
    caller.lines = check_results("ab", rows, lambda custom_id, body: body == custom_id.upper())
    assert caller.lines == verdicts
    assert job_faults.judge_results(caller, 2, 0)[0].met == (verdicts == {"right": 2})


def test_work_that_never_ends_misses_every_target():
    figures = job_faults.judge_results(job_faults.Caller([], random.Random()), 2, 0)
    assert not any(figure.met for figure in figures)


@pytest.mark.parametrize(
    ("half_price", "full_price", "files", "is_met"),
    [("a", "bb", [], True), ("aa", "", [], False), ("a", "a", [], False), ("a", "", ["f"], False)],
)
def test_only_an_ordinary_call_may_be_billed_again(half_price, full_price, files, is_met):
    provider = SimpleNamespace(half_price=half_price, full_price=full_price, files=files)
    assert show(job_faults.judge_bills([provider], Counter())) == is_met


def test_a_run_that_lacked_a_kind_of_fault_shows_nothing():
    assert not job_faults.judge_faults(Counter(kill=10)).met
