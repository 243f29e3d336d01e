"""Image files as rows. Each page of a scan is a row, so that none outgrows the context."""

import hashlib
from pathlib import Path
from typing import Any

from xrun.images.parts import with_images
from xrun.images.source import read_image


def page_requests(name: str, prompt: str) -> dict[str, dict[str, Any]]:
    """By row id: the file's name, or NAME#PAGE where it has several."""
    from xrun.images.decoding import count_pages

    file = read_image(Path(name))
    pages = count_pages(file) if file.page is None else 1  # A page's id names it already.
    # With the content in the row's digest, --resume notices a file that has changed.
    metadata = {"sha256": hashlib.sha256(file.data).hexdigest()}
    marks = [""] if pages == 1 else [f"#{page}" for page in range(1, pages + 1)]
    # Under ./ a name such as data:1.png is still a path.
    path = f"./{name}" if ":" in name and not name.startswith("/") else name
    return {
        name + mark: {
            "messages": [{"role": "user", "content": with_images(prompt, [path + mark])}],
            "metadata": metadata,
        }
        for mark in marks
    }
