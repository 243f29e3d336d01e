"""Qwen2 and Qwen2.5, whose q, k and v projections have biases."""

from xrun.models.decoder import Decoder
from xrun.models.layers.attention import AttentionSpec


class Qwen2Decoder(Decoder):
    attention = AttentionSpec(qkv_bias=True, out_bias=False)
    sliding_windows = True
