"""Overrides `hypervisor` with the stock VM, which is resumed from its saved state for each test."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from lab import HttpServer, Stack
from lab.process import Argument

from .vm import COMMAND_TIMEOUT, StockHypervisor


class SlowStack(Stack):
    """Each QEMU that a command starts in the VM takes several seconds."""

    def run_pulumi(self, *args: Argument, fails: bool = False) -> str:
        return self.start_command(*args).wait_for_output(fails=fails, timeout=COMMAND_TIMEOUT)

    def run_up(self, *flags: str, fails: bool = False) -> str:
        return self.start_up(*flags).wait_for_output(fails=fails, timeout=COMMAND_TIMEOUT)


@pytest.fixture
def hypervisor() -> Iterator[StockHypervisor]:
    with StockHypervisor() as hypervisor:
        yield hypervisor


@pytest.fixture
def stack(hypervisor: StockHypervisor, tmp_path: Path) -> Stack:
    stack = SlowStack(tmp_path / "stack", hypervisor.uri)
    stack.set_config("libvirt:connectTimeout", "180s")
    return stack


@pytest.fixture
def server(hypervisor: StockHypervisor) -> Iterator[HttpServer]:
    """It has the same URLs on this machine and in the VM."""
    with HttpServer() as server:
        hypervisor.forward_port(server.port)
        yield server
