"""Lists Intel GPUs from Linux's sysfs, whether or not torch sees them. No driver is loaded."""

import grp
import os
import pwd
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_INTEL, _DISPLAY = "0x8086", "0x03"
_INTEGRATED = "0000:00:02.0"  # the PCI address of every Intel processor's own graphics
_DRIVERS = ("xe", "i915")


@dataclass(frozen=True, kw_only=True)
class Gpu:
    address: str
    pci_id: int
    driver: str | None  # the Linux driver that has claimed the GPU
    node: Path | None  # the render node in /dev/dri, which may be missing in a container

    @property
    def is_integrated(self) -> bool:
        return self.address == _INTEGRATED

    @property
    def is_accessible(self) -> bool:
        return self.node is not None and os.access(self.node, os.R_OK | os.W_OK)

    def problem(self) -> str | None:
        """What keeps this process from opening the GPU, with its fix on a second line."""
        if self.driver is None:
            return (
                f"No kernel driver has claimed the Intel GPU at {self.address}.\n"
                "Run `sudo modprobe xe` (`i915` for Arc A). If that does not help, update the "
                "kernel and linux-firmware, and read `sudo dmesg`."
            )
        if self.driver not in _DRIVERS:
            return (
                f"The Intel GPU at {self.address} is held by {self.driver}, and not by xe or i915."
                f"\nRun `sudo driverctl unset-override {self.address}`, or take it out of "
                f"{self.driver}'s options and reboot."
            )
        if self.node is None or not self.node.exists():
            return (
                f"The Intel GPU at {self.address} has no render node in /dev/dri.\n"
                "Start a container with `--device /dev/dri`. On a host, read `sudo dmesg`."
            )
        if not self.is_accessible:
            return f"This user may not open {self.node}.\n{_access_fix(self.node)}"
        return None


def sysroot() -> Path:
    """The root folder of /sys and /dev. Tests set XRUN_SYSROOT to simulate other machines."""
    return Path(os.environ.get("XRUN_SYSROOT") or "/")


def intel_gpus() -> list[Gpu]:
    found = []
    for folder in sorted(sysroot().glob("sys/bus/pci/devices/*")):
        with suppress(OSError, ValueError):
            if (folder / "vendor").read_text().strip() != _INTEL:
                continue
            # Skip non-display devices, and SR-IOV virtual functions, whose card is already listed.
            if (folder / "class").read_text()[:4] != _DISPLAY or (folder / "physfn").exists():
                continue
            driver, node = folder / "driver", next(folder.glob("drm/renderD*"), None)
            found.append(
                Gpu(
                    address=folder.name,
                    pci_id=int((folder / "device").read_text(), 16),
                    driver=driver.readlink().name if driver.is_symlink() else None,
                    node=sysroot() / "dev/dri" / node.name if node else None,
                )
            )
    return found


def _access_fix(node: Path) -> str:
    status, wanted = node.stat(), stat.S_IRGRP | stat.S_IWGRP
    if status.st_gid == 0 or status.st_mode & wanted != wanted:
        return f"Run `sudo chgrp render {node} && sudo chmod g+rw {node}`, and join that group."
    try:
        group, user = grp.getgrgid(status.st_gid), pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A container has the host's user and group ids, but not their names.
        return f"Start the container with `--group-add {status.st_gid}`."
    if user in group.gr_mem:
        return f"Log in again, or run `newgrp {group.gr_name}`: this session predates the group."
    return f"Run `sudo usermod -aG {group.gr_name} {user}`, and log in again."
