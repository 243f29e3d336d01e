"""An answer holds log-probabilities as numbers, and gives them as the documented lists."""

import copy
import dataclasses
import json
import pickle
import tracemalloc

from xrun.answer.answer import Answer, Prepared
from xrun.answer.vocabulary import Vocabulary
from xrun.engine.request import Logprobs, Request, Update


def scored(tokenizer, vocabulary, prompt, top):
    request = Request(prompt=tuple(prompt), logprobs=len(top), prompt_logprobs=len(top))
    answer = Answer(Prepared(request=request, tokenizer=tokenizer, vocabulary=vocabulary), id)
    rows = tuple(Logprobs(-0.1 * at, top) for at in range(1, len(prompt)))
    answer.take(Update(0, prefilled=2, prompt_logprobs=rows[:2]))
    last = {"tokens": (prompt[0],), "logprobs": (Logprobs(-0.7, top),), "finish": "length"}
    answer.take(Update(0, prefilled=len(prompt) - 2, prompt_logprobs=rows[2:], **last))
    return answer.completion


def entry(letter, logprob):
    return {"token": letter, "logprob": logprob, "bytes": [ord(letter)]}


def test_the_fields_read_as_plain_lists(byte_level):
    w, x, y, z = (byte_level.token_id(letter) for letter in "wxyz")
    vocabulary = Vocabulary(byte_level, 512, frozenset())
    done = scored(byte_level, vocabulary, [w, x, y, z], ((z, -0.3), (w, float("-inf"))))
    top = {"top_logprobs": [entry("z", -0.3), entry("w", -9999.0)]}
    prompt = [entry("w", None) | {"top_logprobs": []}]
    prompt += [entry(letter, -0.1 * at) | top for at, letter in enumerate("xyz", 1)]
    lazy = done.entries("prompt_logprobs")
    assert (list(lazy), lazy[-1], lazy[1:3]) == (prompt, prompt[-1], prompt[1:3])
    for each in (pickle.loads(pickle.dumps(done)), copy.deepcopy(done), dataclasses.replace(done)):
        assert each == done
    assert json.loads(json.dumps(done.prompt_logprobs)) == prompt
    assert dataclasses.asdict(done)["logprobs"] == [entry("w", -0.7) | top]
    assert done.logprobs is done.logprobs


def test_memory_is_near_the_size_of_the_numbers(byte_level):
    vocabulary = Vocabulary(byte_level, 512, frozenset()).ready()
    top = tuple((token, -1.0 * token) for token in range(20))
    tracemalloc.start()
    done = scored(byte_level, vocabulary, [70] * 300, top)
    assert sum(len(each["top_logprobs"]) for each in done.entries("prompt_logprobs")) == 299 * 20
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 300 * 21 * 24  # A token id and a double are 12 bytes.
