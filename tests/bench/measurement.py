"""Measures the duration of a command, and the peak memory of the plugin that it starts."""

import mmap
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from lab import CommandError, Process

_MIN_POLL_INTERVAL = 0.01
_TIMEOUT = 900


@dataclass
class Sample:
    seconds: float
    peak_memory: int = 0
    """The peak resident bytes of the largest plugin process."""
    direct_seconds: float | None = None
    """The duration of the direct libvirt calls, for a sample of the floor."""
    output: str = ""
    failed: bool = False
    notes: list[str] = field(default_factory=list)
    meets_condition: bool = True
    """Whether it satisfies the `condition` of its row."""

    def add_note(self, note: str, *, meets_condition: bool = True) -> None:
        self.notes.append(note)
        self.meets_condition &= meets_condition


def get_peak_memory(pid: int) -> int:
    """The peak resident bytes of `pid`, or zero if it has exited."""
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) << 10 if peak else 0


def prefault_memory(length: int) -> None:
    """Faults in up to `length` bytes of free memory.

    A VM may have returned free pages to its host. Faulting them in during a measurement would take
    several times as long as the measured work.
    """
    length = min(length, os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE // 2)
    with mmap.mmap(-1, length, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, length, mmap.PAGESIZE):
            memory[offset] = 1


def measure_command(start: Callable[[], Process], plugin: Path) -> Sample:
    """Runs a command that is `plugin` or its parent. A failure is recorded, not raised."""
    sample, exit_event = Sample(0), threading.Event()
    start_time = time.perf_counter()
    process = start()

    # The kernel tracks the peak, so only growth after the last poll is missed. Polling uses CPU
    # time, so the interval grows with the elapsed time.
    def poll_memory() -> None:
        while not exit_event.wait(_MIN_POLL_INTERVAL + (time.perf_counter() - start_time) / 50):
            for pid in process.pid, *_list_child_pids(process.pid):
                with suppress(OSError):
                    if plugin.samefile(f"/proc/{pid}/exe"):
                        sample.peak_memory = max(sample.peak_memory, get_peak_memory(pid))

    poller = threading.Thread(target=poll_memory)
    poller.start()
    try:
        sample.output = process.wait_for_output(timeout=_TIMEOUT)
    except CommandError as error:
        sample.output, sample.failed = str(error), True
    finally:
        sample.seconds = time.perf_counter() - start_time
        exit_event.set()
        poller.join()
    return sample


def _list_child_pids(pid: int) -> list[int]:
    pids: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            pids += map(int, (thread / "children").read_bytes().split())
    return pids
