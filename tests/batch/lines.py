"""Reading what `xrun batch` wrote."""

import json


def by_id(output):
    lines = [json.loads(line) for line in output.splitlines()]
    found = {line["custom_id"]: line for line in lines}
    assert len(found) == len(lines), "an id appears twice"
    return found


def choice(line):
    return line["response"]["body"]["choices"][0]


def texts(output):
    return {key: choice(line)["message"]["content"] for key, line in by_id(output).items()}


def numbered(count, **fields):
    return [{"custom_id": f"r{n}", "prompt": f"Count {n}", **fields} for n in range(count)]
