"""Volume declarations, and queries of their files."""

import json
import random
from collections.abc import Mapping
from typing import Any

from .hypervisor import Hypervisor
from .programs import DEFAULT_POOL_PATH, declare_resource, deploy_program, get_resource_states
from .stack import Json, Stack


def declare_volume(name: str | None, options: Json | None = None, **properties: Any) -> Json:
    return declare_resource("Volume", options, name=name, **properties)


def declare_volumes(**inputs: Json) -> dict[str, Json]:
    """A program with a Volume for each of `inputs`, whose `name` is its resource name."""
    return {name: declare_volume(name, **properties) for name, properties in inputs.items()}


def generate_random_bytes(length: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(length)


def get_format_and_size(hypervisor: Hypervisor, name: str) -> tuple[str, int]:
    """The format and the size of a file in the default pool, according to QEMU."""
    command = ("qemu-img", "info", "-U", "--output=json", f"{DEFAULT_POOL_PATH}/{name}")
    image_info = json.loads(hypervisor.run_command(*command))
    return image_info["format"], image_info["virtual-size"]


def has_content(hypervisor: Hypervisor, name: str, content: bytes) -> bool:
    """Whether the default pool's file `name` equals `content`. A failed assert prints no bytes."""
    return hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}").read_bytes() == content


def get_allocated_bytes(hypervisor: Hypervisor, name: str) -> int:
    """The allocated size of the file `name` in the default pool."""
    return hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}").stat().st_blocks * 512


def assert_volumes_rejected(
    stack: Stack, failures: Mapping[str, Json], other_resources: Mapping[str, Json] | None = None
) -> str:
    """Deploys a Volume for each value of `failures`. Each must fail with its key in the output."""
    failing = declare_volumes(
        **{f"failing{n}": inputs for n, inputs in enumerate(failures.values())}
    )
    output = deploy_program(
        stack, {**(other_resources or {}), **failing}, "--continue-on-error", fails=True
    )
    assert [reason for reason in failures if reason not in output] == [], output
    assert get_resource_states(stack).keys() == (other_resources or {}).keys(), output
    return output
