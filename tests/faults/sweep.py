"""Runs scenarios with a fault at each of their libvirt calls.

Each instance reaches the hypervisor through its own `FaultProxy`, so one `pulumi up` injects many
faults. Recovery uses only `pulumi up` and the commands and inputs that its errors suggest. The
instance must then equal the baseline, which is an instance of the same scenario without a fault.
"""

import json
import random
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count, cycle, product, zip_longest

from lab import CommandError, Hypervisor, Stack, run_command
from lab.fault_proxy import Disconnect, FaultProxy
from lab.plugin import PANIC_MESSAGE, Plugin
from lab.programs import declare_resource, format_urn
from lab.stack import Json, parse_diagnostics

from .scenarios import Instance, Scenario, create_dependencies, create_disk_files

OPERATIONS = ("create", "update", "delete")
PLUGIN_KILLED = "after the call, with the plugin killed"
FAULTS: list[Disconnect | str] = [*Disconnect, PLUGIN_KILLED]

_MAX_RECOVERY_RUNS = 3
_SUGGESTED_COMMAND = re.compile(r"`((?:pulumi import|virsh .*? vol-delete) [^`]+)`")
_SUGGESTED_INPUT = re.compile(r"set `(\w+): true`")


@dataclass(frozen=True)
class FaultPoint:
    """A `fault` at one occurrence of the libvirt procedure number `procedure`.

    The other calls are not matched, because they vary: all connections to a host share one scan of
    its storage, which only one instance's proxy sees.
    """

    check_calls: tuple[int, ...]
    """The calls of Check and Diff, which must pass before `occurrence` starts to count."""
    procedure: int
    occurrence: int
    fault: Disconnect | str

    def list_trigger_calls(self) -> list[int]:
        """The calls after which the fault is injected.

        Check may make more calls than `check_calls`. Update starts with the same lookup as Check,
        so waiting for that lookup to repeat keeps the fault out of Check.
        """
        update_calls = Counter(self.check_calls[:1]) | Counter({self.procedure: self.occurrence})
        return [*self.check_calls, *update_calls.elements()]

    def __str__(self) -> str:
        description = self.fault.value if isinstance(self.fault, Disconnect) else self.fault
        return f"call {self.occurrence} of procedure {self.procedure}, {description}"


@dataclass(frozen=True)
class Baseline:
    """The result of one operation without a fault."""

    points: list[FaultPoint]
    snapshot: list[str]


PointsByOperation = Mapping[str, FaultPoint]
Baselines = Mapping[Scenario, Mapping[str, Baseline]]


@dataclass(frozen=True)
class Trial:
    """One instance of a scenario, with at most one fault in each operation."""

    scenario: Scenario
    instance: Instance
    proxy: FaultProxy
    points: PointsByOperation
    suggested_inputs: Json = field(default_factory=dict)
    """The inputs that an error message has told the user to set."""

    def declare_resource_after(self, operation: str) -> Json:
        inputs = self.scenario.build_inputs(self.instance) | self.suggested_inputs
        if operation == "update":
            inputs |= self.scenario.build_changes(self.instance)
        return declare_resource(self.scenario.kind, host=self.proxy.uri, **inputs)


def select_points(
    baselines: Mapping[str, Baseline], generator: random.Random, *, is_exhaustive: bool
) -> list[PointsByOperation]:
    """The points of each trial: all of them, or each of `FAULTS` once in each operation."""
    columns = []
    for operation in OPERATIONS:
        points = baselines[operation].points
        if not is_exhaustive:
            points = _sample_points(points, generator)
        columns.append(generator.sample(points, len(points)))
    return [
        {operation: point for operation, point in zip(OPERATIONS, row, strict=True) if point}
        for row in zip_longest(*columns)
    ]


