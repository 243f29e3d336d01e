"""`xrun bench` from its arguments to its output, on a tiny model."""

import json
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.tiny import CORPUS
from xrun.bench.dataset import BUILT_IN
from xrun.cli.main import main
from xrun.engine.engine import Engine
from xrun.errors import RunError

RANDOM = ("--dataset", "random", "--input-len", 12, "--output-len", 5)
PROMPTS = ["Why is the sky blue?", "One, two, three, four,", "The quick brown fox jumps over"]


@pytest.fixture
def bench(tiny, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, model=None, backend="torch"):
        model = model or tiny("llama")
        capsys.readouterr()
        code = main(["bench", "-m", str(model), "--backend", backend, *map(str, arguments)])
        return code, *capsys.readouterr()

    return run


def write_conversations(path, prompts, reply):
    entries = [{"conversations": [{"value": prompt}, {"value": reply}]} for prompt in prompts]
    path.write_text(json.dumps(entries))
    return path


@pytest.mark.parametrize("backend", ["torch", "sycl"])
def test_sharegpt_generates_what_transformers_does(bench, tiny, tmp_path, backend):
    reply = "The air scatters short waves more strongly."
    data = write_conversations(tmp_path / "data.json", PROMPTS, reply)
    options = ("--num-prompts", 3, "--max-concurrency", 2, "--ignore-eos", "--save-detailed")
    code, out, _ = bench("--dataset-path", data, "--json", *options, backend=backend)

    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"))
    model = AutoModelForCausalLM.from_pretrained(tiny("llama"))
    length = len(tokenizer.encode(reply))
    expected = []
    for ids in map(tokenizer.encode, PROMPTS):
        for _ in range(length):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        expected.append((len(ids) - length, tokenizer.decode(ids[-length:])))

    result = json.loads(out)
    assert code == 0
    pairs = zip(result["input_lens"], result["generated_texts"], strict=True)
    assert sorted(pairs) == sorted(expected)
    assert result["total_output_tokens"] == 3 * length
    assert result["dataset"] == "sharegpt (data.json)"
    assert result["max_model_len"] == max(result["input_lens"]) + length
    assert [wait > 0 for wait in result["slot_waits"]] == [False, False, True]
    (saved,) = tmp_path.glob("xrun-*.json")
    assert json.loads(saved.read_text()) == result


def test_only_emitted_tokens_count(bench, tiny):
    model = tiny("llama", eos_token_id=list(range(515)))  # every token ends the answer
    options = ("--dataset-path", BUILT_IN, "--num-prompts", 2, "--output-len", 6, "--json")
    stopped = json.loads(bench(*options, model=model)[1])
    ignored = json.loads(bench(*options, "--ignore-eos", model=model)[1])
    assert (stopped["total_output_tokens"], ignored["total_output_tokens"]) == (2, 2 * 6)


def test_repeated_prompts_are_reused_only_on_request(bench, tmp_path):
    data = write_conversations(tmp_path / "data.json", PROMPTS[:1], "The air scatters short waves.")
    options = ("--dataset-path", data, "--num-prompts", 3, "--max-concurrency", 1, "--json")
    assert json.loads(bench(*options)[1])["total_cached_tokens"] == 0
    reused = json.loads(bench(*options, "--enable-prefix-caching")[1])
    assert reused["total_cached_tokens"] == 2 * (reused["total_input_tokens"] // 3 - 1)
    assert "spec_decode_acceptance_rate" not in reused


def test_the_net_gain_runs_one_load_on_one_engine_at_a_time(bench, trained, tmp_path, monkeypatch):
    build, runners, drafts = Engine.__init__, [], []

    def build_alone(engine, plan, *arguments):
        assert not any(runner() for runner in runners)
        build(engine, plan, *arguments)
        runners.append(weakref.ref(engine.runner))
        drafts.append(plan.drafts)

    monkeypatch.setattr(Engine, "__init__", build_alone)
    data = write_conversations(tmp_path / "data.json", [CORPUS[:35]], "unused")
    options = ("--dataset-path", data, "--num-prompts", 1, "--output-len", 24, "--ignore-eos")
    code, out, _ = bench(*options, "--mtp", 2, "--net-gain", "--save-result", model=trained.folder)
    result = json.loads(next(tmp_path.glob("xrun-*.json")).read_text())
    plain = result["without_drafts"]
    assert (code, drafts) == (0, [2, 0])
    assert 0 < result["spec_decode_acceptance_rate"] < 100
    assert result["total_output_tokens"] == plain["total_output_tokens"] == 24
    assert result["net_gain"] == pytest.approx(plain["duration"] / result["duration"])
    assert "Accepted at position 2" in out
    assert f"{result['decode_gain']:.2f}" in out.splitlines()[-1]


def test_runs_append_to_one_file_and_print_a_table(bench, tmp_path):
    for count in (1, 3):
        options = ("--num-prompts", count, "--request-rate", 200, "--append-result", "--quiet")
        code, out, err = bench(*RANDOM, *options)
        assert (code, err) == (0, "")
        assert ["Output", "tokens", str(5 * count)] in map(str.split, out.splitlines())
    (saved,) = tmp_path.iterdir()
    results = list(map(json.loads, saved.read_text().splitlines()))
    assert [result["total_input_tokens"] for result in results] == [12, 3 * 12]
    assert all(result["format_version"] and "ttfts" not in result for result in results)


@pytest.mark.parametrize(
    ("error", "status", "exit_code"),
    [(KeyboardInterrupt(), "interrupted", 130), (RunError("The device is lost."), "failed", 4)],
)
def test_finished_requests_are_kept(bench, tmp_path, monkeypatch, error, status, exit_code):
    add, measured = Engine.accept, []

    def add_until_the_third(engine, request):
        if len(request.prompt) == 12:
            measured.append(request)
        if len(measured) == 3:
            raise error
        return add(engine, request)

    monkeypatch.setattr(Engine, "accept", add_until_the_third)
    options = ("--num-prompts", 5, "--max-concurrency", 1, "--result-filename", "kept.json")
    code, out, _ = bench(*RANDOM, *options, "--save-detailed")
    result = json.loads((tmp_path / "kept.json").read_text())
    assert code == exit_code
    assert status in out
    assert (result["status"], result["completed"], result["failed"]) == (status, 2, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dataset", "sonnet"], "sharegpt, random"),
        (["--num-prompts", 0], "--num-prompts"),
        (["--request-rate", "nan"], "--request-rate"),
        ([*RANDOM, "--net-gain"], "this has none"),
        (["--input-len", 5], "--dataset random"),
        (["--dataset-path", "absent.json"], "absent.json"),
        ([*RANDOM, "--result-filename", "absent/result.json"], "Cannot write"),
        ([*RANDOM, "--max-model-len", 16], "needs 17 tokens"),
        (["--dataset", "random", "--input-len", 5000], "Lower --input-len"),
    ],
)
def test_bad_options_are_refused_before_loading(bench, monkeypatch, arguments, message):
    monkeypatch.setattr(Engine, "__init__", lambda *_: pytest.fail("weights were loaded"))
    code, out, err = bench(*arguments)
    assert (code, out) == (2, "")
    assert message in err
