"""Every combination of types runs a short prompt, a long one, decoding and a second turn.

CI covers every pair of values, and `make test-full` the whole product of the first four axes. The
families with windows or streams meet each kind of weights in CI, and every other value in full.
"""

import functools
import itertools
import random

import pytest
import torch

from tests.checkpoint.gguf.writer import write_dequantized, write_gguf
from tests.support import exports
from tests.support.drive import answer, illustrated, logits, prompt
from tests.support.held_weights import watching_loads, with_held_weights
from tests.support.oracle import reference_logits
from tests.support.training import stored_as

CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# The logits' error, as a share of their norm, for each type of cache. The oracle rounds K and V
# too, so what remains is a close call that falls the other way: up to 2e-6, 2e-4, 2e-3 and 3e-3
# were measured. Another CPU makes other close calls.
BOUNDS = {"float32": 2e-5, "16 bits": 2e-3, "fp8": 0.012, "fp8_e5m2": 0.02}
# Unless the dtype is float32, integer matmuls round their input to 8 bits, and the oracle does not.
# In the head alone, which is INT8 beside FP8 layers, that measures 0.0064.
HEAD_BOUND = 0.008
# In the layers it also changes how K and V round: 0.038, 0.082 and 0.12. A tower that runs in
# bfloat16, as it does on some CPUs, has the same effect.
ROUNDED_BOUNDS = {"16 bits": 0.05, "fp8": 0.11, "fp8_e5m2": 0.16}
# The last expert chosen counts for little here, so a router's close call is no great loss.
SMALL_MOE = {"num_attention_heads": 4, "moe_intermediate_size": 192, "num_experts_per_tok": 5}
MANY_CHOSEN = {
    "qwen3_moe": SMALL_MOE,
    "gemma4_moe": {"top_k_experts": 5},
    "gpt_oss": {"num_experts_per_tok": 5},
    "qwen4_moe": {"num_experts_per_tok": 5, "indexer_budget": 200},  # The same goes for its keys.
}

TYPES = {
    "stored": ["bfloat16", "float16", "float32"],
    "dtype": ["auto", "bfloat16", "float16", "float32"],
    "weights": ["float", "int8", "int4", "fp8", "auto_round", "fp8 blocks", "gguf"],
    "cache": ["auto", *CACHES],
}
FEATURES = {
    "family": ["qwen3", "llama", "hybrid", "qwen3_moe", "hunyuan_vl"],
    "images": ["text", "images"],
    "ranks": ["1 rank", "2 ranks", "2 ranks by expert"],
    "eager": [False, True],
    "drafts": [0, 2],  # from the hybrid's MTP head, and by ngram for the others
}
FURTHER = ["gemma3", "gemma4", "gemma4_moe", "gpt_oss", "qwen4_moe"]


def exists(cell):
    if cell["family"].startswith("gemma") and dtype_of(cell) == torch.float16:
        return False  # It is refused.
    if (cell["family"], cell["weights"]) == ("qwen4_moe", "gguf"):
        return False
    if cell["weights"] == "gguf":
        return cell["images"] == "text"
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


def further_families():
    cells = list(covering_pairs(TYPES | FEATURES | {"family": FURTHER, "images": ["text"]}))
    turns = dict(zip(TYPES["weights"], itertools.cycle(FURTHER), strict=False))
    usual = {x["weights"]: x for x in cells if turns[x["weights"]] == x["family"]}.values()
    return named(usual) + named((x for x in cells if x not in usual), pytest.mark.full)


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
        "gguf": lambda source, folder: (
            path := write_gguf(source, folder.with_suffix(".gguf"), ("Q4_K", "Q6_K")),
            write_dequantized(source, path, folder),
        ),
    }
    made = {}

    @functools.cache
    def hybrid(dtype):
        return stored_as(trained.folder, tmp_path_factory.mktemp("stored") / "hybrid", dtype)

    def get(family, stored, weights):
        dtype = getattr(torch, stored)
        sizes = MANY_CHOSEN.get(family, {})
        source = hybrid(dtype) if family == "hybrid" else tiny(family, dtype=dtype, **sizes)
        if weights not in exporters:
            return source, source
        if (key := (source, weights)) not in made:
            made[key] = exporters[weights](source, tmp_path_factory.mktemp("export") / "out")
        return made[key]

    return get


