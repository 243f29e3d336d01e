"""Puts the stand-in in the place of xrun's file for torch.xpu, in each process of ../python."""

import sys
from importlib.util import spec_from_file_location
from pathlib import Path

FOLDER = Path(__file__).parents[1]


class StandInFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "xrun.kernels.xpu":
            return spec_from_file_location(name, FOLDER / "stand_in.py")
        return None


sys.meta_path.insert(0, StandInFinder)
# A child that started from the bare interpreter would have no driver.
sys.executable = str(FOLDER / "python")
