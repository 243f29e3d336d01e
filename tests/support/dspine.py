"""A tiny DSpine drafter, and its drafts.

The layers are those of the dflash package. The bridge and the refinement follow the equations of
the makers' MLX port (Tencent/DSpine), in float32.
"""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.support.drafters import MASK, _features, dflash_for
from tests.support.oracle import reference_model

CODE, RANK, TOP, EPS, LAYERS = 64, 32, 4, 1e-6, 2
SETTINGS = {
    "target_layer_ids": [2, 0],
    "mask_token_id": MASK,
    "draft_block_causal": True,
    "selected_prefix_terminal": False,
    "selected_prefix_decode_mode": "serial",
    "selected_prefix_feature_writes": True,
    "selected_prefix_feature_write_mode": "independent",
    "selected_prefix_feature_layers": [1, 2],
    "selected_prefix_code_bridge": {"code_size": CODE, "rank": RANK, "eps": EPS},
    "selected_prefix_last_write_refine": {"kind": "exact_sender", "version": 1, "head_topk": TOP},
}


class DSpine:
    def __init__(self, target_folder):
        self.target = reference_model(target_folder)
        self.layers = dflash_for(self.target, dflash_config=SETTINGS)
        width, generator = self.layers.config.hidden_size, torch.Generator().manual_seed(1)
        shapes = {f"{x}.weight": (RANK, CODE) for x in ("gate", "predecessor_gate", "prev")}
        shapes |= {
            "gate.bias": (RANK,),
            "read_weight": (CODE, width),
            "early_read_weights": (LAYERS - 1, CODE, width),
            "feature_write_weights": (LAYERS, width, RANK),
            "codebook": (self.layers.config.vocab_size, CODE),
        }
        self.bridge = {
            name: 1.5 * torch.randn(shape, generator=generator) / shape[-1] ** 0.5
            for name, shape in shapes.items()
        }

    def save(self, folder, **changes):
        self.layers.save_pretrained(folder)
        bridge = self.bridge | {"out.weight": torch.zeros(CODE, RANK)}
        bridge["independent_write_version"] = torch.tensor(1)
        tensors = {f"selected_prefix_bridge.{name}": x for name, x in bridge.items()}
        tensors["last_write_refine_version"] = torch.tensor(1)
        save_file(self.layers.state_dict() | tensors, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config["dflash_config"] |= changes
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def write(self, number, raw, own_code, earlier_code):
        bridge = self.bridge
        gate = F.linear(own_code, bridge["gate.weight"], bridge["gate.bias"])
        gate = (gate + F.linear(earlier_code, bridge["predecessor_gate.weight"])).sigmoid()
        message = gate * F.linear(earlier_code, bridge["prev.weight"])
        size = raw.square().mean(-1, keepdim=True).sqrt()
        return raw + size * F.linear(message, bridge["feature_write_weights"][number])

    def code_of(self, token):
        return CODE**0.5 * self.bridge["codebook"][token]

    @torch.no_grad()
    def drafts(self, tokens, block):
        """The greedy drafts after these tokens, and those that the first logits alone give."""
        reads, last = [*self.bridge["early_read_weights"], self.bridge["read_weight"]], {}

        def bridge(layer, inputs, output):
            number, (raw,) = list(self.layers.layers).index(layer), output
            size = raw.square().mean(-1, keepdim=True).sqrt()
            read = F.linear(raw / (size + EPS), reads[number])
            codes = CODE**0.5 * read / (read.norm(dim=-1, keepdim=True) + EPS)
            codes[0] = self.code_of(tokens[-1])
            last.update(raw=raw, codes=codes)
            return torch.cat([raw[:1], self.write(number, raw[1:], codes[1:], codes[:-1])])[None]

        hooks = [layer.register_forward_hook(bridge) for layer in self.layers.layers]
        context, ids = len(tokens) - 1, torch.tensor([[tokens[-1], *[MASK] * (block - 1)]])
        hidden = self.layers(
            position_ids=torch.arange(context + block)[None],
            attention_mask=torch.ones(1, 1, block, context + block).tril(context).bool(),
            noise_embedding=self.target.get_input_embeddings()(ids),
            target_hidden=_features(self.layers, self.target, tokens[:-1]),
        )
        for hook in hooks:
            hook.remove()
        candidates, drafts = self.target.lm_head(hidden[0]).topk(TOP).indices, [tokens[-1]]
        for row in range(1, block):
            refined = self.write(-1, last["raw"][row], last["codes"][row], self.code_of(drafts[-1]))
            logits = self.target.lm_head(self.layers.norm(refined))[candidates[row]]
            drafts.append(int(candidates[row, logits.argmax()]))
        return drafts[1:], candidates[1:, 0].tolist()
