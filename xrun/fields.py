"""Holds a dataclass's fields to their annotations.

`Annotated[kind, function]` first passes the value through the function, which respells what Python
callers may give in place of that kind. pydantic is imported late, since `--help` has no use for it.
"""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

from xrun.errors import UsageError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Mapping: "a JSON object",
    Sequence: "a list",
    Sequence[str]: "a list of strings",
    Sequence[Mapping[str, Any]]: "a list of JSON objects",
}


def _bit(value: object) -> object:
    return bool(value) if isinstance(value, int) and value in (0, 1) else value


Flag = Annotated[bool, lambda value: False if value is None else _bit(value)]
OptionalFlag = Annotated[bool | None, _bit]


def check_types(instance: Any) -> None:
    """For `__post_init__`. It stores the respelled values, also in a frozen instance."""
    for field in fields(instance):
        if (given := getattr(instance, field.name)) is not field.default:
            vars(instance)[field.name] = checked(field.name, given, field.type)


def checked(name: str, given: object, annotation: Any) -> object:
    from pydantic import ValidationError

    kind, *steps = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    value = _builtin(given)
    for respell in steps:
        value = respell(value)
    try:
        _adapter(kind).validate_python(value, strict=True)
    except ValidationError as error:
        kinds = get_args(kind) if isinstance(kind, UnionType) else [kind]
        words = [_WORDS.get(x) or _WORDS[get_origin(x)] for x in kinds if x is not NoneType]
        raise UsageError(
            f"{name} must be {' or '.join(words)}, not {reprlib.repr(given)}."
        ) from error
    return value


@cache
def _adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _builtin(value: Any) -> object:
    """Python's own number for numpy's, and a dict for any mapping."""
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return dict(value)
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return value
