"""Gemma 4: Gemma 3 with a gain for each layer, and normed values. By its size, also keys as
values, caches that later layers share, experts beside the MLP, and an embedding for each layer."""

from dataclasses import replace

from torch import Tensor

from xrun.kernels.layouts.operand import Operand
from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.families import gemma3
from xrun.models.layers.attention import Attention
from xrun.models.layers.basic import MLP, ResidualUpdate, RMSNorm
from xrun.models.layers.block import Block, Sublayers
from xrun.models.layers.moe import Experts
from xrun.models.layers.per_layer_embedding import LayerInput, PerLayerEmbedding
from xrun.models.step import Step
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    kinds = gemma3.by_layer(config, loader, scale=1.0, normed_values=True)
    frame, sources = gemma3.frame(config, loader), dict[int | None, Attention]()
    first_sharing = config.layers - config.get("num_kv_shared_layers", 0)

    def parts(number: int, name: str) -> Sublayers:
        (own, spec), window = kinds[number], config.window_of(number)
        spec = replace(spec, keys_as_values=not window and config.get("attention_k_eq_v", False))
        if (shares := number >= first_sharing) and window not in sources:
            raise config.invalid(f"no earlier layer has a cache for layer {number} to share")
        source = sources[window] if shares else None
        attention = Attention(own, loader, f"{name}.self_attn", spec, window, source)
        sources[window] = source or attention
        wide = shares and config.get("use_double_wide_mlp", False)
        width = config.size("intermediate_size") * (1 + wide)
        return attention, MLP(config, loader, f"{name}.mlp", width=width)

    model = Decoder(config, loader, parts, block=Gemma4Block, **frame)
    if config.get("hidden_size_per_layer_input"):
        model.prelude = PerLayerEmbedding(config, loader, frame["name"])
    if first_sharing < config.layers:  # Releases hold these for the layers that share, too.
        loader.ignore(r".*\.self_attn\.[kv]_(proj|norm)\..*")
    return model


class Gemma4Block(Block):
    def __init__(self, config: Config, loader: Loader, name: str, parts: Sublayers) -> None:
        super().__init__(config, loader, name, parts, sandwich=True)
        self.gain = loader.vector(f"{name}.layer_scalar", 1)
        self.layer_input = None
        if config.get("enable_moe_block"):
            gains = f"{name}.router.per_expert_scale"
            self.experts = Experts(
                config, loader, name, choices_key="top_k_experts", router="router.proj", gains=gains
            )
            self.router_norm = RMSNorm(
                config, loader, f"{name}.router", config.hidden**-0.5, "scale"
            )
            self.before_experts, self.after_mlp, self.after_experts = (
                RMSNorm(config, loader, f"{name}.{when}_feedforward_layernorm_{number}")
                for when, number in (("pre", 2), ("post", 1), ("post", 2))
            )
            loader.weigh(self.experts.inputs, self.before_experts.weight)
        if config.get("hidden_size_per_layer_input"):
            self.layer_input = LayerInput(config, loader, name)

    def _finish(self, step: Step, residual: Tensor, share: Tensor) -> ResidualUpdate:
        update = super()._finish(step, residual, share)
        if self.experts and self.after_feed_forward:
            both = Operand(step.workspace.take("both", *residual.shape))
            self.after_mlp(step, update.values, None, both)
            steering = Operand(step.workspace.take("steering", *residual.shape))
            self.router_norm(step, residual, None, steering)
            routed = self.experts(step, self.before_experts(step, residual, None), steering)
            routed_update = ResidualUpdate(step.summed(routed), self.after_experts.weight)
            update = ResidualUpdate(
                self.after_feed_forward(step, both.values, routed_update, steering).values
            )
        if self.layer_input:
            update = self.layer_input(step, residual, update)
        return update._replace(gain=self.gain)
