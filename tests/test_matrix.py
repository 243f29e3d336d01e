"""Every combination of types runs a short prompt, a long one, decoding and a second turn.

CI covers every pair of values, and `make test-full` the whole product of the first four axes.
"""

import functools
import itertools
import random

import pytest
import torch

from tests import exports
from tests.drive import answer, illustrated, logits, prompt
from tests.oracle import reference_logits
from tests.training import stored_as

# What each lossy choice may add to the logits' error, as a share of their norm.
WEIGHT_LOSS = {
    "float": 0,
    "int8": 0.08,
    "int4": 0.6,
    "fp8": 0.2,
    "auto_round": 0.06,
    "fp8 blocks": 0,
}
CACHE_LOSS = {"auto": 0, "fp8": 0.2, "fp8_e5m2": 0.35}
HALF_LOSS = 0.04
# The last expert chosen counts for little here, so a router's close call is no great loss.
SMALL_MOE = {"num_attention_heads": 4, "moe_intermediate_size": 192, "num_experts_per_tok": 5}

TYPES = {
    "stored": ["bfloat16", "float16", "float32"],
    "dtype": ["auto", "bfloat16", "float16", "float32"],
    "weights": list(WEIGHT_LOSS),
    "cache": list(CACHE_LOSS),
}
FEATURES = {
    "family": ["qwen3", "llama", "hybrid", "qwen3_moe", "hunyuan_vl"],
    "images": ["text", "images"],
    "ranks": ["1 rank", "2 ranks", "2 ranks by expert"],
    "eager": [False, True],
    "drafts": [0, 2],  # from the hybrid's MTP head, and by ngram for the others
}


def exists(cell):
    if cell["family"] == "hunyuan_vl":
        return cell["weights"] != "auto_round"  # The tests have no such export of it.
    return cell["family"] == "hybrid" or cell["images"] == "text"


def covering_pairs(axes):
    """Greedily, cells that hold every pair of values between them."""
    cells = list(itertools.product(*([(axis, x) for x in values] for axis, values in axes.items())))
    cells = [cell for cell in cells if exists(dict(cell))]
    random.Random(0).shuffle(cells)
    pairs = {cell: set(itertools.combinations(cell, 2)) for cell in cells}
    missing = set().union(*pairs.values())
    while missing:
        best = max(cells, key=lambda cell: len(pairs[cell] & missing))
        missing -= pairs[best]
        yield dict(best)


def whole_product():
    choose = random.Random(0).choice
    for values in itertools.product(*TYPES.values()):
        types = dict(zip(TYPES, values, strict=True))
        cells = (types | {x: choose(y) for x, y in FEATURES.items()} for _ in itertools.count())
        yield next(filter(exists, cells))


def named(cells, *marks):
    return [pytest.param(x, id="-".join(map(str, x.values())), marks=marks) for x in cells]


@pytest.fixture(scope="module")
def checkpoint(tiny, trained, tmp_path_factory):
    """A folder, and the one that transformers reads for its reference."""
    exporters = {
        "auto_round": lambda source, folder: exports.auto_round(
            source,
            folder,
            scheme="W4A16",
            group_size=64,
            disable_model_free=source.name != "hybrid",
        ),
        "fp8 blocks": lambda *paths: exports.fp8_blocks(*paths, block=(64, 64)),
    }
    made = {}

    @functools.cache
    def hybrid(dtype):
        return stored_as(trained.folder, tmp_path_factory.mktemp("stored") / "hybrid", dtype)

    def get(family, stored, weights):
        dtype = getattr(torch, stored)
        sizes = SMALL_MOE if family == "qwen3_moe" else {}
        source = hybrid(dtype) if family == "hybrid" else tiny(family, dtype=dtype, **sizes)
        if weights not in exporters:
            return source, source
        if (key := (source, weights)) not in made:
            made[key] = exporters[weights](source, tmp_path_factory.mktemp("export") / "out")
        return made[key]

    return get


@pytest.mark.parametrize(
    "cell", named(covering_pairs(TYPES | FEATURES)) + named(whole_product(), pytest.mark.full)
)
def test_cell(checkpoint, on_ranks, cell):
    folder, reference = checkpoint(cell["family"], cell["stored"], cell["weights"])
    engine = on_ranks(
        folder,
        int(cell["ranks"][0]),
        enable_expert_parallel=cell["ranks"].endswith("expert"),
        dtype=cell["dtype"],
        quantization=cell["weights"]
        if folder == reference and cell["weights"] != "float"
        else "auto",
        kv_cache_dtype=cell["cache"],
        vision=cell["images"] == "images",
        enforce_eager=cell["eager"],
        max_num_batched_tokens=100,
        enable_prefix_caching=True,
        speculative_config={
            "method": "mtp" if cell["family"] == "hybrid" else "ngram",
            "num_speculative_tokens": cell["drafts"],
            "prompt_lookup_min": 1,
        },
    )
    loss = WEIGHT_LOSS[cell["weights"]] + CACHE_LOSS[cell["cache"]]
    loss += 1e-4 if engine.plan.dtype == "float32" else HALF_LOSS

    def turn(tokens, images=()):
        generated = answer(engine, tokens, 5, images=images)
        whole = tokens + generated
        found = logits(engine, whole[:-1], images)
        expected = reference_logits(reference, whole[:-1], images)
        assert (found - expected).norm() < loss * expected.norm()
        # Decoding chose what the same engine prefers when it reads the text in chunks.
        chosen = found[-5:].gather(1, torch.tensor(generated)[:, None])
        assert (found[-5:].amax(1, keepdim=True) - chosen).max() <= 0.3 * loss * found.std()
        return whole

    turn(prompt(1))
    tokens, images = prompt(230), ()
    if engine.plan.vision:  # The image lies across the edge of a chunk.
        tokens, images = illustrated(cell["family"], 80, (10, 14), 110)
    turn(turn(tokens, images) + prompt(9), images)
