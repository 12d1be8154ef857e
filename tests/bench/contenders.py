"""The contenders for this provider and for the floor. `peers` has the other providers."""

import json
import re
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from lab import Hypervisor, Process, Stack
from lab.stack import install_plugin

from . import declarations
from .checks import require_true
from .declarations import Language
from .direct import DirectClient, build_seed_content, run_in_parallel
from .measurement import Sample, get_peak_memory, measure_command
from .resources import Program, Resource, Seed, Volume, get_type_name

OURS = "Ours"
FLOOR = "Floor"

_NONINTERACTIVE_FLAGS = ("--yes", "--skip-preview")


@dataclass(frozen=True)
class TrialEnvironment:
    """The directory, hypervisor and language of one trial."""

    directory: Path
    hypervisor: Hypervisor
    uri: str
    language: Language


class Deployment(ABC):
    """The state of one contender in one trial environment."""

    @abstractmethod
    def deploy_program(self, program: Program) -> Sample: ...

    @abstractmethod
    def refresh_and_preview(self, program: Program, deleted: Resource) -> Sample:
        """The preview must plan to recreate `deleted`, which was deleted out of band."""


@dataclass(frozen=True)
class Contender:
    name: str
    create_deployment: Callable[[TrialEnvironment], Deployment]
    plugin: Path
    is_pulumi: bool = True

    @property
    def is_peer(self) -> bool:
        return self.name not in (OURS, FLOOR)

    def measure_startup(self) -> Sample:
        """Starts the plugin as Pulumi does, and measures the time until it prints its port."""
        with socket.create_server(("127.0.0.1", 0)) as engine:
            command = (str(self.plugin), f"127.0.0.1:{engine.getsockname()[1]}")
            start_time = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as plugin:
                try:
                    assert plugin.stdout
                    port = int(plugin.stdout.readline())
                    sample = Sample(time.perf_counter() - start_time, get_peak_memory(plugin.pid))
                    socket.create_connection(("127.0.0.1", port), timeout=10).close()
                finally:
                    plugin.kill()
        return sample


class PulumiDeployment(Deployment):
    def __init__(self, environment: TrialEnvironment, home: Path, plugin: Path) -> None:
        self.environment, self._home, self._plugin = environment, home, plugin
        self.stack = self._create_stack()

    @classmethod
    def create_contender(
        cls, name: str, plugin: Path, directory: Path, version: str | None = None
    ) -> Contender:
        """All its stacks share a `PULUMI_HOME`, where Pulumi caches the schema."""
        home = directory / name
        install_plugin(home, plugin, version)
        return Contender(name, lambda environment: cls(environment, home, plugin), plugin)

    def cache_schema(self) -> None:
        """Runs a preview if Pulumi has not cached the schema yet."""
        if not (self._home / "schemas").exists():
            self._write_program([Volume("warm")])
            self.stack.run_preview()

    def preview_program(self, program: Program) -> Sample:
        self._write_program(program)
        sample = self._measure_command("preview")
        self._require_output(sample, rf"\+ {len(program) + 1} to create")
        return sample

    def deploy_program(self, program: Program) -> Sample:
        self._write_program(program)
        return self._measure_command("up", *_NONINTERACTIVE_FLAGS)

    def refresh_and_preview(self, program: Program, deleted: Resource) -> Sample:
        sample = self._measure_command("preview", "--refresh")
        self._require_output(sample, rf"\+ .* {deleted.name} create")
        return sample

    def refresh_state(self, program: Program, deleted: Resource) -> Sample:
        sample = self._measure_command("refresh", *_NONINTERACTIVE_FLAGS)
        self._require_output(sample, r"- 1 deleted")
        return sample

    def import_resources(self, program: Program) -> Sample:
        """Imports `program` into a new, empty stack."""
        stack = self._create_stack()
        entries = [
            {
                "type": f"libvirt:index/{_get_module_name(resource)}:{get_type_name(resource)}",
                "name": resource.name,
            }
            | {"id": declarations.format_import_id(resource)}
            for resource in program
        ]
        (stack.project / "import.json").write_text(json.dumps({"resources": entries}))
        sample = self._measure_command(
            "import", *_NONINTERACTIVE_FLAGS, "--file=import.json", stack=stack
        )
        self._require_output(sample, rf"= {len(program)} imported")
        return sample

    def destroy_resources(self, program: Program) -> Sample:
        return self._measure_command("destroy", *_NONINTERACTIVE_FLAGS)

    def discover_resources(self, program: Program) -> Sample:
        sample = measure_command(
            lambda: Process(self._plugin, "discover", self.environment.uri), self._plugin
        )
        for resource in program:
            self._require_output(sample, f'_{resource.name}"')
        return sample

    def _write_program(self, program: Program) -> None:
        declarations.write_program(self.stack, program, self.environment.language)

    def _create_stack(self) -> Stack:
        directory = Path(mkdtemp(dir=self.environment.directory))
        stack = Stack(directory, self.environment.uri, home=self._home, is_tuned=False)
        declarations.set_language(stack, self.environment.language)
        return stack

    def _measure_command(self, *arguments: str, stack: Stack | None = None) -> Sample:
        return measure_command(
            lambda: (stack or self.stack).start_command(*arguments), self._plugin
        )

    def _require_output(self, sample: Sample, pattern: str) -> None:
        require_true(re.search(pattern, sample.output), f"`{pattern}` is in:\n{sample.output}")


class FloorDeployment(PulumiDeployment):
    """Pulumi with the no-op provider, followed by the direct libvirt calls and their connection."""

    def __init__(self, environment: TrialEnvironment, home: Path, plugin: Path) -> None:
        super().__init__(environment, home, plugin)
        self._deployed: Program = []

    def deploy_program(self, program: Program) -> Sample:
        for seed in program:
            if isinstance(seed, Seed):
                build_seed_content(seed)
        before, self._deployed = self._deployed, program
        return self._add_direct_calls(
            super().deploy_program(program), lambda client: client.apply_changes(before, program)
        )

    def refresh_and_preview(self, program: Program, deleted: Resource) -> Sample:
        return self._add_direct_reads(
            self._measure_command("preview", "--refresh"), program, deleted
        )

    def refresh_state(self, program: Program, deleted: Resource) -> Sample:
        return self._add_direct_reads(
            self._measure_command("refresh", *_NONINTERACTIVE_FLAGS), program, deleted
        )

    def import_resources(self, program: Program) -> Sample:
        return self._add_direct_reads(super().import_resources(program), program)

    def destroy_resources(self, program: Program) -> Sample:
        self._deployed = []
        return self._add_direct_calls(
            super().destroy_resources(program),
            lambda client: run_in_parallel(program, client.delete_object),
        )

    def discover_resources(self, program: Program) -> Sample:
        return self._add_direct_reads(Sample(0), program)

    def _add_direct_reads(
        self, sample: Sample, program: Program, deleted: Resource | None = None
    ) -> Sample:
        present = [resource for resource in program if resource != deleted]
        return self._add_direct_calls(
            sample, lambda client: run_in_parallel(present, client.read_xml)
        )

    def _add_direct_calls(
        self, sample: Sample, make_calls: Callable[[DirectClient], None]
    ) -> Sample:
        start_time = time.perf_counter()
        with DirectClient(self.environment.hypervisor, self.environment.uri) as client:
            make_calls(client)
            sample.direct_seconds = time.perf_counter() - start_time
        sample.seconds += sample.direct_seconds
        return sample


def _get_module_name(resource: Resource) -> str:
    return get_type_name(resource)[0].lower() + get_type_name(resource)[1:]
