"""Compiles kernels to SPIR-V and caches it. Run as a module, this is the compiler subprocess."""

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
    """The cache path of a kernel's compiled code. `facts`, such as versions, join the cache key."""
    return cache_folder() / KERNELS / f"{kernel.file}-{fingerprint(kernel.name, facts)}.{suffix}"


def spirv_images(runtime: Runtime, kernels: Collection[Kernel]) -> dict[Kernel, bytes]:
    paths = {kernel: entry_path(kernel, "spirv", runtime.version) for kernel in kernels}
    cached = {kernel: read(path) for kernel, path in paths.items()}
    images = {kernel: image for kernel, image in cached.items() if image}
    missing = [kernel for kernel in paths if kernel not in images]
    for simd in {kernel.simd for kernel in missing}:
        # Compile all kernels as one source, since parsing SYCL's headers takes most of the time.
        together = [kernel for kernel in missing if kernel.simd == simd]
        compiled = _compile_in_child(translation_unit(simd, together))
        for kernel in together:
            images[kernel] = next(image for image in compiled if kernel.symbol.encode() in image)
            store(paths[kernel], images[kernel])
    return images


def _compile_in_child(source: str) -> list[bytes]:
    """Compile in a subprocess without SYCL_CACHE_PERSISTENT, which crashes the compiler.

    Setup guides for Arc GPUs tell users to set that variable.
    """
    environment = child_environment() | {"SYCL_CACHE_PERSISTENT": "0"}
    if environment.get(SELECTOR) != CPU_ONLY:
        # The compiler needs SYCL's CPU device, even for GPU kernels, so do not filter it out.
        environment.pop(SELECTOR, None)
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
