"""Answers JSON Lines of {"prompt": ...} on Ray Data, with one xrun.LLM for each card.

python ray_batch.py prompts.jsonl answers/ --model OWNER/MODEL --workers 8
"""

import argparse
from pathlib import Path

import ray

import xrun


class Answerer:
    """Ray shows each worker only its own card, which xrun then chooses."""

    def __init__(self, model: str, max_tokens: int) -> None:
        self.llm, self.max_tokens = xrun.load(model), max_tokens

    def __call__(self, rows: dict) -> dict:
        prompts = list(rows["prompt"])
        refusals = [self.refusal(prompt) for prompt in prompts]
        good = [prompt for prompt, refusal in zip(prompts, refusals, strict=True) if not refusal]
        answers = iter(self.llm.generate_many(good, max_tokens=self.max_tokens))
        results = [None if refusal else next(answers) for refusal in refusals]
        return rows | {
            "answer": [each.text if each else "" for each in results],
            "error": [x or y.error or "" for x, y in zip(refusals, results, strict=True)],
        }

    def refusal(self, prompt: str) -> str:
        """One prompt that is too long must not end the job."""
        try:
            self.llm.check(prompt)
        except xrun.UsageError as error:
            return str(error)
        return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("answers", type=Path, help="a folder that every machine can write")
    parser.add_argument("--model", required=True)
    parser.add_argument("--workers", type=int, default=1, help="as many as there are cards")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--cpu", action="store_true", help="run without cards")
    options = parser.parse_args()
    ray.data.read_json(str(options.prompts.resolve()), lines=True).map_batches(
        Answerer,
        fn_constructor_args=(options.model, options.max_tokens),
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        num_cpus=0,  # Workers that held every CPU would leave none to read the prompts.
        num_gpus=0 if options.cpu else 1,
        batch_size=256,
    ).write_json(str(options.answers.resolve()))


if __name__ == "__main__":
    main()
