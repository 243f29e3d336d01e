"""A spoiled config or header gives a plan or a clear refusal, and nothing else."""

import copy
import json
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plan.forged import BYTES, forge
from xrun.errors import ModelError, UsageError

KINDS = [
    ("llama3", "awq"),
    ("yarn", "compressed"),
    ("qwen3", "gptq"),
    ("qwen3_moe", "fp8"),
    ("qwen3_5_moe", "fused"),
    ("qwen3_5_nested", None),
    *((family, None) for family in ("smollm3", "granitemoe", "mixtral", "qwen3_next")),
]
ABSENT = object()
ODD = [
    *(ABSENT, None, True, 0, -1, 1, 3, 10**8, 2**31 - 1, 10**400, 0.5, 1e308, math.nan, math.inf),
    *("", "x\ny\nz", [], [None], [0, 0], [[]], {}, {"x": None}),
]
SIZES = [0, 1, 2, 33, 64, 128, 2**24]
# Keys that transformers acts on, though no tiny config has them.
UNWRITTEN = [
    *("num_labels", "id2label", "sliding_window", "rope_scaling", "rope_theta", "text_config"),
    *("partial_rotary_factor", "full_attention_interval", "per_layer_config", "torch_dtype"),
]
UNWRITTEN_ROTARY = ["attention_factor", "beta_fast", "mscale", "partial_rotary_factor", "factor"]


@pytest.fixture(scope="module")
def forged(tiny):
    return {family: forge(tiny(family), format) for family, format in KINDS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("forged")


def paths(value, path=()):
    if isinstance(value, dict):
        unwritten = UNWRITTEN * ("vocab_size" in value) + UNWRITTEN_ROTARY * ("rope_type" in value)
        for key in dict.fromkeys([*value, *unwritten]):
            yield (*path, key)
            yield from paths(value.get(key), (*path, key))
    elif isinstance(value, list) and value:
        yield (*path, 0)


def put(tree, path, value):
    *parents, last = path
    for key in parents:
        tree = tree[key]
    tree[last] = copy.deepcopy(value)
    if value is ABSENT:
        del tree[last]


def plan_or_refusal(checkpoint, folder):
    try:
        return checkpoint.plan(folder)
    except (ModelError, UsageError) as error:
        refusal = str(error)
    assert len(refusal.splitlines()) <= 2
    assert len(refusal) < 1000
    return refusal


@pytest.mark.parametrize("family", dict(KINDS))
def test_the_unspoiled_ones_have_a_plan(forged, folder, family):
    assert forged[family].plan(folder).vocab_size == 515


@settings(max_examples=80)
@given(st.data())
def test_a_spoiled_config(forged, folder, data):
    checkpoint = copy.deepcopy(forged[data.draw(st.sampled_from(list(forged)))])
    path = data.draw(st.sampled_from(list(paths(checkpoint.config))))
    put(checkpoint.config, path, data.draw(st.sampled_from(ODD)))
    plan_or_refusal(checkpoint, folder)


@settings(max_examples=30)
@given(st.data())
def test_spoiled_quantization_metadata(forged, folder, data):
    checkpoint = copy.deepcopy(forged[data.draw(st.sampled_from(list(forged)[:4]))])
    metadata = checkpoint.config["quantization_config"]
    for _ in range(2):
        path = data.draw(st.sampled_from(list(paths(metadata))))
        put(metadata, path, data.draw(st.sampled_from(ODD)))
    plan_or_refusal(checkpoint, folder)


@settings(max_examples=80)
@given(st.data())
def test_a_spoiled_header(forged, folder, data):
    checkpoint = copy.deepcopy(forged[data.draw(st.sampled_from(list(forged)))])
    name = data.draw(st.sampled_from([x for x in checkpoint.tensors if not re.search("[1-9]", x)]))
    dtype, shape = checkpoint.tensors[name]
    size = st.sampled_from([*shape, *SIZES])
    checkpoint.tensors[name] = (
        data.draw(st.just(dtype) | st.sampled_from(list(BYTES))),
        data.draw(st.lists(size, max_size=3).filter(lambda sizes: math.prod(sizes) < 2**34)),
    )
    fields = st.sampled_from(["dtype", "shape", "data_offsets"])
    checkpoint.entries[name] = data.draw(
        st.dictionaries(fields, st.sampled_from(ODD[1:]), max_size=1)
    )
    plan_or_refusal(checkpoint, folder)


@pytest.mark.parametrize(
    ("family", "key", "value", "phrase"),
    [
        ("qwen3", "num_hidden_layers", 2**31 - 1, "num_hidden_layers is more than"),
        ("llama3", "hidden_size", 10**8, "heads of 25,000,000 channels"),
        ("qwen3_5_nested", "text_config.head_dim", 2**31 - 1, "heads of"),
        ("qwen3_5_moe", "rope_parameters.partial_rotary_factor", 10**8, "from 0 to 1"),
        ("yarn", "rope_parameters.attention_factor", [], "attention_factor is []"),
        ("yarn", "rope_parameters.attention_factor", math.nan, "attention_factor is nan"),
        ("yarn", "rope_parameters.factor", 1e308, "factor is 1e+308"),
        ("yarn", "rope_parameters.factor", 10**8, "stretches the context"),
        ("llama3", "quantization_config.version", "x\ny", r"AWQ x\ny"),
        ("llama3", "anything", json.loads("[" * 60 + "]" * 60), "more than 50 levels"),
    ],
)
def test_configs_that_once_crashed_or_hung(forged, folder, family, key, value, phrase):
    checkpoint = copy.deepcopy(forged[family])
    put(checkpoint.config, key.split("."), value)
    assert phrase in plan_or_refusal(checkpoint, folder)


def test_a_count_of_labels_costs_nothing(forged, folder):
    checkpoint = copy.deepcopy(forged["qwen3_5_nested"])
    checkpoint.config["num_labels"] = checkpoint.config["text_config"]["num_labels"] = 10**12
    assert checkpoint.plan(folder) == forged["qwen3_5_nested"].plan(folder)


@pytest.mark.parametrize(
    ("name", "shape", "phrase"),
    [
        ("model.layers.0.mlp.experts.gate_up_proj", [6, 0, 128], "does not fit 6 experts"),
        ("a\nb\x1b[2J", [1], r"a tensor named 'a\nb\x1b[2J'"),
    ],
)
def test_headers_that_once_crashed_or_garbled_the_error(forged, folder, name, shape, phrase):
    checkpoint = copy.deepcopy(forged["qwen3_5_moe"])
    checkpoint.tensors[name] = "F32", shape
    assert phrase in plan_or_refusal(checkpoint, folder)


@pytest.mark.parametrize(("size", "phrase"), [(9, "not valid JSON"), (2**33, "far too large")])
def test_a_damaged_file_of_quantization_settings_is_not_passed_over(forged, tmp_path, size, phrase):
    checkpoint = copy.deepcopy(forged["qwen3"])
    with (tmp_path / "quantize_config.json").open("w") as file:
        json.dump(checkpoint.config.pop("quantization_config"), file)
        file.truncate(size)
    assert phrase in plan_or_refusal(checkpoint, tmp_path)