class Sweep:
    def __init__(self, hypervisor: Hypervisor, stack: Stack) -> None:
        self.injected_counts: Counter[tuple[Scenario, str]] = Counter()
        """The number of injected faults, by scenario and operation."""
        self.missed_points: list[str] = []
        """A description of each point whose calls did not recur."""
        self._hypervisor, self._stack = hypervisor, stack
        self._instance_numbers = count(100)
        # Otherwise Pulumi rewrites the whole state after each step.
        stack.env["PULUMI_SKIP_CHECKPOINTS"] = "true"
        create_dependencies(hypervisor, stack)

    def record_baselines(self, scenarios: list[Scenario]) -> Baselines:
        """Runs each operation without a fault, and records its calls and its result."""
        baselines: dict[Scenario, dict[str, Baseline]] = {scenario: {} for scenario in scenarios}
        with ExitStack() as proxies:
            trials = [self._create_trial(proxies, scenario, {}) for scenario in scenarios]
            for operation in OPERATIONS:
                check_calls = self._record_check_calls(trials) if operation == "update" else {}
                self._write_program(trials, operation)
                self._stack.run_up("--parallel=1")
                for trial in trials:
                    skipped_calls = check_calls.get(trial.scenario, Counter())
                    points = _list_points(Counter(trial.proxy.calls), skipped_calls)
                    trial.proxy.calls.clear()
                    snapshot = trial.scenario.capture_snapshot(self._hypervisor, trial.instance)
                    label = f"the {operation} of a {trial.scenario.kind}"
                    assert points, f"{label} has no fault point"
                    earlier = [baseline.snapshot for baseline in baselines[trial.scenario].values()]
                    assert snapshot not in earlier, f"the snapshot does not detect {label}"
                    baselines[trial.scenario][operation] = Baseline(points, snapshot)
        return baselines

    def run_batch(
        self, batch: Iterable[tuple[Scenario, PointsByOperation]], baselines: Baselines
    ) -> None:
        """Creates, updates and deletes an instance for each item of `batch`, with its faults."""
        with ExitStack() as proxies:
            trials = [self._create_trial(proxies, scenario, points) for scenario, points in batch]
            for operation in OPERATIONS:
                domain_ids = self._list_live_domain_ids(trials)
                self._inject_faults(trials, operation)
                self._run_recovery(trials, operation)
                self._stack.assert_clean()
                differences = list(self._find_differences(trials, operation, baselines))
                assert not differences, "\n".join(differences)
                if operation == "update":
                    assert self._list_live_domain_ids(trials) == domain_ids, "a guest restarted"

    def _create_trial(
        self, proxies: ExitStack, scenario: Scenario, points: PointsByOperation
    ) -> Trial:
        instance = Instance(next(self._instance_numbers))
        create_disk_files(self._hypervisor, instance)
        scenario.create_dependencies(self._hypervisor, instance)
        proxy = FaultProxy(self._hypervisor, self._hypervisor.directory / instance.name)
        return Trial(scenario, instance, proxies.enter_context(proxy), points)

    def _write_program(self, trials: list[Trial], operation: str) -> None:
        declared = [] if operation == "delete" else trials
        resources = {t.instance.name: t.declare_resource_after(operation) for t in declared}
        self._stack.write_program(resources)

    def _record_check_calls(self, trials: list[Trial]) -> dict[Scenario, Counter[int]]:
        """The calls of Check and Diff before each update.

        They get no fault, because a failed Check would abort the run for all trials.
        """
        export = self._stack.run_pulumi("stack", "export", "--show-secrets")
        resources = json.loads(export, object_hook=_decode_secret)["deployment"]["resources"]
        states = {resource["urn"]: resource for resource in resources}
        check_calls = {}
        with Plugin(self._stack.project, self._hypervisor.uri) as plugin:
            for trial in trials:
                state = states[format_urn(trial.scenario.kind, trial.instance.name)]
                inputs = trial.declare_resource_after("update")["properties"]
                # The second pass reuses the storage scan of the first, as most trials do.
                for _ in range(2):
                    trial.proxy.calls.clear()
                    plugin.call_diff(state, plugin.check_update(state, inputs))
                check_calls[trial.scenario] = Counter(trial.proxy.calls)
                trial.proxy.calls.clear()
        return check_calls

    def _inject_faults(self, trials: list[Trial], operation: str) -> None:
        points = [(trial, trial.points[operation]) for trial in trials if operation in trial.points]
        for trial, point in points:
            fault = point.fault
            disconnect = fault if isinstance(fault, Disconnect) else Disconnect.AFTER_PERMANENT
            trial.proxy.schedule_fault(point.list_trigger_calls(), disconnect)
        previous_state = self._stack.export_state()
        self._write_program(trials, operation)
        try:
            self._stack.run_up("--continue-on-error")
        except CommandError as error:
            if PANIC_MESSAGE in error.output:
                raise
        killed_urns = set()
        for trial, point in points:
            if trial.proxy.has_injected_fault:
                self.injected_counts[trial.scenario, operation] += 1
                if point.fault == PLUGIN_KILLED:
                    killed_urns.add(format_urn(trial.scenario.kind, trial.instance.name))
            else:
                self.missed_points.append(_describe_trial(trial, operation))
            trial.proxy.clear_fault()
        if killed_urns:
            self._revert_state(killed_urns, previous_state)

    def _revert_state(self, urns: set[str], previous_state: Json) -> None:
        """A killed plugin sends no response, so `urns` keep their `previous_state`."""
        state = self._stack.export_state()
        state["resources"] = [r for r in state["resources"] if r["urn"] not in urns]
        state["resources"] += [r for r in previous_state.get("resources", []) if r["urn"] in urns]
        self._run_with_file({"version": 3, "deployment": state}, "stack", "import")

    def _run_recovery(self, trials: list[Trial], operation: str) -> None:
        """Repeats `pulumi up`, but only if each error of the last run suggested a remedy."""
        for run_number in range(1, _MAX_RECOVERY_RUNS + 1):
            try:
                self._stack.run_up("--continue-on-error")
                return
            except CommandError as error:
                if run_number == _MAX_RECOVERY_RUNS or not _has_only_suggestions(error.output):
                    for trial in trials:
                        if f"({trial.instance.name}):" in error.output:
                            error.add_note(_describe_trial(trial, operation))
                    raise
                self._apply_suggestions(error.output, trials)
                self._write_program(trials, operation)

    def _apply_suggestions(self, output: str, trials: list[Trial]) -> None:
        for trial, line in product(trials, output.splitlines()):
            if f"named `{trial.instance.name}`" in line:
                trial.suggested_inputs.update(dict.fromkeys(_SUGGESTED_INPUT.findall(line), True))
        imports = []
        for words in map(shlex.split, set(_SUGGESTED_COMMAND.findall(output))):
            if words[0] == "virsh":
                run_command(*words)
            else:
                imports.append(dict(zip(("type", "name", "id"), words[2:], strict=True)))
        if imports:
            flags = ("--yes", "--skip-preview", "--protect=false", "--generate-code=false")
            self._run_with_file({"resources": imports}, "import", *flags)

    def _run_with_file(self, content: Json, *command: str) -> None:
        file = self._stack.project / "argument.json"
        file.write_text(json.dumps(content))
        self._stack.run_pulumi(*command, "--file", file)

    def _list_live_domain_ids(self, trials: list[Trial]) -> set[str]:
        """The id and the name of each domain that must not restart. A restart changes its id."""
        names = {trial.instance.name for trial in trials if trial.scenario.is_live}
        rows = self._hypervisor.run_virsh("list", "--id", "--name").splitlines()
        return {row.strip() for row in rows if row.split()[-1] in names}

    def _find_differences(
        self, trials: list[Trial], operation: str, baselines: Baselines
    ) -> Iterator[str]:
        for trial in trials:
            scenario, instance = trial.scenario, trial.instance
            expected = Counter(baselines[scenario][operation].snapshot)
            actual = Counter(scenario.capture_snapshot(self._hypervisor, instance))
            missing, unexpected = expected - actual, actual - expected
            create_point = trial.points.get("create")
            was_create_killed = create_point and create_point.fault == PLUGIN_KILLED
            if was_create_killed and "name" not in scenario.build_inputs(instance):
                # The next run generated another name. The orphan is either marked or complete.
                complete = baselines[scenario]["create"].snapshot
                unexpected -= Counter(["unfinished"] if "unfinished" in unexpected else complete)
            if missing or unexpected:
                description = _describe_trial(trial, operation)
                yield f"{description}: missing {list(missing)}, unexpected {list(unexpected)}"


