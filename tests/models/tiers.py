import pytest


def cases(quick, full):
    """Parameters for a test. Those in `full` run only in `make test-full`."""
    rows = (each if isinstance(each, tuple) else (each,) for each in full if each not in quick)
    return [*quick, *(pytest.param(*row, marks=pytest.mark.full) for row in rows)]
