"""Log-probabilities of a row of logits. It uses numpy, which wakes no torch threads."""

import math

import numpy as np
from numpy.typing import NDArray

from xrun.engine.request import Logprobs

Logits = NDArray[np.float32]  # [vocabulary]


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    return shifted - np.float32(math.log(np.exp(shifted).sum(dtype=np.float64)))


def logprobs_of(logits: Logits, token: int, count: int) -> Logprobs:
    values = log_softmax(logits)
    count = min(count, len(values))
    best = np.argpartition(-values, count - 1)[:count].tolist()
    best.sort(key=lambda each: (-values[each], each))
    return Logprobs(float(values[token]), tuple((each, float(values[each])) for each in best))
