"""Settles `--mtp`, `--draft` and `--speculative-config`."""

from dataclasses import dataclass
from typing import Any

from xrun.errors import UsageError
from xrun.fields import checked, declared, setting
from xrun.options import MOST_DRAFTS, EngineOptions
from xrun.quant.policy import AT_LOAD, MIX, Policy

_OWN_CHECKPOINT = ("draft_model", "dflash")
_ADAPTIVE_DRAFTS = 15  # With the newest token, they fill the sixteen rows of the matrix units.
_LONG_MATCH = 8  # tokens after which the text is likelier to repeat than a network to be right


@dataclass(frozen=True)
class Speculation:
    method: str = setting("mtp", choices=("mtp", "ngram", *_OWN_CHECKPOINT))
    num_speculative_tokens: int = setting(0, "The count, or the most.", ge=0, le=MOST_DRAFTS)
    prompt_lookup_min: int = setting(2, "The shortest run that ngram looks for.", ge=1, le=16)
    prompt_lookup_max: int = setting(4, "The longest; 0 for no lookup.", ge=0, le=16)
    adaptive: bool = setting(False, "Whether each step checks as many drafts as pay.")
    model: str | None = setting(None, "The drafter's folder, file or hub id.")
    revision: str | None = setting(None, "Its branch, tag or commit.")
    quantization: str = setting(
        "auto", "Of its weights, at load.", choices=("auto", "none", *AT_LOAD)
    )
    draft_vocab_size: int = setting(0, "Draft among the first so many tokens; 0 for all.", ge=0)

    def policy(self, dtype: str) -> Policy:
        """For the drafter's own checkpoint."""
        if self.quantization == "int4":
            return Policy(dtype=dtype, at_load="int4", mixed=True, group_size=MIX[4].subgroup)
        return Policy(
            dtype=dtype, at_load=self.quantization if self.quantization in AT_LOAD else None
        )


def requested_speculation(options: EngineOptions) -> dict[str, Any]:
    """The three options as one config. With none it is MTP, which a model may lack."""
    config = options.speculative_config
    if options.mtp is not None and (config is not None or options.draft is not None):
        other = "--draft" if config is None else "--speculative-config"
        raise UsageError(f"--mtp and {other} set the same thing. Give one of them.")
    whole = {"num_speculative_tokens": options.mtp} if config is None else config
    given: dict[str, Any] = {key: value for key, value in whole.items() if value is not None}
    if options.draft is not None:
        if given.keys() & {"method", "model"}:
            raise UsageError("--draft and --speculative-config both name a drafter. Give one.")
        given["model"] = options.draft
    # vLLM also takes a method in place of a model, and has names like qwen3_next_mtp.
    name = str(given.get("method") or given.get("model", "mtp")).lower()
    is_mtp = name.endswith("mtp") and ("method" in given or name.isidentifier())
    if "method" not in given and (is_mtp or name == "ngram"):
        given.pop("model", None)
    if is_mtp or name == "ngram":
        given["method"] = "mtp" if is_mtp else name
    return given


def settled_speculation(given: dict[str, Any], notes: list[str]) -> Speculation | None:
    """What can be settled without the checkpoints. A model alone counts as a draft model."""
    given = {"method": "draft_model"} | given
    known = set(declared(Speculation))
    if given["method"] not in _OWN_CHECKPOINT:
        known -= {"model", "revision", "quantization"}
    if unused := sorted(given.keys() - known):
        notes.append(f"Ignoring {', '.join(unused)} in --speculative-config: no effect here.")
    values = checked(
        Speculation, {x: given[x] for x in given.keys() & known}, "{} in --speculative-config"
    )
    method, is_ngram = values["method"], values["method"] == "ngram"
    if method in _OWN_CHECKPOINT and not values.get("model", "").strip():
        raise UsageError(
            "Drafting needs a model here. Give --draft a folder, a file or a hub id, or "
            "give it as model in --speculative-config."
        )
    usual = (2, 4) if is_ngram else (_LONG_MATCH, _LONG_MATCH)
    longest = values.get("prompt_lookup_max", max(values.get("prompt_lookup_min", 0), usual[1]))
    shortest = values.get("prompt_lookup_min", min(usual[0], longest))
    if is_ngram and not longest:
        raise UsageError("The method ngram needs a prompt_lookup_max of 1 or more.")
    if shortest > longest:
        raise UsageError("prompt_lookup_max in --speculative-config is below prompt_lookup_min.")
    defaults = {
        "num_speculative_tokens": _ADAPTIVE_DRAFTS,
        "adaptive": "num_speculative_tokens" not in values,
        "prompt_lookup_min": shortest,
        "prompt_lookup_max": longest,
    }
    speculation = Speculation(**defaults | values)
    return speculation if speculation.num_speculative_tokens else None
