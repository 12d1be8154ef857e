"""Chooses the operations, edits and Pulumi commands of one seed."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..model import NotApplicableError
from .edits import (
    EDITS,
    SECOND_STACK_EDITS,
    add_empty_volume,
    add_guest,
    rename_volume_without_alias,
)
from .model import FIRST_STACK, FORMATS, SECOND_STACK
from .operations import (
    OPERATIONS,
    move_file_temporarily,
    recreate_in_second_stack,
    stop_pool,
    unmount_pool,
)
from .runner import Runner

Action = Callable[..., str]

MAX_ADDITIONAL_RUNS = 2
SAMPLE_SIZE = 4
"""The seeds from 1 to this one together give priority to every action. Later ones give none."""
_ACTIONS: list[Action] = [
    *OPERATIONS,
    *EDITS,
    stop_pool,
    unmount_pool,
    move_file_temporarily,
    rename_volume_without_alias,
]
_SECOND_STACK_ACTIONS: list[Action] = [recreate_in_second_stack, *SECOND_STACK_EDITS]


class Sequence:
    def __init__(self, runner: Runner, seed: int) -> None:
        self.runner, self.model, self.seed = runner, runner.model, seed
        self.has_second_stack = seed % SAMPLE_SIZE == 0
        actions = _ACTIONS[seed % SAMPLE_SIZE :: SAMPLE_SIZE]
        actions += _SECOND_STACK_ACTIONS * self.has_second_stack
        self.pending_actions = actions if seed <= SAMPLE_SIZE else []
        """The actions that have priority in this seed and have not been possible yet."""

    def run_sequence(self, run_count: int) -> None:
        """Adds runs to `run_count` while an action that has priority is pending."""
        runner = self.runner
        self._create_first_stack()
        if self.pending_actions:
            # Out-of-band operations make some edits impossible.
            self._perform_actions(EDITS, 5, self.model)
            runner.run_up(FIRST_STACK)
        for run_index in range(run_count + MAX_ADDITIONAL_RUNS):
            # The order of parallel errors then cannot influence the choices of later runs.
            self.model.random.seed(f"{self.seed}/{run_index}")
            runner.history.append(f"--- run {run_index + 1}")
            self._perform_changes()
            is_last_run = run_index + 1 == run_count + MAX_ADDITIONAL_RUNS
            if is_last_run or (run_index + 1 >= run_count and not self.pending_actions):
                break
            draw_boolean = self.model.draw_boolean
            runner.run_up(FIRST_STACK, refresh=draw_boolean(0.25), target=draw_boolean(0.6))
        runner.counts.update(f"impossible:{action.__name__}" for action in self.pending_actions)
        # The last run must repair all drift.
        runner.run_up(FIRST_STACK, refresh=True)
        for stack in reversed(runner.stacks):
            runner.assert_converged(stack)
        for stack in reversed(runner.stacks):
            runner.run_destroy(stack)

    def _create_first_stack(self) -> None:
        model = self.model
        model.random.seed(self.seed)
        for is_running in (True, False):
            guest = add_guest(model, FIRST_STACK, is_running)
            for image_format in FORMATS:
                model.attach_volume(guest, add_empty_volume(model, image_format))
        for image_format in FORMATS:
            add_empty_volume(model, image_format)
        self.runner.run_up(FIRST_STACK)

    def _perform_changes(self) -> None:
        model, runner = self.model, self.runner
        host_arguments = (model, runner.hypervisor)
        # These come first, since later operations often make them impossible.
        if not self._perform_with_probability(unmount_pool, 0.08, *host_arguments):
            self._perform_with_probability(move_file_temporarily, 0.05, *host_arguments)
        if model.outage and model.draw_boolean(0.3):
            runner.run_up(FIRST_STACK, refresh=True)
        elif model.outage:
            runner.run_refresh(FIRST_STACK)

        self._perform_actions(OPERATIONS, 5, *host_arguments)
        runner.checker.check_invariant(FIRST_STACK)
        if self.has_second_stack:
            self._run_second_stack()
        if model.draw_boolean(0.1):
            runner.run_refresh(FIRST_STACK)

        self._perform_actions(EDITS, 6, model)
        self._perform_with_probability(rename_volume_without_alias, 0.1, model)
        self._perform_with_probability(stop_pool, 0.05, *host_arguments)

    def _run_second_stack(self) -> None:
        model, runner = self.model, self.runner
        if not model.get_guests(SECOND_STACK):
            add_guest(model, SECOND_STACK, is_running=model.draw_boolean())
        self._perform_with_probability(recreate_in_second_stack, 0.3, model, runner.hypervisor)
        self._perform_actions(SECOND_STACK_EDITS, 2, model)
        runner.run_up(SECOND_STACK)

    def _perform_action(self, action: Action, *arguments: object) -> bool:
        """Returns whether it was possible."""
        with suppress(NotApplicableError):
            self.runner.record_event(action.__name__, action(*arguments))
            self.pending_actions = [other for other in self.pending_actions if other is not action]
            return True
        return False

    def _perform_with_probability(
        self, action: Action, probability: float, *arguments: object
    ) -> bool:
        is_chosen = self.model.draw_boolean(probability) or action in self.pending_actions
        return is_chosen and self._perform_action(action, *arguments)

    def _perform_actions(self, weights: Mapping[Any, int], count: int, *arguments: object) -> None:
        """Performs up to `count` actions, of which pending ones come first."""
        actions = [action for action in self.pending_actions if action in weights]
        actions += self.model.random.choices(list(weights), list(weights.values()), k=10 * count)
        for action in actions:
            if count and self._perform_action(action, *arguments):
                count -= 1
