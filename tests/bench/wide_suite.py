"""The scenarios that compare every feature with the floor."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lab import HttpServer
from lab.programs import GIB, MIB

from .busy_host import measure_guards
from .checks import require_absent
from .contenders import OURS, Contender
from .direct import DirectClient
from .inputs import COMPRESSIBLE_BYTES, COMPRESSORS, DATA_BYTES
from .main_suite import (
    declare_running_domains,
    declare_stopped_domains,
    measure_hot_plug,
    measure_uncached_download,
)
from .migration import LARGE_BYTES, measure_backup, measure_migration, measure_storage_move
from .mirror import MirroredImage
from .report import Row
from .resources import (
    Domain,
    Entry,
    Network,
    Pool,
    Program,
    Resource,
    Secret,
    Seed,
    Volume,
    get_type_name,
)
from .snapshots import measure_snapshot
from .trial import Scenario, Trial

_RESOURCES_PER_TYPE = 4
_SSH_DELAY = 0.03
_OVER_SSH = "SSH with 30 ms round trips"
_UNMANAGED_NETWORK = Network("theirs")

Variants = Callable[[int], tuple[Resource, Resource]]
"""Returns the nth resource of a type, before and after an edit."""

_VARIANTS: list[Variants] = [
    lambda n: (pool := Pool(f"pool{n}"), replace(pool, autostart=False)),
    lambda n: (volume := Volume(f"disk{n}"), replace(volume, size=2 * GIB)),
    lambda n: (seed := Seed(f"seed{n}", "CloudInitDisk"), replace(seed, hostname="second")),
    lambda n: (seed := Seed(f"seed{n}", "Ignition"), replace(seed, hostname="second")),
    lambda n: (seed := Seed(f"seed{n}", "Combustion"), replace(seed, hostname="second")),
    lambda n: (net := Network(f"net{n}", n), replace(net, gateway_name="gateway")),
    lambda n: (
        entry := Entry(f"host{n}", "DhcpReservation", _UNMANAGED_NETWORK, n),
        replace(entry, suffix="new"),
    ),
    lambda n: (
        entry := Entry(f"host{n}", "DnsRecord", _UNMANAGED_NETWORK, n),
        replace(entry, suffix="new"),
    ),
    lambda n: (secret := Secret(f"secret{n}"), replace(secret, value="hush-second")),
    lambda n: (domain := Domain(f"vm{n}", max_vcpu=2), replace(domain, vcpu=2)),
]


def _run_lifecycle(variants: Variants, trial: Trial) -> None:
    first, edited = ([variants(n)[stage] for n in range(_RESOURCES_PER_TYPE)] for stage in (0, 1))
    if isinstance(first[0], Entry):
        with DirectClient(trial.hypervisor) as client:
            client.apply_changes([], [_UNMANAGED_NETWORK])
    subject = f"{_RESOURCES_PER_TYPE} of {get_type_name(first[0])}"
    _measure_preview(trial, subject, first)
    trial.record_sample(Row(f"{subject}: create"), trial.deploy_program(first))
    trial.record_sample(Row(f"{subject}: update"), trial.deploy_program(edited))
    trial.record_sample(Row(f"{subject}: import"), trial.pulumi.import_resources(edited))
    _measure_refresh_and_destroy(trial, subject, edited)


def _measure_preview(trial: Trial, subject: str, program: Program) -> None:
    sample = trial.pulumi.preview_program(program)
    require_absent(trial.hypervisor, program)
    trial.record_sample(Row(f"{subject}: preview"), sample)


def _measure_refresh_and_destroy(trial: Trial, subject: str, program: Program) -> None:
    *rest, deleted = program
    trial.delete_out_of_band(deleted)
    trial.record_sample(Row(f"{subject}: refresh"), trial.pulumi.refresh_state(program, deleted))
    sample = trial.pulumi.destroy_resources(rest)
    require_absent(trial.hypervisor, program)
    trial.record_sample(Row(f"{subject}: destroy"), sample)


def _run_language(name: str, trial: Trial) -> None:
    trial.record_sample(
        Row(f"{name}: create one volume"), trial.deploy_program(declare_stopped_domains(100)[:1])
    )
    trial.record_sample(
        Row(f"{name}: grow that to 100 resources"),
        trial.deploy_program(declare_stopped_domains(100)),
    )
    program = [Volume("disk0", 2 * GIB), *declare_stopped_domains(100)[1:]]
    trial.record_sample(Row(f"{name}: update one of those"), trial.deploy_program(program))
    _measure_refresh_and_destroy(trial, f"{name}, 100 resources", program)


def _run_scaling(trial: Trial) -> None:
    # With 1,000 resources, checkpoints take minutes and would dominate the provider's time.
    trial.pulumi.stack.env["PULUMI_SKIP_CHECKPOINTS"] = "true"
    row = None
    for count in 10, 100, 1000:
        subject, program = f"{count:,} resources, no checkpoints", declare_stopped_domains(count)
        # Fixed costs would understate the growth from 10 resources.
        row = Row(f"{subject}: create", tenth_scale_row=row if count == 1000 else None)
        trial.record_sample(row, trial.deploy_program(program))
        trial.record_sample(Row(f"{subject}: `discover`"), trial.pulumi.discover_resources(program))
        _measure_refresh_and_destroy(trial, subject, program)


def _run_decompression(trial: Trial) -> None:
    program: list[Resource] = []
    for compressor in COMPRESSORS:
        program = [
            *program,
            Volume(compressor, image=trial.images.get_compressed_image(compressor)),
        ]
        row = Row(f"Upload {COMPRESSIBLE_BYTES // MIB} MiB packed by {compressor}", memory_mib=64)
        trial.record_sample(row, trial.deploy_program(program))


def _run_host_copies(trial: Trial) -> None:
    mirror = MirroredImage(
        trial.enter_context(HttpServer(trial.hypervisor)), trial.images.get_dense_image(), math.inf
    )
    original = Volume("original", image=mirror.image, is_downloaded_by_host=True)
    trial.record_sample(
        Row(f"Download {DATA_BYTES // MIB} MiB on the host"), trial.deploy_program([original])
    )
    clone = Volume("clone", image=mirror.image, clone_source=original)
    trial.record_sample(
        Row(f"Clone {DATA_BYTES // MIB} MiB"), trial.deploy_program([original, clone])
    )


def _run_high_latency_download(trial: Trial) -> None:
    mirror = MirroredImage(
        trial.enter_context(HttpServer()), trial.images.get_dense_image(), delay=0.1
    )
    title = f"{DATA_BYTES // MIB} MiB from a mirror that also takes 100 ms over each answer"
    sample = measure_uncached_download(trial, [mirror], [Volume("far", image=mirror.image)])
    trial.record_sample(Row(title, memory_mib=64, condition="at most 4 connections"), sample)


def _run_parallel_uploads(trial: Trial) -> None:
    # Pulumi's default parallelism depends on the CPU count.
    trial.pulumi.stack.env["PULUMI_PARALLEL"] = "16"
    program = [Volume(f"image{n}", image=trial.images.get_compressible_image()) for n in range(16)]
    row = Row(f"16 uploads of {COMPRESSIBLE_BYTES // MIB} MiB at once", memory_mib=64)
    trial.record_sample(row, trial.deploy_program(program))


def _run_ssh_upload(trial: Trial) -> None:
    row = Row(f"{_OVER_SSH}: upload {DATA_BYTES // MIB} MiB", memory_mib=64)
    trial.record_sample(
        row, trial.deploy_program([Volume("image", image=trial.images.get_dense_image())])
    )


def _run_ssh_boot(trial: Trial) -> None:
    title = f"{_OVER_SSH}: one VM with image, overlay, seed and network, until it has an IP"
    trial.record_sample(Row(title), trial.deploy_program(declare_running_domains(1)))
    trial.record_sample(
        Row(f"{_OVER_SSH}: destroy those"),
        trial.pulumi.destroy_resources(declare_running_domains(1)),
    )
    require_absent(trial.hypervisor, declare_running_domains(1))


def _run_ssh_hot_plug(trial: Trial) -> None:
    row = Row(f"{_OVER_SSH}: add a disk and a vCPU to a running VM", condition="no reboot")
    trial.record_sample(row, measure_hot_plug(trial))


def _run_ssh_stopped_domains(count: int, subject: str, trial: Trial) -> None:
    subject, program = f"{_OVER_SSH}, {subject}", declare_stopped_domains(count)
    _measure_preview(trial, subject, program)
    trial.record_sample(Row(f"{subject}: create"), trial.deploy_program(program))
    trial.record_sample(Row(f"{subject}: `discover`"), trial.pulumi.discover_resources(program))
    trial.record_sample(Row(f"{subject}: import"), trial.pulumi.import_resources(program))
    _measure_refresh_and_destroy(trial, subject, program)


def _is_ours(contender: Contender) -> bool:
    return contender.name == OURS


SCENARIOS = [
    *(
        Scenario(get_type_name(variants(0)[0]), partial(_run_lifecycle, variants))
        for variants in _VARIANTS
    ),
    Scenario("yaml", partial(_run_language, "YAML")),
    Scenario("typescript", partial(_run_language, "TypeScript"), language="typescript"),
    Scenario("python", partial(_run_language, "Python"), language="python"),
    Scenario("unpack", _run_decompression),
    Scenario("copies", _run_host_copies, prefault_bytes=2 * GIB),
    Scenario("far-mirror", _run_high_latency_download, prefault_bytes=2 * GIB),
    Scenario("uploads", _run_parallel_uploads, prefault_bytes=2 * GIB),
    *(
        scenario
        for suffix, length in (("", DATA_BYTES), ("-large", LARGE_BYTES))
        for scenario in (
            Scenario(f"migrate{suffix}", partial(measure_migration, length, False)),
            Scenario(f"migrate-overlay{suffix}", partial(measure_migration, length, True)),
            Scenario(f"move-disk{suffix}", partial(measure_storage_move, length)),
            Scenario(f"backup{suffix}", partial(measure_backup, length)),
            Scenario(f"snapshot{suffix}", partial(measure_snapshot, length)),
        )
    ),
    Scenario("scale", _run_scaling),
    Scenario("empty-host", partial(measure_guards, 0, 0), is_eligible=_is_ours),
    Scenario("busy-host", partial(measure_guards, 1000, 5000), is_eligible=_is_ours),
    Scenario("ssh-guest", _run_ssh_boot, ssh_delay=_SSH_DELAY),
    Scenario("ssh-upload", _run_ssh_upload, ssh_delay=_SSH_DELAY, prefault_bytes=GIB),
    Scenario("ssh-live", _run_ssh_hot_plug, ssh_delay=_SSH_DELAY),
    Scenario(
        "ssh-1",
        partial(_run_ssh_stopped_domains, 2, "a stopped VM and its volume"),
        ssh_delay=_SSH_DELAY,
    ),
    Scenario(
        "ssh-100", partial(_run_ssh_stopped_domains, 100, "100 resources"), ssh_delay=_SSH_DELAY
    ),
]
