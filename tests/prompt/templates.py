"""Small model-written chat templates, each with one quirk that real ones have."""

OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TOOLS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}\n"
    'Write <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>\n{% endif %}'
)
CALLS = (
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
)
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
NO_THINK = "{% if enable_thinking is false %}<think>\n\n</think>{{ '\\n' }}{% endif %}"


def turns(body=THOUGHT + "{{ m.content }}" + CALLS, *, only="true", refuse="false", before=""):
    return (
        f"{TOOLS}{before}{{% for m in messages if {only} %}}"
        f"{{% if {refuse} %}}{{{{ raise_exception('Not so.') }}}}{{% endif %}}"
        f"<|im_start|>{{{{ m.role }}}}\n{body}<|im_end|>\n{{% endfor %}}{OPENING}"
    )


SYSTEMS = "messages | selectattr('role', 'eq', 'system') | map(attribute='content')"
QUIRKS = {
    "none": turns(),
    "content alone": turns(
        "{% if m.role == 'assistant' %}" + NO_THINK + "{% endif %}{{ m.content }}"
    )
    + NO_THINK,
    "no system": turns(refuse="m.role == 'system'"),
    "one system": turns(refuse="m.role == 'system' and not loop.first"),
    "last system": turns(only="m.role != 'system'", before=f"{{{{ {SYSTEMS} | list | last }}}}"),
    "systems on top": turns(only="m.role != 'system'", before=f"{{{{ {SYSTEMS} | join }}}}"),
    "results dropped": turns(only="m.role != 'tool'"),
    "alternating": turns(refuse="m.role != ['user', 'assistant'][loop.index0 % 2]"),
    "no repeated role": turns(refuse="not loop.first and m.role == loop.previtem.role != 'tool'"),
    "no question after a result": turns(
        refuse="m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"
    ),
    "one call": turns(refuse="m.tool_calls | length > 1"),
    "calls or content": turns(THOUGHT + "{{ m.content if not m.tool_calls }}" + CALLS),
    "calls beside null": turns(
        THOUGHT + "{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"
    ),
    "arguments as text": turns(
        THOUGHT + "{{ m.content }}{% for call in m.tool_calls %}"
        "{{ call.type + call.function.name + call.function.arguments }}{% endfor %}"
    ),
    "short ids": turns(
        THOUGHT + "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}{{ m.tool_call_id }}",
        refuse="m.role == 'tool' and m.tool_call_id | length != 9 "
        "or m.tool_calls | map(attribute='id') | map('length') | reject('eq', 9) | list",
    ),
    "parts": turns(THOUGHT + "{% for part in m.content %}{{ part.text }}{% endfor %}" + CALLS),
    "needs a user": turns(refuse="not messages | selectattr('role', 'eq', 'user') | list"),
    "results follow calls": turns(
        refuse="m.role == 'tool' and "
        "(loop.first or not (loop.previtem.tool_calls or loop.previtem.role == 'tool'))"
    ),
}
