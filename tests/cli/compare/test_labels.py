import pytest

from gateway.batching.agreement import Ranking
from gateway.cli.compare.labels import is_correct


@pytest.mark.parametrize(
    ("answer", "label", "expected"),
    [
        ("**Positive.**", "positive", True),
        ("not positive", "positive", False),
        ("1", "1.0", True),
        ("-1", "1", False),
        (".5", "5", False),
        ('{"mood":"good"}', "Good", True),
        ('{"gold":true,"why":"no"}', "TRUE", True),
        ('{"mood":"good","why":"bad"}', "good", False),
        ('{"a":1,"b":["x"]}', '{"b": ["X"], "a": 1}', True),
        ([{"tool": "note", "arguments": '{"mood":"good"}'}], "good", True),
        ([Ranking(good=0.2, bad=0.8)], "bad", True),
        ([Ranking(good=0.2, bad=0.8)], "good", False),
        ([{"label": "good", "scores": Ranking({0: 1.0})}], "good", True),
        ([{"score": 1}], "None", False),
    ],
)
def test_whether_an_answer_gives_the_label(answer, label, expected):
    assert is_correct(answer, label, "gold") is expected
