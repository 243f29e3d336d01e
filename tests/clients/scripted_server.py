"""`xrun`, with a model whose words are forced. Templates, steps and parsers are the real ones.

Usage: python -m tests.clients.scripted_server FOLDER serve ...

The model answers with FOLDER/call, until its prompt holds a password, which it then repeats. Each
prompt is added to FOLDER/prompts.jsonl as the model reads it.
"""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

from tests.serve.served import Script
from xrun.api import LLM
from xrun.cli.main import main

folder, prepare = Path(sys.argv.pop(1)), LLM.prepare


def scripted(llm, prompt, settings):
    prepared = prepare(llm, prompt, settings)
    decode = llm.tokenizer.transformers.decode
    text = decode(list(prepared.request.prompt))
    if password := re.search(r"password-\w+", text):
        answer = f"The note says {password[0]}."
    else:  # An agent asks for a title without tools.
        answer = (folder / "call").read_text() if settings.tools else "A title"
    thought = "" if text.rstrip().endswith("</think>") else "The note will tell.\n</think>\n\n"
    if thought and not text.rstrip().endswith("<think>"):
        thought = f"<think>\n{thought}"
    with (folder / "prompts.jsonl").open("a") as file:
        file.write(json.dumps(text) + "\n")
    script = Script(llm.tokenizer.encode(f"{thought}{answer}<|im_end|>"), llm.plan.vocab_size)
    return replace(prepared, request=replace(prepared.request, constraint=script))


LLM.prepare = scripted
sys.exit(main())
