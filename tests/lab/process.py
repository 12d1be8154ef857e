"""Subprocesses and polling, always with a timeout."""

import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from .project import MissingDependencyError

T = TypeVar("T")
Argument = str | Path

COMMAND_TIMEOUT = 300.0


class CommandError(Exception):
    """A command failed. `output` has its standard output and standard error."""

    def __init__(self, command: Sequence[Argument], reason: str, output: str) -> None:
        super().__init__(f"`{shlex.join(map(str, command))}` {reason}:\n{output}")
        self.output = output


class Process:
    """A background process. As a context manager, it is killed at the end of the block."""

    def __init__(
        self, *command: Argument, cwd: Path | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        self._command = command
        try:
            self._child = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
            )
        except FileNotFoundError as error:
            raise MissingDependencyError(f"{error.filename} is missing: run `make lab`") from error

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        with self._child:
            self._child.kill()

    @property
    def pid(self) -> int:
        return self._child.pid

    def find_child_pid(self, program: str) -> int:
        """The PID of the newest child that runs `program`. An older one only served the schema."""
        return int(
            run_command("pgrep", "--newest", f"--parent={self._child.pid}", "--full", program)
        )

    def is_running(self) -> bool:
        return self._child.poll() is None

    def send_signal(self, signal: int) -> None:
        self._child.send_signal(signal)

    def wait_for_output(
        self, *, fails: bool = False, include_stderr: bool = False, timeout: float = COMMAND_TIMEOUT
    ) -> str:
        """Waits for the exit, and returns standard output.

        With `fails`, the command must fail. With `fails` or `include_stderr`, standard error is
        appended.
        """
        with self:
            try:
                stdout, stderr = self._child.communicate(timeout=timeout)
            except subprocess.TimeoutExpired as timeout_error:
                output = ((timeout_error.stdout or b"") + (timeout_error.stderr or b"")).decode(
                    errors="replace"
                )
                raise CommandError(
                    self._command, f"timed out after {timeout:g} s", output
                ) from None
        status = self._child.returncode
        if fails and status == 0:
            raise CommandError(self._command, "succeeded, but should have failed", stdout + stderr)
        if not fails and status != 0:
            raise CommandError(self._command, f"failed with status {status}", stdout + stderr)
        return stdout + stderr if fails or include_stderr else stdout


def run_command(*command: Argument, cwd: Path | None = None) -> str:
    """Runs `command` to completion and returns its standard output."""
    return Process(*command, cwd=cwd).wait_for_output()


def wait_until(
    description: str, predicate: Callable[[], T | None], timeout: float = 90, interval: float = 0.1
) -> T:
    """Polls `predicate` until it returns a truthy value, and returns that value."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {description}")
        time.sleep(interval)
    return result
