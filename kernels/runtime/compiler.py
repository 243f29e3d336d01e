"""Turns kernels into SPIR-V, once. Run as a module, this is the child process that compiles."""

import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from xrun.io.cache import KERNELS, cache_folder, fingerprint, read, store
from xrun.io.child import child_environment, command_for, running
from xrun.kernels.runtime import toolchain
from xrun.kernels.runtime.kernel import Kernel, translation_unit
from xrun.kernels.runtime.launcher import Launcher, LauncherError
from xrun.kernels.runtime.toolchain import CPU_ONLY, SELECTOR, Runtime, find_runtime, first_error


def entry_path(kernel: Kernel, suffix: str, *facts: object) -> Path:
    """Where something made from a kernel is cached. `facts` are what else it depends on."""
    return cache_folder() / KERNELS / f"{kernel.file}-{fingerprint(kernel.name, facts)}.{suffix}"


def spirv_images(runtime: Runtime, kernels: Collection[Kernel]) -> dict[Kernel, bytes]:
    paths = {kernel: entry_path(kernel, "spirv", runtime.version) for kernel in kernels}
    cached = {kernel: read(path) for kernel, path in paths.items()}
    images = {kernel: image for kernel, image in cached.items() if image}
    missing = [kernel for kernel in paths if kernel not in images]
    for simd in {kernel.simd for kernel in missing}:
        # The kernels share one source, since parsing the runtime's headers takes most of the time.
        together = [kernel for kernel in missing if kernel.simd == simd]
        compiled = _compile_in_child(translation_unit(simd, together))
        for kernel in together:
            images[kernel] = next(image for image in compiled if kernel.symbol.encode() in image)
            store(paths[kernel], images[kernel])
    return images


def _compile_in_child(source: str) -> list[bytes]:
    """Use a child to turn off SYCL_CACHE_PERSISTENT. Arc guides set it; it crashes compiles."""
    environment = child_environment() | {"SYCL_CACHE_PERSISTENT": "0"}
    if environment.get(SELECTOR) != CPU_ONLY:
        environment.pop(SELECTOR, None)  # The CPU device compiles for every device.
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "source").write_bytes(source.encode())
        with running(command_for(__name__, folder), env=environment) as child:
            output = child.communicate()[0]
        if child.returncode:
            error = toolchain.unusable(
                f"The SYCL compiler failed with status {child.returncode}: {first_error(output)}",
                "Reinstall intel-sycl-rt and intel-opencl-rt",
            )
            error.add_note(output)
            raise error
        return [path.read_bytes() for path in Path(folder).glob("*.spirv")]


def _main(folder: Path) -> None:
    launcher = Launcher(find_runtime())
    try:
        images = launcher.gather("compile", launcher.cpu_queue(), (folder / "source").read_bytes())
    except LauncherError as error:
        sys.exit(error.detail)
    for number, image in enumerate(images):
        (folder / f"{number}.spirv").write_bytes(image)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
