"""Random answers to a schema, byte by byte through llguidance's masks."""

import json
import random

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from xrun.answer.grammar.schema import check_schema, to_grammar

BYTES = LLTokenizer("byte")
# Without a pull towards the marks that close, few walks would end.
WEIGHTS = np.ones(256)
WEIGHTS[128:] = 0.1
WEIGHTS[list(b'"')] = 20
WEIGHTS[list(b"]},.@")] = 4


def matcher_for(schema):
    check_schema(schema)
    return LLMatcher(BYTES, to_grammar(schema), log_level=0)


def walks(schema, count):
    start, chance = matcher_for(schema), random.Random(0)
    for _ in range(count):
        matcher, text = start.deep_copy(), bytearray()
        while not matcher.is_stopped() and not (matcher.is_accepting() and chance.random() < 0.3):
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)[:32]
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            assert len(text) < 20_000, text[:200]
            text.append(chance.choices(allowed, WEIGHTS[allowed])[0])
            assert matcher.consume_token(text[-1]), matcher.get_error()
        assert matcher.is_accepting(), matcher.get_error()
        yield text.decode()


def allows(start, value):
    matcher, text = start.deep_copy(), json.dumps(value, ensure_ascii=False)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()
