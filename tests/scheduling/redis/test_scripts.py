"""The step script is one chunk made of several files, each of which must be readable alone."""

import re
from importlib import resources

import pytest

from gateway.scheduling import constants
from gateway.scheduling.redis.scripts import STEP_FILES

FOLDER = resources.files("gateway.scheduling.redis") / "lua"
SOURCES = {name: (FOLDER / f"{name}.lua").read_text("utf-8") for name in STEP_FILES}


def declared(source):
    lists = re.findall(r"^local (?:function )?(\w+(?:, \w+)*)", source, re.MULTILINE)
    return {name for names in lists for name in names.split(", ")}


def used(source):
    """The names in its code, other than fields."""
    code = re.sub(r'--.*|"[^"\n]*"|(?<!\.)[.:]\w+', "", source)
    return set(re.findall(r"\w+", code))


def imports(name):
    earlier = STEP_FILES[: STEP_FILES.index(name)]
    found = {file: declared(SOURCES[file]) & used(SOURCES[name]) for file in earlier}
    return {file: names for file, names in found.items() if names}


@pytest.mark.parametrize("name", STEP_FILES)
def test_each_file_lists_the_names_that_it_takes_from_earlier_ones(name):
    lists = re.findall(r"^-- From (\w+)\.lua: ([^.]+)\.", SOURCES[name], re.MULTILINE)
    assert {file: set(re.findall(r"\w+", names)) for file, names in lists} == imports(name)


@pytest.mark.parametrize("name", STEP_FILES[1:])
def test_no_state_outside_the_first_file_can_outlive_a_step(name):
    variables = re.findall(r"^local (?!function )(\w+(?:, \w+)*)", SOURCES[name], re.MULTILINE)
    assert all(map(str.isupper, variables))


def test_every_shared_constant_is_used_in_lua_and_none_is_declared_again():
    shared, source = set(filter(str.isupper, vars(constants))), "".join(SOURCES.values())
    assert shared <= used(source)
    assert not shared & declared(source)
