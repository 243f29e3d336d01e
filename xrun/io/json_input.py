"""JSON as people save it, within limits on size and nesting."""

import json
import math
from pathlib import Path
from typing import Any

from xrun.errors import UsageError
from xrun.io.text import read_text_file

# One line, array element or small file. Room for the longest context, and for images in base64.
MAX_JSON_BYTES = 32 * 2**20
# Real schemas stay under 30 levels, and what reads them recurses.
MAX_DEPTH = 100


def read_json_file(path: Path, what: str) -> Any:
    """Return the one value in a file. `what` names it in errors, as in "--schema".

    --encoding does not apply: a table in a code page is often used with a schema in UTF-8.
    """
    name = f"{what} {path}"
    return parse_json(read_text_file(path, name, None, limit=MAX_JSON_BYTES), name)


def parse_json(text: str, name: str) -> Any:
    if not text.strip():
        raise UsageError(f"{name} is empty. It must hold JSON.")
    try:
        value = json.loads(text, parse_constant=_refuse_constant, parse_float=_finite)
    except RecursionError:
        raise too_deep(name) from None
    except json.JSONDecodeError as error:
        place = f"column {error.colno}"
        if "\n" in text.strip():
            place = f"line {error.lineno}, {place}"
        reason = error.msg.removesuffix(" at")
        raise UsageError(f"{name} is not valid JSON: {reason} at {place}.") from error
    except ValueError as error:
        raise UsageError(f"{name} is not valid JSON: {str(error).split(':')[0]}.") from error
    if nests_beyond(value, MAX_DEPTH):
        raise too_deep(name)
    return value


def nests_beyond(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(nests_beyond(item, levels - 1) for item in items)


def too_deep(name: str) -> UsageError:
    return UsageError(f"{name} nests more than {MAX_DEPTH} levels deep. Flatten it.")


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is not a JSON number")


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ValueError(f"{digits[:20]} is too large a number")
    return number
