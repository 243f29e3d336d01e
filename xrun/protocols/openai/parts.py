"""The pieces of a chat body, for the readers that translate other forms into one."""

import json
from base64 import b64decode
from contextlib import suppress

from xrun.errors import UsageError
from xrun.fields import Object
from xrun.io.text import decode_text
from xrun.protocols.reading import Fields


def text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def document_part(title: str | None, text: str) -> Object:
    return text_part(f"{title}\n{text}" if title else text)


def file_part(name: str | None, url: str | None) -> Object:
    """A data: URL of plain text becomes that text. No model here reads any other file."""
    heading, _, data = (url or "").partition(",")
    if heading.startswith("data:text/") and heading.endswith(";base64"):
        with suppress(ValueError, UsageError):  # Then it is not text, whatever it calls itself.
            return document_part(name, decode_text(b64decode(data), "The file", None, limit=None))
    file = {"filename": name, "file_data": url}
    return {"type": "file", "file": {key: x for key, x in file.items() if x}}


def function_tool(name: str, description: str | None, schema: object, strict: bool) -> Object:
    """A template prints every key, so it has none that says nothing."""
    function = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": {key: x for key, x in function.items() if x}}


def custom_function(name: str, description: str | None, grammar: Fields) -> Object:
    """A custom tool takes free text, which the model gives as the one argument of a function."""
    definition = grammar.get("definition", str)
    text, notes = {"type": "string"}, [description, "Give the whole text as the string `input`."]
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    is_regex = bool(definition) and grammar.get("syntax") == "regex"
    if is_regex:
        text["pattern"] = f"^(?:{definition})$"
    elif definition:  # A schema has no way to hold a string to a Lark grammar.
        notes.append(f"It follows this grammar:\n{definition}")
    return function_tool(name, "\n".join(filter(None, notes)), schema, is_regex)


def custom_input(arguments: str) -> str:
    """If the model gave something else, the tool gets that, and can say what is wrong with it."""
    text = json.loads(arguments).get("input")
    return text if isinstance(text, str) else arguments


def function_call(key: str, name: str, arguments: object) -> Object:
    return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}


def named_choice(name: str) -> Object:
    return {"type": "function", "function": {"name": name}}


def schema_format(schema: Object) -> Object:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
