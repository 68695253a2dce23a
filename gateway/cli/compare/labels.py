"""Whether an answer gives the user's own label."""

import json
import math
import unicodedata
from typing import Any

from gateway.batching.agreement import Ranking
from gateway.cli.compare.records import same_name

# What a model or a spreadsheet may put around a label.
_DECORATION = " \t\n.!\"'`*"


def is_correct(answer: Any, label: str, column: str) -> bool:
    """`answer` is from `answer_in`, and `column` is the name of the label's column."""
    given, wanted = _label_in(answer), _parsed(label)
    if type(given) is dict and type(wanted) is not dict:
        named = [value for name, value in given.items() if same_name(name, column)]
        values = named or list(given.values())
        return len(values) == 1 and _folded(values[0]) == _folded(wanted)
    return bool(_folded(given) == _folded(wanted))


def _label_in(answer: Any) -> Any:
    """A text, a tool call's arguments, or a classifier's best label."""
    if type(answer) is list and len(answer) == 1:
        return _label_in(answer[0])
    if type(answer) is Ranking:
        return max(answer, key=answer.__getitem__)
    if type(answer) is dict:
        return _label_in(answer.get("arguments", answer.get("label")))
    return _parsed(answer) if type(answer) is str else None


def _parsed(text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return value if type(value) in (dict, list) else text


def _folded(value: Any) -> Any:
    """Case and decoration make no difference, and 1 is 1.0."""
    if type(value) is dict:
        return {name: _folded(member) for name, member in value.items()}
    if type(value) is list:
        return list(map(_folded, value))
    if value is None:
        return None
    text = unicodedata.normalize("NFKC", str(value)).casefold()
    for each in (text, text.strip(_DECORATION)):
        try:
            if math.isfinite(number := float(each)):
                return number
        except ValueError:
            continue
    return text.strip(_DECORATION) or text
