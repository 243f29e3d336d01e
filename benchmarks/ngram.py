"""What `ngram` drafts gain on a prompt whose answer copies most of it."""

import argparse
import statistics

import xrun
from benchmarks.rows import LARGE_MODEL

PROMPT = '''Rename the variable `total` to `amount` in this code. Reply with the whole code only.

def invoice_total(items, tax_rate, discount=0.0):
    """Return what the customer owes, rounded to cents."""
    total = 0.0
    for item in items:
        if item.quantity < 0:
            raise ValueError(f"negative quantity for {item.name}")
        total += item.price * item.quantity
    if discount:
        total -= total * discount
    total += total * tax_rate
    return round(total, 2)
'''


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE_MODEL)
    options = {"dtype": "bfloat16", "max_num_seqs": 1, "max_model_len": 1024}
    plain, drafting = (
        xrun.load(parser.parse_args().model, speculative_config=config, **options)
        for config in (None, {"method": "ngram"})
    )
    drafting.engine.record_steps()
    turns = [
        [llm.generate(PROMPT, temperature=0, max_tokens=128) for llm in (plain, drafting)]
        for _ in range(3)
    ]
    slow, fast = (
        statistics.median(each.timings.decode_tokens_per_s for each in answers)
        for answers in zip(*turns, strict=True)
    )
    first, second = turns[0]
    print(f"{slow:.1f} tok/s plain, {fast:.1f} with ngram: {fast / slow:.2f}×")
    print(f"The same text: {first.text == second.text}. {second.speculation}")


if __name__ == "__main__":
    main()
