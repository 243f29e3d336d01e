"""How often open-ended answers never end, and how well passages are copied, for each setting."""

import argparse
import json
from difflib import SequenceMatcher
from pathlib import Path
from statistics import mean
from typing import Any

import xrun

DATA = json.loads(Path(__file__).with_name("sampling_prompts.json").read_text(encoding="utf-8"))
LONGEST = 1000  # tokens, after which an answer counts as endless
COPY = "Repeat the following text exactly, and write nothing else.\n\n{}"


def count_endless(llm: xrun.LLM, settings: dict[str, Any], prompts: list[str]) -> int:
    answers = llm.generate_many(prompts, max_tokens=LONGEST, **settings)
    return sum(len(answer.token_ids) == LONGEST for answer in answers)


def copy_scores(llm: xrun.LLM, settings: dict[str, Any], repeats: int) -> list[float]:
    """Each copy's likeness to its passage, word by word. An exact copy scores 1."""
    passages = DATA["passages"] * repeats
    answers = llm.generate_many(map(COPY.format, passages), max_tokens=300, **settings)
    return [
        SequenceMatcher(None, passage.split(), answer.text.split(), autojunk=False).ratio()
        for passage, answer in zip(passages, answers, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=["{}", '{"temperature": 0}'], help="JSON")
    parser.add_argument("--model")
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--repeats", type=int, default=5, help="of each passage; 0 for no copying")
    arguments = parser.parse_args()
    llm = xrun.load(
        arguments.model, quantization=arguments.quantization, max_model_len=2048, max_num_seqs=40
    )
    for text in arguments.settings:
        settings = json.loads(text)
        endless = count_endless(llm, settings, DATA["open_ended"])
        line = f"{text}: {endless} of {len(DATA['open_ended'])} ran to {LONGEST:,} tokens"
        repetitive = DATA["repetitive"] * 2
        line += f"; {count_endless(llm, settings, repetitive)} of {len(repetitive)} repetitive ones"
        if arguments.repeats:
            scores = copy_scores(llm, settings, arguments.repeats)
            line += f"; {scores.count(1)} of {len(scores)} copies exact"
            line += f", with a likeness of {mean(scores):.3f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
