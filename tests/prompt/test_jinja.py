"""xrun's sandbox renders and refuses as transformers' does."""

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

from xrun.prompt.jinja import as_plain_json, compile_template

VALUES = {"items": [{"b": "<é>", "a": None}, {"c": 1.5}]}


@pytest.mark.parametrize(
    "source",
    [
        "{{ items | tojson }}{{ items | tojson(indent=1, sort_keys=true, ensure_ascii=true) }}",
        "{{ items | tojson(separators=(',', ':')) }}",
        "  {% for x in items %}\n{{ x }}\n  {% break %}{% endfor %}\n",
        "{% set a = 1 %}{% generation %}\n{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = 3 %}{{ n.a }}{{ n.self }}",
        "{{ dict(items[0], d=1) }}{{ dict.fromkeys('ab', 0) }}{{ strftime_now('%Y') }}",
    ],
)
def test_the_dialect(source):
    assert compile_template(source).render(VALUES) == _compile_jinja_template(source).render(VALUES)


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception('No') }}",
        "{{ items.append(1) }}",
        "{{ items.__class__.__base__ }}",
        "{{ dict.update(items[0], a=1) }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n.__html__ = 1 %}",
    ],
)
@pytest.mark.parametrize("compile", [compile_template, _compile_jinja_template])
def test_what_is_refused(source, compile):
    with pytest.raises(TemplateError):
        compile(source).render(VALUES)


def test_a_template_gets_no_other_objects(tmp_path):
    assert as_plain_json({"a": (1, tmp_path)}) == {"a": [1, "<PosixPath>"]}
