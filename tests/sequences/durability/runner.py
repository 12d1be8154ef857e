"""Runs Pulumi on the model's stacks, resolves errors, and checks the host after each command."""

from collections import Counter
from pathlib import Path

from lab import CommandError, Hypervisor, Stack
from lab.stack import Json, parse_diagnostics

from .checker import ModelChecker
from .model import Model
from .program import render_program
from .refusals import find_remedy, parse_refusals

MAX_ATTEMPTS = 12


class Runner:
    def __init__(self, model: Model, hypervisor: Hypervisor, directory: Path, seed: int) -> None:
        self.model, self.hypervisor, self.directory = model, hypervisor, directory
        self.checker = ModelChecker(model, hypervisor, seed)
        self.history: list[str] = []
        self.counts: Counter[str] = Counter()
        self.last_output = ""
        self.last_program: Json = {}
        self.stacks: dict[str, Stack] = {}
        self._applied_programs: dict[str, Json] = {}

    def record_event(self, name: str, detail: str = "") -> None:
        self.counts[name] += 1
        self.history.append(f"{name} {detail}")

    def run_up(self, stack: str, *, refresh: bool = False, target: bool = False) -> None:
        """Repeats `pulumi up` until it succeeds. Only the first attempt has `--target`."""
        for _ in range(MAX_ATTEMPTS):
            program = self.last_program = render_program(self.model, stack)
            self._get_stack(stack).write_program(program)
            flags = ["--refresh"] * refresh + ["--skip-preview"] * self._can_skip_preview(stack)
            target_flags = self._build_target_flags(stack, program) if target else []
            has_succeeded, needs_refresh = self._run_command(stack, "up", *flags, *target_flags)
            if has_succeeded:
                self.checker.check_applied(stack, is_refreshed=refresh and not target_flags)
                self.model.complete_run(stack)
                self._applied_programs[stack] = program
                return
            refresh, target = refresh or needs_refresh, False
        raise AssertionError(f"`pulumi up` was refused {MAX_ATTEMPTS} times")

    def run_refresh(self, stack: str) -> None:
        self._run_command(stack, "refresh", "--skip-preview")

    def assert_converged(self, stack: str) -> None:
        self.record_event("preview", f"--refresh --expect-no-changes ({stack})")
        self.stacks[stack].run_preview("--refresh", "--expect-no-changes", "--diff")

    def run_destroy(self, stack: str) -> None:
        for guest in self.model.get_guests(stack):
            guest.is_removed = True
        for volume in self.model.get_volumes(stack):
            self.model.remove_volume(volume)
        for _ in range(MAX_ATTEMPTS):
            if self._run_command(stack, "destroy", "--skip-preview", "--continue-on-error")[0]:
                self.checker.check_applied(stack, is_refreshed=True)
                return
        raise AssertionError(f"`pulumi destroy` was refused {MAX_ATTEMPTS} times")

    def _get_stack(self, name: str) -> Stack:
        if name not in self.stacks:
            stack = self.stacks[name] = Stack(self.directory / name, self.hypervisor.uri)
            stack.env |= {"GOMAXPROCS": "1", "PULUMI_SKIP_CHECKPOINTS": "true"}
        return self.stacks[name]

    def _can_skip_preview(self, stack: str) -> bool:
        """Only a preview announces a restart, so a run without one may restart no guest."""
        return not any(
            guest.may_restart
            or guest.is_renamed()
            or any(disk.is_live_only for disk in guest.disks)
            # The provider treats a removed and an added disk as one disk with a new source.
            or (guest.has_removed_disk and not all(disk.target for disk in guest.disks))
            for guest in self.model.get_guests(stack)
            if guest.qemu_id
        )

    def _build_target_flags(self, stack: str, program: Json) -> list[str]:
        """Targets the resources whose declaration changed, and those that may need creating."""
        applied = self._applied_programs[stack]
        names = [name for name in applied | program if applied.get(name) != program.get(name)]
        names += [volume.resource for volume in self.model.get_volumes(stack) if volume.is_missing]
        return [f"--target=**::{name}" for name in names]

    def _run_command(self, stack: str, command: str, *flags: str) -> tuple[bool, bool]:
        """Returns whether it succeeded, and whether a refusal asked for a refresh."""
        model = self.model
        self.record_event(command, f"{' '.join(flags)} ({stack})")
        self.counts.update({f"{command}{flag.partition('=')[0]}" for flag in flags})
        try:
            self.last_output = self.stacks[stack].run_pulumi(command, "--yes", *flags)
            refusals = []
        except CommandError as error:
            self.last_output = error.output
            refusals = parse_refusals(model, self.hypervisor, error.output)
            if not refusals:
                raise
        if model.outage:
            model.outage.restore()
        if command == "up" and not refusals:
            for _, disk in model.iterate_disks():
                disk.is_swapped = False
        diagnostics = parse_diagnostics(self.last_output)
        restarts = [name for name, messages in diagnostics if "needs a restart" in messages]
        self.checker.check_invariant(stack, restarts)
        remedies = [find_remedy(refusal) for refusal in refusals]
        model.outage = None
        for (cause, remedy), refusal in zip(remedies, refusals, strict=True):
            self.record_event(f"refusal:{cause}", refusal.message.strip())
            remedy()
        return not refusals, any(refusal.needs_refresh for refusal in refusals)
