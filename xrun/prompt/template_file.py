"""Reads the file that --chat-template names."""

import json
from pathlib import Path

from xrun.errors import UsageError
from xrun.io.text import read_text_file


def read_template(file: str) -> str | dict[str, str]:
    """Read a Jinja file, or a JSON file with one or more templates as in tokenizer_config.json."""
    from jinja2 import TemplateSyntaxError

    from xrun.prompt.jinja import compile_template

    name = f"The chat template {file}"
    text = read_text_file(Path(file), name)
    found = _from_json(text, name) if file.endswith(".json") else text
    for source in [found] if isinstance(found, str) else found.values():
        if "{{" not in source and "{%" not in source:
            raise UsageError(
                f"{name} holds no Jinja, so every prompt would be the same. Check the path."
            )
        try:
            compile_template(source)
        except TemplateSyntaxError as error:
            raise UsageError(
                f"{name} is not valid Jinja at line {error.lineno}: {error.message}\n"
                "Give a template in transformers' format. Ollama's Go templates are not supported."
            ) from error
    return found


def _from_json(text: str, name: str) -> str | dict[str, str]:
    try:
        found = json.loads(text)["chat_template"]
        if isinstance(found, str):
            return found
        return {str(each["name"]): str(each["template"]) for each in found}
    except (ValueError, RecursionError, LookupError, TypeError) as error:
        raise UsageError(
            f'{name} is not JSON with a "chat_template". Give the Jinja in a .jinja file.'
        ) from error
