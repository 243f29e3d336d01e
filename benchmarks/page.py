"""Time and peak memory for an A4 page on HunyuanOCR at its real size, with random weights."""

import argparse
import json
import math
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from tests.support import hunyuan_ocr, tiny
from tests.support.drive import plan_for, request
from xrun.engine.engine import Engine
from xrun.engine.request import Image
from xrun.kernels import xpu
from xrun.models.families import open_model
from xrun.sizes import format_size

A4_INCHES = (11.69, 8.27)
ANSWER = 32


def write_checkpoint(folder: Path) -> None:
    """Write the weights in small pieces, so that writing adds nothing to the peak memory."""
    (folder / "config.json").write_text(json.dumps(hunyuan_ocr.CONFIG))
    tiny.write_tokenizer(folder)
    shapes, header, end = hunyuan_ocr.tensor_shapes(), {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            count, is_norm = math.prod(shape), len(shape) == 1 and name.endswith("weight")
            piece = (0.02 * noise[:count] + is_norm).bfloat16().view(torch.int16).numpy()
            for first in range(0, count, len(piece)):
                file.write(piece[: count - first].data)


def take_peak() -> str:
    """The peak resident memory since the last call."""
    found = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    Path("/proc/self/clear_refs").write_text("5")
    return format_size(1024 * int(found[0]))


@contextmanager
def timed(label: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"{label}: {time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} s of CPU")


def read_page(engine: Engine, dpi: int) -> None:
    height, width = (2 * round(inches * dpi / 32) for inches in A4_INCHES)
    pixels = np.random.default_rng(0).standard_normal((height * width, 768), np.float32)
    image = Image(2, pixels, (height, width), 0)
    prompt = [5, 6, *[hunyuan_ocr.IMAGE_TOKEN] * engine.plan.image_tokens(image.grid), *range(23)]
    print(f"{16 * width} × {16 * height} pixels, {len(pixels):,} patches, {len(prompt):,} tokens")
    engine.add(request(prompt, 1 + ANSWER, images=(image,)))
    with timed("tower"):
        # Encoding the image now keeps the tower's time out of the first prefill chunk.
        engine.runner.images.encode([image], lambda: False)
    with timed("prompt"):
        while not engine.step()[0].tokens:
            pass
    with timed(f"{ANSWER} tokens of the answer"):
        while engine.busy:
            (update,) = engine.step()
    assert update.finish == "length", update.error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dpi", type=int, default=150)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--device", default="auto")
    options = vars(parser.parse_args())
    dpi = options.pop("dpi")
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder))
        plan = plan_for(folder, vision=True, max_model_len=8192, max_num_seqs=1, **options)
        print(plan.describe(), f"on {plan.device_name}, {torch.get_num_threads()} torch threads")
        engine = Engine(plan, open_model(folder))
        print(f"peak host memory while loading: {take_peak()}")
        read_page(engine, dpi)
        print(f"peak host memory for the page: {take_peak()}")
        if plan.device != "cpu":
            print(f"peak device memory: {format_size(xpu.peak_memory())}")


if __name__ == "__main__":
    main()
