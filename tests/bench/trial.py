"""One run of one scenario by one contender, with its own hypervisor and stack."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from lab import Hypervisor, Stack
from lab.network_proxy import NetworkProxy
from lab.transports import SSH_PORT, generate_ssh_key, start_sshd

from .checks import require_deployed, require_true
from .contenders import OURS, Contender, Deployment, PulumiDeployment, TrialEnvironment
from .declarations import Language
from .direct import DirectClient
from .inputs import ImageCache
from .measurement import Sample, prefault_memory
from .report import Results, Row
from .resources import Program, Resource


@dataclass(frozen=True)
class Scenario:
    """A sequence of dependent operations. Each measured operation is a row."""

    name: str
    run: Callable[["Trial"], None]
    language: Language = "yaml"
    ssh_delay: float = 0
    """If nonzero, the hypervisor is reached over SSH with this round-trip time in seconds."""
    prefault_bytes: int = 0
    """The maximum bytes that guests and the page cache allocate in one operation."""
    is_eligible: Callable[[Contender], bool] = lambda _: True


class Trial(ExitStack):
    def __init__(
        self,
        scenario: Scenario,
        contender: Contender,
        directory: Path,
        images: ImageCache,
        results: Results,
    ) -> None:
        super().__init__()
        self.contender, self.images = contender, images
        self._scenario, self._directory, self._results = scenario, directory, results

    def __enter__(self) -> Self:
        return self

    @cached_property
    def hypervisor(self) -> Hypervisor:
        hypervisor = self.enter_context(Hypervisor())
        # Loads QEMU's capabilities, which a long-running daemon has cached.
        hypervisor.run_virsh("capabilities; domcapabilities --virttype qemu")
        return hypervisor

    @cached_property
    def deployment(self) -> Deployment:
        uri = self._set_up_ssh() if self._scenario.ssh_delay else self.hypervisor.uri
        environment = TrialEnvironment(
            self._directory, self.hypervisor, uri, self._scenario.language
        )
        deployment = self.contender.create_deployment(environment)
        if isinstance(deployment, PulumiDeployment):
            deployment.cache_schema()
        return deployment

    @property
    def pulumi(self) -> PulumiDeployment:
        """For the commands that only the wide suite uses."""
        assert isinstance(self.deployment, PulumiDeployment)
        return self.deployment

    def create_real_stack(self) -> Stack:
        """A stack of this provider whatever the contender, which has no default host."""
        return Stack(
            self._directory / "real", None, home=self._directory.parent / OURS, is_tuned=False
        )

    def deploy_program(self, program: Program, *, may_fail: bool = False) -> Sample:
        """Deploys `program`, and verifies the result on the hypervisor."""
        deployment = self.deployment
        if self._scenario.prefault_bytes:
            prefault_memory(self._scenario.prefault_bytes)
        sample = deployment.deploy_program(program)
        if sample.failed and may_fail:
            sample.add_note("run fails")
            sample.failed = False
        _require_success(sample)
        require_deployed(self.hypervisor, program)
        return sample

    def delete_out_of_band(self, resource: Resource) -> None:
        """Deletes `resource` outside the contender, so that a refresh must detect it."""
        with DirectClient(self.hypervisor) as client:
            client.delete_object(resource)

    def record_sample(self, row: Row, sample: Sample) -> None:
        _require_success(sample)
        self._results.add_sample(row, self.contender.name, sample)

    def _set_up_ssh(self) -> str:
        key, known_hosts, ssh = (self._directory / name for name in ("key", "known_hosts", "ssh"))
        host_key = start_sshd(self.hypervisor, generate_ssh_key(key))
        proxy = self.enter_context(
            NetworkProxy(self.hypervisor, SSH_PORT, delay=self._scenario.ssh_delay)
        )
        known_hosts.write_text(f"[127.0.0.1]:{proxy.port} {host_key}\n")
        # The floor connects from this process, which must not read the user's SSH settings.
        options = ("-F", "none", "-i", str(key), f"-oUserKnownHostsFile={known_hosts}")
        ssh.write_text(f'#!/bin/sh\nexec ssh {shlex.join(options)} -oIdentityAgent=none "$@"\n')
        ssh.chmod(0o755)
        return f"qemu+ssh://ops@127.0.0.1:{proxy.port}/system?command={ssh}"


def _require_success(sample: Sample) -> None:
    require_true(not sample.failed, f"the command succeeded: {sample.output}")
