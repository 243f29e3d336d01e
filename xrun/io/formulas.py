"""An apostrophe before a cell keeps a spreadsheet from running it as a formula."""

import re

_FORMULA = re.compile(r"\s*+[=+\-@＝＋－＠]\s*+\S")
_NUMBER = re.compile(r"\s*+[+-][\d.,]++([eE][+-]?\d++)?\s*+%?\s*+")
_SIGNS = tuple("+-＋－")


def guard(cell: str) -> str:
    return f"'{cell}" if _may_run(cell) else cell


def guard_input(cell: str) -> str:
    """A sign and no letter, as in a phone number or an amount, can call nothing."""
    harmless = cell.lstrip().startswith(_SIGNS) and not any(map(str.isalpha, cell))
    return cell if harmless else guard(cell)


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _may_run(cell[1:]) else cell


def _may_run(cell: str) -> bool:
    return bool(_FORMULA.match(cell)) and not _NUMBER.fullmatch(cell)
