"""Upper bounds on what parsing some JSON would cost, found without parsing it."""

# Parsing this many values takes some tens of milliseconds.
MAX_VALUES = 200_000
# What a small object takes, with its place in its parent.
VALUE_BYTES = 100

# Counting through this many bytes costs as much as one search.
_BYTES_PER_SEARCH = 256
_ASTRAL_STARTS = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4")


def count_values(raw: bytes) -> int:
    """Punctuation inside strings counts too."""
    return len(raw) - len(raw.translate(None, b",:[{"))


def count_rare(raw: bytes, byte: bytes) -> int:
    """As `raw.count`, and many times faster where long vectors lie between the matches."""
    found = start = 0
    while found < len(raw) // _BYTES_PER_SEARCH:
        if not (start := raw.find(byte, start) + 1):
            return found
        found += 1
    return found + raw.count(byte, start)


def count_strings(raw: bytes) -> int:
    """No backslash comes before the quote that opens a string."""
    return raw.count(b'"') - (raw.count(b'\\"') if b"\\" in raw else 0)


def text_bytes(raw: bytes) -> int:
    """Python stores every character of a string at the width of its widest."""
    if b"\\" in raw and b"\\u" in raw:
        return 4 * len(raw) if b"\\ud" in raw or b"\\uD" in raw else _wide_bytes(raw)
    return len(raw) if raw.isascii() else _wide_bytes(raw)


def _wide_bytes(raw: bytes) -> int:
    return len(raw) * (4 if any(start in raw for start in _ASTRAL_STARTS) else 2)


def parsed_bytes(raw: bytes) -> int:
    return text_bytes(raw) + count_values(raw) * VALUE_BYTES