def dtype_of(cell):
    if (cell["weights"], cell["dtype"]) == ("gguf", "auto"):
        return torch.bfloat16
    return getattr(torch, cell["stored" if cell["dtype"] == "auto" else "dtype"])


@pytest.fixture
def start(checkpoint, on_ranks, tmp_path):
    """A cell's engine, and transformers' logits with the same weights and type of cache."""

    def get(cell):
        folder, reference = checkpoint(cell["family"], cell["stored"], cell["weights"])
        at_load = folder == reference and cell["weights"] != "float"
        with watching_loads() as packings:
            engine = on_ranks(
                folder,
                int(cell["ranks"][0]),
                enable_expert_parallel=cell["ranks"].endswith("expert"),
                dtype=cell["dtype"],
                quantization=cell["weights"] if at_load else "auto",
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
        held = with_held_weights(reference, packings, tmp_path / "held")
        cache = CACHES.get(cell["cache"], dtype_of(cell))
        return engine, functools.partial(reference_logits, held, cache=cache)

    return get


def bound_for(cell, plan):
    exact = dtype_of(cell) == torch.float32
    cache = cell["cache"] if cell["cache"] in CACHES else "float32" if exact else "16 bits"
    rounded = cell["weights"] if cell["dtype"] != "float32" else None
    integers = rounded in ("int8", "int4", "auto_round", "gguf")
    if integers or (plan.vision and plan.tower_dtype != "float32"):
        return ROUNDED_BOUNDS.get(cache, ROUNDED_BOUNDS["16 bits"])
    return BOUNDS[cache] + HEAD_BOUND * (rounded == "fp8")


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    "cell",
    named(covering_pairs(TYPES | FEATURES))
    + further_families()
    + named(whole_product(), pytest.mark.full),
)
def test_cell(start, cell):
    engine, oracle = start(cell)
    bound = bound_for(cell, engine.plan)

    def turn(tokens, images=()):
        generated = answer(engine, tokens, 5, images=images)
        whole = tokens + generated
        found = logits(engine, whole[:-1], images)
        assert error(found, oracle(whole[:-1], images)) < bound
        # Decoding chose what the same engine prefers when it reads the text in chunks.
        chosen = found[-5:].gather(1, torch.tensor(generated)[:, None])
        assert (found[-5:].amax(1, keepdim=True) - chosen).max() <= bound * found.std()
        return whole

    turn(prompt(1))
    tokens, images = prompt(230), ()
    if engine.plan.vision:  # The image lies across the edge of a chunk.
        tokens, images = illustrated(cell["family"], 80, (10, 14), 110)
    turn(turn(tokens, images) + prompt(9), images)


@pytest.mark.parametrize(
    ("weights", "cache", "factor"), [("int4", "fp8_e5m2", 1.25), ("fp8", "fp8", 1.03)]
)
def test_a_wrong_scale_in_one_matrix_is_noticed(start, weights, cache, factor):
    """The first case has the loosest bound of all."""
    cell = {axis: values[0] for axis, values in (TYPES | FEATURES).items()}
    cell |= {"family": "llama", "weights": weights, "cache": cache}
    (engine, oracle), tokens = start(cell), prompt(90)
    expected, bound = oracle(tokens), bound_for(cell, engine.plan)
    assert error(logits(engine, tokens), expected) < bound
    engine.runner.program.model.layers[0].feed_forward.down.matrices[0].weight.scales.mul_(factor)
    assert error(logits(engine, tokens), expected) > bound
