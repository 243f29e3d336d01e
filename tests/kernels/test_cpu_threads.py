import subprocess
from pathlib import Path

from xrun.kernels.runtime.toolchain import find_compiler


def test_each_work_group_runs_once_on_any_number_of_threads(tmp_path):
    source, program = Path(__file__).with_name("cpu_threads.cpp"), tmp_path / "threads"
    subprocess.run(
        [*find_compiler(), "-std=c++17", "-O1", "-pthread", source, "-o", program], check=True
    )
    statuses = [subprocess.call([program, count], timeout=120) for count in ("1", "2", "3", "16")]
    assert statuses == [0, 0, 0, 0]
