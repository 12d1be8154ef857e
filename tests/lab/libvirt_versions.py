"""The libvirt installations that a hypervisor can run, and the setting that selects one."""

import os
from pathlib import Path

from .project import BUILD_DIRECTORY, require_artifact

SYSTEM_VERSION = "9.0"
"""The system's packages, which have this version on Debian 12."""
DEBIAN_13_VERSION = "11.3"
"""The root directory that `make libvirt-root` builds."""

SELECTED_VERSION = os.environ.get("LAB_LIBVIRT") or SYSTEM_VERSION
if SELECTED_VERSION not in (SYSTEM_VERSION, DEBIAN_13_VERSION):
    raise ValueError(
        f"LAB_LIBVIRT is {SELECTED_VERSION!r}; set it to {SYSTEM_VERSION} or {DEBIAN_13_VERSION}"
    )


def find_root_directory(version: str) -> Path | None:
    """The root directory with the binaries of `version`, or None for the system's own."""
    if version == SYSTEM_VERSION:
        return None
    return require_artifact(f"build/libvirt-{version}/root.done", "libvirt-root").with_suffix("")


def get_capabilities_cache(version: str) -> Path:
    """The directory in which all hypervisors of this `version` cache QEMU's capabilities."""
    parent = (
        BUILD_DIRECTORY if version == SYSTEM_VERSION else BUILD_DIRECTORY / f"libvirt-{version}"
    )
    return parent / "qemu-capabilities"
