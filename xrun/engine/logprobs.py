"""Log-probabilities of a row of logits. It uses numpy, which wakes no torch threads."""

import numpy as np
from numpy.typing import NDArray

from xrun.engine.request import Logprobs


def logprobs_of(logits: NDArray[np.float32], token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    values = shifted - np.log(np.exp(shifted).sum(dtype=np.float64))
    count = min(count, len(values))
    best = np.argpartition(-values, count - 1)[:count].tolist()
    best.sort(key=lambda each: (-values[each], each))
    return Logprobs(float(values[token]), tuple((each, float(values[each])) for each in best))
