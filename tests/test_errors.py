"""An error names each option as its front end does, and the user's text stays as it is."""

import ast
import pickle
import re
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from tests.test_imports import FILES
from xrun.answer.answer import Answer, Prepared
from xrun.engine.request import Request, Update
from xrun.errors import FLAGS, KEYWORDS, ErrorText, RunError, UsageError
from xrun.options import EngineOptions
from xrun.settings import Settings


def test_each_front_end_has_its_own_name_for_an_option():
    error = UsageError(ErrorText("Lower {--max-tokens} to {limit:,}.", limit=1000))
    assert error.render(FLAGS) == "Lower --max-tokens to 1,000."
    assert str(error) == "Lower max_tokens to 1,000."
    assert error.render({"--max-tokens": "n_predict"}) == "Lower n_predict to 1,000."
    assert error.fields == {"limit": 1000}


def test_the_users_text_is_not_a_template():
    text = "{--top-p} --top-p {0} {"
    assert str(UsageError(text)) == text
    error = UsageError(ErrorText("{text} is no {--seed}.", text=text))
    assert str(error) == f"{text} is no seed."
    assert not error.names_option("--top-p")


def test_a_wrapped_error_keeps_its_options_in_another_process():
    error = UsageError(ErrorText("Row 3: {cause}", cause=UsageError(ErrorText("Drop {--raw}."))))
    error.add_line("See the manual.")
    copy = pickle.loads(pickle.dumps(error))
    assert copy.render(FLAGS) == "Row 3: Drop --raw.\nSee the manual."
    assert str(copy) == "Row 3: Drop raw.\nSee the manual."
    assert copy.names_option("--raw")


def calls(name):
    for module, path in FILES.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Call) and re.fullmatch(name, ast.unparse(node.func)):
                yield f"{module}:{node.lineno}", node


def test_every_template_has_its_fields():
    """Most errors are rare, and a missing field would replace one with a KeyError."""
    wrong = []
    for place, call in calls("ErrorText"):
        template, given = call.args[0], {each.arg for each in call.keywords}
        if isinstance(template, ast.Constant) and None not in given:
            wanted = set(re.findall(r"(?<!\{)\{(\w+)", template.value))
            wrong += [place] if wanted != given else []
    assert wrong == []


def test_no_error_below_the_commands_spells_a_flag_as_plain_text():
    assert {EngineOptions.__module__, Settings.__module__} <= FILES.keys()  # They fill KEYWORDS.
    only_in_shell = ("xrun.cli", "xrun.bench", "xrun.quantize", "xrun.evaluate", "xrun.doctor")
    for_the_owner = "xrun.serve"  # These errors tell a client how the server was started.
    found = []
    for place, call in calls(r"[A-Z]\w*Error|ErrorText"):
        strings = (x.value for x in ast.walk(call) if isinstance(x, ast.Constant))
        text = re.sub("`.*?`", "", " ".join(x for x in strings if isinstance(x, str)))
        flags = set(re.findall(r"(?<!\S)--[a-z-]+", text)) & KEYWORDS.keys()
        if flags and not place.startswith((*only_in_shell, for_the_owner)):
            found.append((place, flags))
    assert found == []


def test_a_failed_completion_raises_with_each_front_ends_names():
    error = ErrorText("Use {--dtype} bfloat16.")
    tokenizer = SimpleNamespace()
    answer = Answer(Prepared(request=Request(prompt=(1,)), tokenizer=tokenizer), id)
    answer.take(Update(request_id=0, finish="error", error=error, cause=Exception()))
    completion = pickle.loads(pickle.dumps(answer.completion))
    assert asdict(completion)["error"] == completion.error == "Use --dtype bfloat16."
    with pytest.raises(RunError, match="Use dtype bfloat16"):
        completion.raise_if_failed()