def _decode_secret(value: Json) -> Json:
    """Converts a secret of `stack export --show-secrets` to its gRPC form."""
    return Plugin.wrap_secret(json.loads(value["plaintext"])) if "plaintext" in value else value


def _list_points(calls: Counter[int], check_calls: Counter[int]) -> list[FaultPoint]:
    """Each of `FAULTS` at each of `calls` that is not one of `check_calls`."""
    return [
        FaultPoint(tuple(check_calls.elements()), procedure, occurrence, fault)
        for procedure, call_count in sorted((calls - check_calls).items())
        for occurrence, fault in product(range(1, call_count + 1), FAULTS)
    ]


def _sample_points(points: list[FaultPoint], generator: random.Random) -> list[FaultPoint]:
    """One point for each of `FAULTS`, at distinct procedures, so that repeated reads count once."""
    procedures = sorted({point.procedure for point in points})
    generator.shuffle(procedures)
    return [
        generator.choice([p for p in points if (p.fault, p.procedure) == target])
        for target in zip(FAULTS, cycle(procedures))
    ]


def _describe_trial(trial: Trial, operation: str) -> str:
    point = trial.points.get(operation, "no fault")
    return f"{trial.scenario.kind} {trial.instance.name}, {operation}, {point}"


def _has_only_suggestions(output: str) -> bool:
    """Whether `output` suggests a command or an input, and does so for each failed resource."""
    errors = [messages for _, messages in parse_diagnostics(output) if "error: " in messages]
    return all(
        _SUGGESTED_COMMAND.search(e) or _SUGGESTED_INPUT.search(e) for e in [output, *errors]
    )
