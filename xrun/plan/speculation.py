"""Settles `--mtp` and `--speculative-config`."""

from dataclasses import dataclass

from xrun.errors import UsageError
from xrun.fields import checked, declared, setting
from xrun.options import MOST_DRAFTS, EngineOptions

_USUAL_DRAFTS = {"mtp": 3, "ngram": 5}


@dataclass(frozen=True)
class Speculation:
    method: str = setting("mtp", choices=_USUAL_DRAFTS)
    num_speculative_tokens: int = setting(0, ge=0, le=MOST_DRAFTS)
    prompt_lookup_min: int = setting(2, "The shortest run that ngram looks for.", ge=1, le=16)
    prompt_lookup_max: int = setting(4, "The longest.", ge=1, le=16)


def requested_speculation(options: EngineOptions, notes: list[str]) -> Speculation | None:
    """With neither option this is MTP, which the plan drops if the model has no head."""
    if (config := options.speculative_config) is None:
        config = {"num_speculative_tokens": options.mtp}
    elif options.mtp is not None:
        raise UsageError("--mtp and --speculative-config set the same thing. Give one of them.")
    given = {key: value for key, value in config.items() if value is not None}
    name = str(given.pop("method", None) or given.pop("model", None) or "mtp")
    # vLLM also has names like qwen3_next_mtp.
    given["method"] = "mtp" if name.lower().endswith("mtp") else name
    if unused := sorted(given.keys() - declared(Speculation).keys()):
        notes.append(f"Ignoring {', '.join(unused)} in --speculative-config: no effect here.")
    values = checked(Speculation, given, "{} in --speculative-config")
    count = values.get("num_speculative_tokens", _USUAL_DRAFTS[values["method"]])
    longest = values.get("prompt_lookup_max", max(values.get("prompt_lookup_min", 0), 4))
    if (shortest := values.get("prompt_lookup_min", min(2, longest))) > longest:
        raise UsageError("prompt_lookup_max in --speculative-config is below prompt_lookup_min.")
    return Speculation(values["method"], count, shortest, longest) if count else None
