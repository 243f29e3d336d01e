"""The formats and patterns of generated schemas, in terms that llguidance enforces."""

import re
from itertools import pairwise

FORMATS = frozenset(
    {"date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"}
)
_HEX = "[0-9a-fA-F]"
_UUID = f"^{_HEX}{{8}}-{_HEX}{{4}}-VERSION{_HEX}{{3}}-VARIANT{_HEX}{{3}}-{_HEX}{{12}}$"
_BASE64 = "^(?:DIGIT{4})*(?:DIGIT{2}==|DIGIT{3}=)?$"
_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2\d)|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31"
# For keys, which llguidance holds only to patterns, and for what pydantic checks and does not say.
FORMAT_PATTERNS = {
    "date": rf"^\d{{4}}-(?:{_DAY})$",
    "uuid": _UUID.replace("VERSION", _HEX).replace("VARIANT", _HEX),
    **{f"uuid{n}": _UUID.replace("VERSION", n).replace("VARIANT", "[89abAB]") for n in "1345678"},
    "base64": _BASE64.replace("DIGIT", "[A-Za-z0-9+/]"),
    "base64url": _BASE64.replace("DIGIT", "[A-Za-z0-9_-]"),
    "fraction": r"^-?\d+(?:/[1-9]\d*)?$",
}
ZOD_TIME = r"^(?:[01]\d|2[0-3]):[0-5]\d"  # It forbids the offset that the format requires.

# llguidance cannot negate a pattern. These open pydantic's decimals and zod's addresses.
_NEGATIONS = {
    r"(?!^[-+.]*$)": r"[^-+.]",
    r"(?!\.)": r"^(?:[^.]|$)",
    r"(?!.*\.\.)": r"^(?:\.?[^.\n])*\.?(?:\n|$)",
}
_DIGIT_COUNT = re.compile(r"\(\?=\[\\d\.\]\{1,\d+\}0\*\$\)")  # The rest of a decimal implies it.
_SECONDS = r"\d+(?:[.,]\d+)?S"
_TIME = rf"T(?:\d+H(?:\d+M)?(?:{_SECONDS})?|\d+M(?:{_SECONDS})?|{_SECONDS})"
_DAYS = r"(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)"
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def without_lookahead(pattern: str) -> list[str]:
    """Patterns that together match the same strings. Look-ahead further in stays as it is."""
    if pattern == _ZOD_DURATION:
        return [rf"^P(?:\d+W|{_DAYS}(?:{_TIME})?|{_TIME})$"]
    if pattern.startswith("^(?!^[-+.]*$)[+-]?0*(?:\\d{0,"):
        pattern = _DIGIT_COUNT.sub("", pattern)
    parts = _outer_parts(pattern)
    if parts[:1] != ["^"] or "|" in parts:
        return [pattern]
    found, at = [], 1
    while at + 1 < len(parts) and parts[at + 1] not in ("?", "*", "+", "{"):
        if parts[at] in _NEGATIONS:
            found.append(_NEGATIONS[parts[at]])
        elif parts[at].startswith("(?="):
            found.append(f"^(?:{parts[at][3:]}")
        else:
            break
        at += 1
    return ["^" + "".join(parts[at:]), *found]


def _outer_parts(pattern: str) -> list[str]:
    """Its characters, escapes, classes and whole groups."""
    starts, depth = [], 0
    for part in _PART.finditer(pattern):
        if not depth:
            starts.append(part.start())
        depth += (part[0] == "(") - (part[0] == ")")
    return [pattern[start:end] for start, end in pairwise([*starts, len(pattern)])]
