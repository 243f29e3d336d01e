"""The tiny tokenizer with Gemma 4's or Harmony's tags. The templates are model-written."""

import shutil

from tokenizers import AddedToken, Tokenizer

HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}"
    "{% for tool in tools or [] %} {{ tool.function.name }}{% endfor %}<|end|>"
    "{% for m in messages %}{% if m.tool_calls %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}"
    "<|end|>{% endif %}{% set call = m.tool_calls[0].function %}<|start|>assistant"
    " to=functions.{{ call.name }}<|channel|>commentary json<|message|>"
    "{{ call.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
GEMMA = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<|tool_call>call:{{ c.function.name }}{{ c.function.arguments }}<tool_call|>{% endfor %}"
    "<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
)
KINDS = {
    "harmony": (
        HARMONY,
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
    ),
    "gemma4": (
        GEMMA,
        '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>',
    ),
}
VOCABULARY = 544


def speaking(source, folder, kind, template=None):
    own, tags = KINDS[kind]
    shutil.copytree(source, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in tags.split()])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template or own)
    return folder
