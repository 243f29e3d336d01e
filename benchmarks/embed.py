"""The rate at which texts of mixed length are embedded, beside sentence-transformers."""

import argparse
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import xrun
from benchmarks.turns import ratio_with_range, seconds_of, take_turns
from xrun.options import DEFAULT_EMBEDDER

WORDS = (4, 8, 16, 32, 64, 128)  # A text's length is one of these, as for queries and passages.
PEER = "sentence-transformers"


def mixed_texts(source: str, count: int) -> list[str]:
    words, draw = source.split(), random.Random(0)
    starts = (draw.randrange(len(words) - max(WORDS)) for _ in range(count))
    return [" ".join(words[at : at + draw.choice(WORDS)]) for at in starts]


def rate(embed: Callable[[list[str]], object], calls: list[list[str]]) -> float:
    return sum(map(len, calls)) / seconds_of(lambda: list(map(embed, calls)))


def main() -> None:
    from sentence_transformers import SentenceTransformer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a long text, from which the texts are cut")
    parser.add_argument("--model", default=DEFAULT_EMBEDDER)
    parser.add_argument("--texts", type=int, nargs="+", default=[1, 2000], help="in a call")
    parser.add_argument("--quantization", nargs="+", default=["auto", "int8"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sides = {PEER: SentenceTransformer(options.model, device="cpu").encode}
    for name in options.quantization:
        llm = xrun.load(options.model, device="cpu", quantization=name)
        sides[f"xrun -q {name}"] = partial(llm.embed, truncate=True)

    print("| Texts in a call | Engine | Texts a second | Over the peer | Lowest cosine |")
    print("|--:|---|--:|--:|--:|")
    for count in options.texts:
        # Small calls are repeated with other texts, so that a turn is long enough to time.
        texts = mixed_texts(options.text.read_text(), max(count, 200))
        calls = [texts[at : at + count] for at in range(0, len(texts), count)]
        vectors = {name: embed(texts[:200]) for name, embed in sides.items()}
        vectors = {
            name: x / np.linalg.norm(x, axis=1, keepdims=True) for name, x in vectors.items()
        }
        rates = take_turns(
            {x: partial(rate, embed, calls) for x, embed in sides.items()}, options.repeats
        )
        for name, own in rates.items():
            ratio, cosine = (
                ratio_with_range(own, rates[PEER]),
                (vectors[name] * vectors[PEER]).sum(1),
            )
            print(f"| {count} | {name} | {median(own):.0f} | {ratio} | {cosine.min():.5f} |")


if __name__ == "__main__":
    main()
