"""One model's view of image files, remembered so that a conversation decodes each only once."""

import hashlib
from collections import OrderedDict

from xrun.images.decoding import read_pages
from xrun.images.patches import Patcher, Patches
from xrun.images.source import ImageFile
from xrun.models.images import Grid

_KEPT_BYTES = 256 * 2**20
_KEPT_GRIDS = 4096

_Key = tuple[bytes, int | None]


class ImageReader:
    def __init__(self, patcher: Patcher) -> None:
        self._patcher = patcher
        self._grids: OrderedDict[_Key, list[Grid]] = OrderedDict()
        self._patches: OrderedDict[_Key, list[Patches]] = OrderedDict()

    def grids(self, file: ImageFile) -> list[Grid]:
        """Each page's grid. Nothing large is kept, as the prompt may yet prove too long."""
        key = _key(file)
        if key not in self._grids:
            self._grids[key] = [self._patcher.grid(page, file.name) for page in read_pages(file)]
            if len(self._grids) > _KEPT_GRIDS:
                self._grids.popitem(last=False)
        return self._grids[key]

    def patches(self, file: ImageFile) -> list[Patches]:
        key = _key(file)
        pages = self._patches.pop(key, None)
        if pages is None:
            pages = list(map(self._patcher.patches, read_pages(file), self.grids(file)))
        self._patches[key] = pages
        while sum(p.pixels.nbytes for kept in self._patches.values() for p in kept) > _KEPT_BYTES:
            self._patches.popitem(last=False)
        return pages


def _key(file: ImageFile) -> _Key:
    # By content, since the file behind a path can change.
    return hashlib.sha256(file.data).digest(), file.page
