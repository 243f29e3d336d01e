"""Settles `--mtp` and `--speculative-config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from xrun.errors import UsageError
from xrun.options import EngineOptions
from xrun.sampling import check_number

MOST_DRAFTS = 8
_USUAL_DRAFTS = {"mtp": 3, "ngram": 5}
_COUNT, _SHORTEST, _LONGEST = "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"


@dataclass(frozen=True)
class Speculation:
    method: Literal["mtp", "ngram"]
    num_speculative_tokens: int
    prompt_lookup_min: int = 2  # the shortest and longest runs that ngram looks for
    prompt_lookup_max: int = 4


def requested_speculation(options: EngineOptions, notes: list[str]) -> Speculation | None:
    """With neither option this is MTP, which the plan drops if the model has no head."""
    if options.mtp is not None:
        check_number("mtp", options.mtp, 0, MOST_DRAFTS, whole=True)
    if options.speculative_config is None:
        count = _USUAL_DRAFTS["mtp"] if options.mtp is None else options.mtp
        return Speculation("mtp", count) if count else None
    if options.mtp is not None:
        raise UsageError("--mtp and --speculative-config set the same thing. Give one of them.")
    return _from_config(options.speculative_config, notes)


def _from_config(config: object, notes: list[str]) -> Speculation | None:
    if not isinstance(config, Mapping):
        raise UsageError('--speculative-config is a JSON object, such as \'{"method": "ngram"}\'.')
    name = str(config.get("method") or config.get("model") or "mtp").lower()
    if name != "ngram" and not name.endswith("mtp"):  # vLLM also has names like qwen3_next_mtp.
        raise UsageError(f"--speculative-config has the method {name!r}. Choose mtp or ngram.")
    method: Literal["mtp", "ngram"] = "ngram" if name == "ngram" else "mtp"
    count = _whole(config, _COUNT, _USUAL_DRAFTS[method], 0, MOST_DRAFTS)
    shortest = _whole(config, _SHORTEST, 0, 1, 16)
    longest = _whole(config, _LONGEST, max(shortest, 4), shortest or 1, 16)
    if unused := sorted(
        map(
            str,
            config.keys()
            - {"method" if config.get("method") else "model", _COUNT, _SHORTEST, _LONGEST},
        )
    ):
        notes.append(f"Ignoring {', '.join(unused)} in --speculative-config: no effect here.")
    return Speculation(method, count, shortest or min(2, longest), longest) if count else None


def _whole(config: Mapping[str, Any], key: str, default: int, low: int, high: int) -> int:
    value = config.get(key)
    if value is None:
        return default
    if type(value) is not int or not low <= value <= high:
        raise UsageError(
            f"{key} in --speculative-config must be a whole number from {low} to {high}, "
            f"not {value!r}."
        )
    return value
