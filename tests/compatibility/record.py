"""The public surface of the release, and the check that the gateway still has all of it.

`released/surface.json` holds what these tests observed on the released commit. Users depend on
it, so a difference is fixed in the gateway and not in the record. Additions need no entry.
"""

import json
from pathlib import Path

RELEASED_COMMIT = "09f7c20"
RELEASED = Path(__file__).with_name("released")
SURFACE = json.loads((RELEASED / "surface.json").read_text())


def differences(released, current, where):
    """What `current` lacks or has changed. A list is a set of names, and may grow as a dict may."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key in current:
                yield from differences(value, current[key], f"{where} > {key}")
            else:
                yield f"{where} > {key} is gone"
    elif isinstance(released, list) and isinstance(current, list):
        yield from (f"{where} > {name} is gone" for name in released if name not in current)
    elif released != current:
        yield f"{where} was {released!r} and is {current!r}"


def assert_kept(section, name, current):
    found = list(differences(SURFACE[section][name], current, f"{section} > {name}"))
    assert not found, "\n".join(found)


def key_paths(document, prefix=""):
    """Every key of a JSON document, written as `upstreams[].name`."""
    paths = set()
    if isinstance(document, dict):
        for key, value in document.items():
            path = f"{prefix}.{key}" if prefix else key
            paths |= {path, *key_paths(value, path)}
    elif isinstance(document, list):
        paths = {path for value in document for path in key_paths(value, f"{prefix}[]")}
    return sorted(paths)
