"""Short digests of what a job depends on. They are stored, so a change needs a new VERSION."""

import hashlib
import json
from dataclasses import fields
from typing import TYPE_CHECKING

from xrun.settings import Settings

if TYPE_CHECKING:
    from xrun.api import LLM


def digest(value: object) -> str:
    """Keys keep their order, since a schema's order shapes the answer."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def settings_digest(settings: Settings, prompt: str | None) -> str:
    """Defaults are left out, so that a release with more options resumes an older one's job."""
    given = {
        field.name: value
        for field in fields(settings)
        if (value := getattr(settings, field.name)) != field.default and value != []
    }
    given.pop("fetch_images", None)  # It changes no answer.
    return digest([prompt, sorted(given.items())])


def model_digest(llm: "LLM") -> str:
    """Needs no weights. Paths and times play no part, so a copy on another machine is the same."""
    checkpoint, plan = llm.checkpoint, llm.plan
    # Other models have no layout, and their stored digests hold this word.
    layout = llm.options.xdrope_layout if plan.model_type == "hunyuan_vl" else "transformers"
    seeing = [plan.max_image_pixels, layout.lower()]
    return digest(
        [
            checkpoint.config,
            checkpoint.generation_config,
            llm.tokenizer.transformers.chat_template,
            sorted((name, tensor.shape) for name, tensor in checkpoint.tensors.items()),
            [plan.quantization, plan.group_size] if plan.quantizes_at_load else None,
            *(seeing if plan.takes_images else []),
        ]
    )
