"""An error that another xrun process has sent is rendered as the original would be."""

import json

import pytest

from xrun.errors import ErrorText, TooLargeError
from xrun.protocols.errors import error_from_json, error_to_json
from xrun.settings import Settings  # noqa: F401  Importing it declares the flags.


@pytest.mark.parametrize(
    ("names", "text"),
    [({}, "Lower --top-p, not '{0} --seed'."), ({"--top-p": "p"}, "Lower p, not '{0} --seed'.")],
)
def test_the_class_the_code_and_the_flags_survive(names, text):
    message = ErrorText("Lower {--top-p}, not {given!r}.", given="{0} --seed")
    sent = json.dumps(error_to_json(TooLargeError(message, param="top_p", code="large")))
    error = error_from_json(json.loads(sent))
    assert (type(error), error.param, error.code) == (TooLargeError, "top_p", "large")
    assert error.render({"--seed": "seed"} | names) == text
