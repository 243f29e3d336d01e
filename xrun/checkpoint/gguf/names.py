"""Which GGUF files make a model, judged by their names."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from xrun.errors import ModelError

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII)
_QUANT = re.compile(
    r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d|B?FP?16|FP?32|MXFP4|NVFP4)\w*", re.IGNORECASE | re.ASCII
)
_DRAFTER = re.compile(r"(?<![a-z\d])(?:eagle-?3|dflash2?|dspark)(?![a-z\d])")
_MOST_LISTED = 40


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def has_only_gguf(files: Collection[str]) -> bool:
    """Whether there are GGUF files and no top-level safetensors, which would be preferred."""
    top = (file for file in files if "/" not in file)
    return any(map(is_gguf, files)) and not any(".safetensors" in file for file in top)


def parts_of(file: str) -> list[str]:
    """All the files of a model, given any one."""
    part = _PART.fullmatch(file)
    if not part or not 0 < int(part[2]) <= int(part[3]):
        return [file]
    stem, _, count, suffix = part.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def side_kind(file: str) -> str | None:
    """What a file holds, if its name says that it is not a model."""
    name = PurePosixPath(file).name.lower()
    if "mmproj" in name:
        return "a vision file (mmproj)"
    if name.startswith(("mtp-", "mtp_")):
        return "an MTP head"
    if "imatrix" in name and not _QUANT.search(name):
        return "an importance matrix"
    return None


def choose_file(name: str, files: Collection[str], quant: str | None, exact: bool = False) -> str:
    """A file of the model that `quant` names, or of the only one."""
    ggufs = [x for x in sorted(files) if is_gguf(x) and not PurePosixPath(x).name.startswith(".")]
    if not ggufs:
        raise ModelError(f"{name} has no GGUF file. Name its GGUF release, or give no :QUANT.")
    models = _models(ggufs)
    if not models:
        return ggufs[0]  # Opening this side file gives an error that says what it holds.
    found = _matching(models, quant.lower(), exact) if quant else list(models)
    if quant and not found:  # NAME-mtp-Q4_K_M may be a whole model, which only its header shows.
        others = {_stem(x): x for x in ggufs if "-mtp-" in PurePosixPath(x).name}
        named = _matching(others, quant.lower(), exact)
        if len(named) == 1:
            return others[named[0]]
    if len(found) == 1:
        return models[found[0]]
    choices = [_choice(stem, models) for stem in found or models]
    listed = ", ".join(choices[:_MOST_LISTED])
    if len(choices) > _MOST_LISTED:
        listed += ", …"
    problem = "several GGUF models" if found else f"no GGUF model {quant!r}"
    raise ModelError(
        f"{name} has {problem}.\nName one, as in {name}:{choices[0]}. It has {listed}."
    )


def quants(files: Collection[str]) -> dict[str, list[str]]:
    """Each model's files, by the QUANT that names it."""
    models = _models([file for file in sorted(files) if is_gguf(file)])
    return {_choice(stem, models): parts_of(file) for stem, file in models.items()}


def _models(ggufs: list[str]) -> dict[str, str]:
    """A file of each model, by its stem."""
    models = {_stem(file): file for file in ggufs if not side_kind(file)}
    # If every file is named like a drafter, keep them all: a whole model may have such a name.
    return {stem: file for stem, file in models.items() if not _is_drafter(file)} or models


def _is_drafter(file: str) -> bool:
    """Whether a file is named as a drafter. As in llama.cpp, NAME-MTP-Q8_0 is a whole model."""
    path = PurePosixPath(file)
    in_mtp_folder = "mtp" in map(str.lower, path.parts[:-1])
    return in_mtp_folder or "mtp-" in path.name or bool(_DRAFTER.search(path.name.lower()))


def _choice(stem: str, stems: Collection[str]) -> str:
    """The QUANT that selects a model: its label if that is unique, or else its whole stem."""
    labels = [_label(each).lower() for each in stems]
    return _label(stem) if labels.count(_label(stem).lower()) == 1 else stem


def _matching(stems: Collection[str], quant: str, exact: bool) -> list[str]:
    """The closest match wins, so Q4_K_M selects UD-Q4_K_M only if there is no plain Q4_K_M."""
    quant = _stem(quant) if is_gguf(quant) else quant
    found = [stem for stem in stems if stem.lower() == quant]
    found = found or [stem for stem in stems if _label(stem).lower() == quant]
    if found or exact:
        return found
    return [x for x in stems if re.search(rf"[-./]{re.escape(quant)}($|[-./])", x.lower())]


def _stem(file: str) -> str:
    part = _PART.fullmatch(file)
    return part[1] if part else file[: -len(".gguf")]


def _label(stem: str) -> str:
    """The last quantization type in a file's name, or else the whole name."""
    types: list[str] = _QUANT.findall(stem)
    return types[-1] if types else stem
