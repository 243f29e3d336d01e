"""Small images, and what transformers makes of a conversation that holds them."""

import base64
import io
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.oracle import reference_model


def noise(width, height, seed=0):
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(values)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def tiff(first, *others, **options):
    copies = [page.copy() for page in others]  # Pillow would reuse the settings of their last save.
    return encoded(first, "TIFF", save_all=True, append_images=copies, **options)


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def image_part(url):
    return {"type": "image_url", "image_url": {"url": str(url)}}


@torch.no_grad()
def reference_answer(folder, *turns, count=8):
    """What transformers reads and answers. A turn is a text, or a list of texts and images."""
    tokenizer, processor, model = _reference(str(folder))
    messages, images = [], []
    for number, turn in enumerate(turns):
        if not isinstance(turn, str):
            images += [part for part in turn if not isinstance(part, str)]
            turn = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in turn
            ]
        messages.append({"role": "assistant" if number % 2 else "user", "content": turn})
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if images and model.config.model_type == "hunyuan_vl":
        whole = transformers.HunYuanVLProcessor(processor, tokenizer)
        inputs = whole(text=[text], images=images, return_tensors="pt")
    else:  # Qwen's whole processor needs torchvision, for videos.
        inputs = dict(processor(images=images, return_tensors="pt")) if images else {}
        text, *rest = text.split("<|image_pad|>")
        for grid, after in zip(inputs.get("image_grid_thw", []), rest, strict=True):
            text += "<|image_pad|>" * (int(grid.prod()) // 4) + after
        inputs |= tokenizer(text, return_tensors="pt")
        if images:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).int()
    prompt = inputs["input_ids"][0].tolist()
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, len(prompt) :]
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    return SimpleNamespace(prompt=prompt, tokens=tokens.tolist(), text=text)


def reference_processor(folder, **options):
    hunyuan = "hunyuan" in (Path(folder) / "config.json").read_text()
    kind = "HunYuanVLImageProcessorPil" if hunyuan else "Qwen2VLImageProcessorPil"
    return getattr(transformers, kind).from_pretrained(folder, **options)


@lru_cache(maxsize=4)
def _reference(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer, reference_processor(folder), reference_model(folder, tower=True)
