"""The chunked delta rule, through the emulated matrix units, where its form could go wrong."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.support.drive import finish, prompt, request, start, tokens_of
from tests.support.oracle import reference_tokens
from xrun.kernels import ops
from xrun.kernels.config import EMULATED_XE2, XE, XE2
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.variants import choose
from xrun.kernels.selfcheck.case_builder import CaseBuilder
from xrun.kernels.selfcheck.comparison import check

CPU = torch.device("cpu")
RAGGED = ((5, 3), (0, 16), (9, 1), (7, 0), (3, 33), (30, 19))


@cache
def backend():
    return SyclBackend(open_queue(CPU), EMULATED_XE2, Workspace(CPU))


def case(build, ranges=RAGGED, places=2, dtype="float16"):
    return ops.Delta.case(build, key_size=32, size=32, ranges=ranges, places=places, dtype=dtype)


def strong_decay(op):
    op.a_log.copy_(torch.tensor([0.0, 2, 4, 8, 16, 30]))


def one_key_for_ever(op):
    """Nothing decays, and every row overwrites the last: the triangle is as full as it can be."""
    op.mixed[:, 64:128] = 32**-0.5
    op.a_log.fill_(-30)
    op.b.fill_(20)


def beyond_float16(op):
    op.mixed[:, 128:] *= 2e5
    op.states.mul_(1e5)


def unused_states_are_nan(op):
    for slot, length, _ in op.spans:
        if not length:
            op.states[slot] = torch.nan


def as_it_is(op):
    pass


@pytest.mark.parametrize("places", [0, 3])
@pytest.mark.parametrize(
    "change", [as_it_is, strong_decay, one_key_for_ever, beyond_float16, unused_states_are_nan]
)
def test_a_ragged_step_equals_the_reference(change, places):
    def changed(build):
        change(op := case(build, places=places))
        assert backend().choose(op).variant.name == "chunked"
        return op

    assert check(changed, backend()) is None


def test_rounding_does_not_build_up_over_a_long_prompt():
    assert check(lambda build: case(build, ((1, 1), (0, 600))), backend()) is None


def test_rows_that_decode_are_not_rounded():
    exact, ours = (case(CaseBuilder(CPU), places=3) for _ in range(2))
    exact.reference()
    backend().run(ours)
    backend().wait()
    torch.testing.assert_close(ours.out.values[:3], exact.out.values[:3], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours.states[-1], exact.states[-1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kept", [0, 1, 9, 16])
def test_kept_drafts_leave_what_a_prompt_of_the_same_rows_does(kept):
    def read(op, start, first, count, **changes):
        table = torch.tensor([[0, start, count, first]], dtype=torch.int32)
        backend().run(replace(op, spans=replace(op.spans, table=table), **changes))
        backend().wait()

    whole, drafted = (case(CaseBuilder(CPU), ((0, 18),), 16, "float32") for _ in range(2))
    read(whole, 0, 0, 1 + kept)
    read(drafted, 0, 0, 17, prompts=None)
    for op in (whole, drafted):
        read(op, 1 + kept, 17, 1)
    torch.testing.assert_close(drafted.states, whole.states)
    torch.testing.assert_close(drafted.out.values[17], whole.out.values[17])


def test_only_long_prompts_in_16_bits_on_matrix_units_go_in_chunks():
    op = case(CaseBuilder(CPU))
    short = replace(op, prompts=op.prompts._replace(widest=15))
    assert choose(op, XE2).variant.name == "chunked"
    assert choose(op, XE).variant.name == "plain"
    for other in (short, replace(op, dtype="float32"), replace(op, prompts=None)):
        assert choose(other, XE2).variant.name == "plain"


def test_a_model_keeps_its_tokens_when_prompts_join_one_that_drafts(tiny, monkeypatch):
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    folder, usual, chunked = tiny("qwen3_5", vocab_size=40, **sizes), SyclBackend.choose, set()

    def emulating(self, op):
        if isinstance(op, ops.Delta):
            choice = choose(replace(op, dtype="float16"), EMULATED_XE2)
            if choice.variant.name == "chunked":
                chunked.add(op.prompts.spans)
                return choice
        return usual(self, op)

    monkeypatch.setattr(SyclBackend, "choose", emulating)
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    engine = start(folder, backend="sycl", max_num_batched_tokens=128, speculative_config=drafts)
    prompts = [prompt(length, vocabulary=40) for length in (30, 70, 2, 21)]
    numbers = [engine.add(request(prompts[0], 12))]
    early = engine.step()
    numbers += [engine.add(request(each, 12)) for each in prompts[1:]]
    updates = finish(engine)
    updates[numbers[0]][:0] = early
    for number, tokens in zip(numbers, prompts, strict=True):
        assert tokens_of(updates[number]) == reference_tokens(folder, tokens, 12)
    assert range(1, 4) in chunked


def test_decoding_writes_the_state_once_in_four_steps_with_three_deferred():
    def decode(deferred):
        op, states, outputs = case(CaseBuilder(CPU), ((0, 9),), 16, "float32"), [], []
        for position in range(9):
            table = torch.tensor([[0, position, 1, position]], dtype=torch.int32)
            spans = replace(op.spans, table=table)
            backend().run(replace(op, spans=spans, prompts=None, deferred=deferred))
            backend().wait()
            states.append(op.states.clone())
            outputs.append(op.out.values[position].clone())
        return states, outputs

    (eager_states, expected), (states, outputs) = decode(0), decode(3)
    assert [at for at in range(1, 9) if not states[at].equal(states[at - 1])] == [4, 8]
    assert states[8].equal(eager_states[8])
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
