"""Test harness: isolated hypervisors, a guest that reports its hardware, and the Pulumi CLI."""

from .guest import Guest, GuestReport
from .http_server import HttpServer, send_response
from .hypervisor import Hypervisor
from .process import CommandError, Process, run_command, wait_until
from .stack import PlannedStep, Stack

__all__ = [
    "CommandError",
    "Guest",
    "GuestReport",
    "HttpServer",
    "Hypervisor",
    "PlannedStep",
    "Process",
    "Stack",
    "run_command",
    "send_response",
    "wait_until",
]
