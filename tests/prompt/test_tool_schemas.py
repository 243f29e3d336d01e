"""All that a tool's schema says reaches the prompt, whatever the template reads of it."""

import copy
import json
import random
import re
from itertools import count

import pytest

from tests.prompt.test_histories import CODERS, GRANITE, LLAMA, SMOLLM3, prompt
from tests.prompt.test_template import HI, spelt
from xrun.prompt import tool_schemas

GEMMAS = [f"gemma-4-26b-a4b/chat_template.{each}.jinja" for each in ("launch", "later")]
GPT_OSS = "gpt-oss-20b/chat_template.jinja"
FACT = re.compile(r"fact\d+x|\b7\d{5}\b")


def listing(field, only="true"):
    """A template that writes `field` for each parameter `p` with the name `n`."""
    return (
        "{% for t in tools %}{{ t.function.name + ': ' + t.function.description }}\n"
        f"{{% for n, p in t.function.parameters.properties.items() if {only} %}}"
        f"{{{{ n }}}} {field}\n{{% endfor %}}{{% endfor %}}{{{{ messages[0].content }}}}"
    )


SMALL = {
    "names alone": listing(""),
    "skips names": listing("{{ p.type }} {{ p.description }}", "n not in ['type', 'description']"),
    "joins texts": listing("{{ p.type + ' ' + p.description + p.get('default', '') }}"),
    "lists fields": listing("{{ p.description }} {{ p.properties.keys() | list }}"),
}


def tool(description="Runs.", **parameters):
    schema = {"type": "object", **parameters}
    function = {"name": "run", "description": description, "parameters": schema}
    return [{"type": "function", "function": function}]


def awkward_tool(seed):
    """Schemas as pydantic, zod and MCP servers write them. Each name and value is a new fact."""
    rng, numbers = random.Random(seed), count(700_000)

    def fact():
        return f"fact{next(numbers)}x"

    def fields(depth):
        names = [fact(), *rng.sample(["type", "description", "items", "required", fact()], 2)]
        return {"properties": {x: schema(depth + 1) for x in names}, "required": names[:2]}

    def schema(depth):
        kinds = [
            lambda: {"type": "string", "pattern": fact()},
            lambda: {"type": rng.choice(["string", ["string", "null"]]), "enum": [fact(), fact()]},
            lambda: {"type": "integer", "default": next(numbers), "enum": [next(numbers)]},
            lambda: {"type": "number", "maximum": next(numbers), "x-unit": fact()},
            lambda: {"$ref": rng.choice(["#/$defs/Leaf", "#/$defs/Tree"])},
            lambda: {"const": fact()},
            lambda: {"type": "array", "items": schema(depth + 1)},
            lambda: {"type": "object", **fields(depth)},
            lambda: {"type": "object", "additionalProperties": schema(depth + 1)},
            lambda: {"anyOf": [schema(depth + 1), {"type": "null"}], "default": None},
            lambda: {rng.choice(["oneOf", "anyOf", "allOf"]): [schema(depth + 1), schema(3)]},
        ]
        about = rng.choice([{"description": fact()}, {}])
        return rng.choice(kinds[: 6 if depth > 2 else None])() | about

    tree = {"properties": {fact(): {"$ref": "#/$defs/Tree"}, "leaf": {"$ref": "#/$defs/Leaf"}}}
    root = fields(0)
    root["properties"] |= {"any": True, "tree": {"$ref": "#/$defs/Tree"}}
    definitions = {"Leaf": {"enum": [fact()]}, "Tree": {"type": "object", **tree}}
    return tool(rng.choice([fact(), None]), **root, **{"$defs": definitions})


@pytest.mark.parametrize(
    "name",
    [
        *(*SMALL, *GEMMAS, GPT_OSS, LLAMA, *CODERS, "qwen3.5-4b/chat_template.jinja"),
        *(pytest.param(name, marks=pytest.mark.full) for name in (SMOLLM3, GRANITE)),
    ],
)
def test_every_fact_of_a_schema_is_shown(named, templated, name):
    tokenizer = templated(SMALL[name]) if name in SMALL else named(name)
    for seed in range(5):
        tools = awkward_tool(seed)
        given = copy.deepcopy(tools)
        shown = FACT.findall(spelt(tokenizer, [HI], tools=tools))
        assert set(shown) == set(FACT.findall(json.dumps(tools))), seed
        assert tools == given


@pytest.mark.parametrize("name", [*GEMMAS, GPT_OSS, LLAMA, *CODERS])
def test_a_tool_that_the_template_can_show_is_left_as_it_is(named, name):
    fields = {
        "city": {"type": "string", "description": "Where.", "enum": ["Oslo", "Rome"]},
        "days": {"type": "array", "items": {"type": "string"}},
    }
    tools = tool(properties=fields, required=["city"], additionalProperties=False)
    expected = named(name).transformers.apply_chat_template(
        [HI], tools=tools, add_generation_prompt=True, tokenize=False
    )
    assert spelt(named(name), [HI], tools=tools) == expected


def test_a_skipped_name_is_shown_as_any_other(templated):
    tools = tool(properties={"description": {"type": "string", "description": "Why"}})
    assert spelt(templated(SMALL["skips names"]), [HI], tools=tools) == (
        "run: Runs.\ndescription string Why\nHi"
    )


def test_what_is_hidden_joins_the_nearest_description(templated):
    size = {"type": "integer", "description": "Bytes.", "minimum": 1, "title": "Size"}
    tools = tool(properties={"size": size}, required=["size"])
    assert spelt(templated(SMALL["skips names"]), [HI], tools=tools).splitlines()[:2] == [
        'run: Runs. JSON Schema: {"required": ["size"]}',
        'size integer Bytes. JSON Schema: {"minimum": 1}',
    ]


@pytest.mark.parametrize("name", GEMMAS)
def test_gemma_gets_pydantics_fields_in_its_own_form(named, name):
    fields = {
        "unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
        "tags": {"additionalProperties": {"type": "string"}, "type": "object"},
    }
    tools = tool(properties=fields, **{"$defs": {"Unit": {"type": "string", "enum": ["km"]}}})
    text = spelt(named(name), [HI], tools=tools).replace('<|"|>', "'")
    assert set(re.search("unit:{(.*?)}", text)[1].split(",")) == {
        "enum:['km']",
        "nullable:true",
        "type:'STRING'",
    }
    assert "additionalProperties:{" not in text


def test_a_template_with_no_place_for_the_rest_is_reported(templated):
    names = "{% for t in tools %}{{ t.function.name }}{% endfor %}{{ messages[0].content }}"
    (told,) = prompt(templated(names), [HI], tools=tool(None, properties={"n": {}}))[1]
    assert "leaves out a part of the tool 'run'" in told


def test_references_that_double_at_each_level_stay_references(templated):
    def level(n):
        return {"properties": {name: {"$ref": f"#/$defs/{n + 1}"} for name in "ab"}}

    definitions = {str(n): level(n) for n in range(40)} | {"40": {"const": "fact1x"}}
    tools = tool(**level(-1), **{"$defs": definitions})
    text = templated(SMALL["skips names"])._chat.render([HI], {"tools": tools}, True)
    assert "fact1x" in text
    assert len(text) < 200_000


def test_beyond_the_limit_of_probes_nothing_is_lost(templated, monkeypatch):
    monkeypatch.setattr(tool_schemas, "_MAX_WORK", 100_000)
    tools = awkward_tool(0)
    text = spelt(templated(SMALL["skips names"] + " "), [HI], tools=tools)
    assert set(FACT.findall(text)) == set(FACT.findall(json.dumps(tools)))
