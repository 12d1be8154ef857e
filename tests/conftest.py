"""The fixtures of the lab. Each test gets new instances."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from lab import Guest, HttpServer, Hypervisor, Stack
from lab.client import Client
from lab.libvirt_versions import SELECTED_VERSION
from lab.migration import link_hypervisors

# `make test-stock` passes that directory explicitly.
collect_ignore = ["stock"]


def pytest_configure() -> None:
    Stack.is_tuned_by_default = True


def pytest_report_header() -> str:
    return f"LAB_LIBVIRT: {SELECTED_VERSION}"


@pytest.fixture
def guest() -> Guest:
    return Guest()


@pytest.fixture
def hypervisors(request: pytest.FixtureRequest) -> Iterator[Callable[..., Hypervisor]]:
    """Starts a hypervisor at each call, with the arguments of `Hypervisor`."""
    with ExitStack() as exit_stack:

        def start_hypervisor(**options: Any) -> Hypervisor:
            hypervisor = exit_stack.enter_context(Hypervisor(is_tuned=True, **options))
            if request.node.get_closest_marker("no_dhcp_ping"):
                hypervisor.disable_dhcp_ping()
            return hypervisor

        yield start_hypervisor


@pytest.fixture
def hypervisor(hypervisors: Callable[..., Hypervisor]) -> Hypervisor:
    return hypervisors()


@pytest.fixture
def destination(hypervisor: Hypervisor, hypervisors: Callable[..., Hypervisor]) -> Hypervisor:
    """A second hypervisor, with a network link to `hypervisor`."""
    host = hypervisors()
    link_hypervisors(hypervisor, host)
    return host


@pytest.fixture
def server() -> Iterator[HttpServer]:
    with HttpServer() as server:
        yield server


@pytest.fixture
def stack(hypervisor: Hypervisor, tmp_path: Path) -> Stack:
    """An empty stack whose `libvirt:uri` is that of `hypervisor`."""
    return Stack(tmp_path / "stack", hypervisor.uri)


@pytest.fixture
def client(tmp_path: Path) -> Iterator[Client]:
    """An isolated client for the plugin, with an empty stack that has no `libvirt:uri`."""
    with Client(Stack(tmp_path / "client", None)) as client:
        yield client
