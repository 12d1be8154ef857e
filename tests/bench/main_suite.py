"""The scenarios in which this provider is compared with others."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from lab import Guest, GuestReport, HttpServer, wait_until
from lab.programs import GIB, MIB
from lab.volumes import get_allocated_bytes

from .checks import require_true
from .contenders import FLOOR
from .inputs import DATA_BYTES
from .measurement import Sample
from .mirror import MirroredImage
from .report import Row
from .resources import Domain, Image, Network, Program, Resource, Seed, Volume
from .trial import Scenario, Trial

_MAX_CONNECTIONS = 4
_MAX_TRANSFER_MEMORY_MIB = 64
_CONNECTION_CONDITION = f"at most {_MAX_CONNECTIONS} connections per image"


def declare_stopped_domains(resource_count: int) -> Program:
    """`resource_count` resources: stopped domains, each with a volume."""
    disks = [Volume(f"disk{n}") for n in range(resource_count // 2)]
    return [*disks, *(Domain(f"vm{n}", (disk,)) for n, disk in enumerate(disks))]


def declare_running_domains(count: int, *, boots_kernel: bool = False) -> list[Resource]:
    """`count` running domains, preceded by their dependencies."""
    image = Volume("image", image=Image(Guest().image, str(Guest().image)))
    net = Network("net")
    roots = [Volume(f"root{n}", base=image) for n in range(count)]
    seeds = [Seed(f"seed{n}", hostname=f"vm{n}") for n in range(count)]
    domains = [
        Domain(f"vm{n}", (roots[n],), network=net, seed=seeds[n], boots_kernel=boots_kernel)
        for n in range(count)
    ]
    return [image, net, *roots, *seeds, *domains]


def measure_hot_plug(trial: Trial) -> Sample:
    """Adds a disk and a vCPU to a running domain."""
    *rest, domain = declare_running_domains(1)
    assert isinstance(domain, Domain)
    domain, data, hypervisor = replace(domain, max_vcpu=2), Volume("data"), trial.hypervisor

    def try_get_report() -> GuestReport | None:
        # A replaced guest may have a different address at the next attempt.
        with suppress(TimeoutError):
            return hypervisor.get_guest_report(hypervisor.wait_for_address(domain.name), timeout=1)
        return None

    trial.deploy_program([*rest, domain])
    before, uuid = (
        wait_until("the guest", try_get_report),
        hypervisor.run_virsh("domuuid", domain.name),
    )

    def get_report_after_hot_plug() -> GuestReport | None:
        report = try_get_report()
        has_disk = report and len(report["disks"]) == len(before["disks"]) + 1
        return report if report and has_disk and report["cpus"] == 2 else None

    larger = replace(domain, vcpu=2, disks=(*domain.disks, data))
    sample = trial.deploy_program([*rest, data, larger], may_fail=trial.contender.is_peer)
    after = wait_until("the guest to see its disk and its vCPU", get_report_after_hot_plug)
    if hypervisor.run_virsh("domuuid", domain.name) != uuid:
        sample.add_note("replaced", meets_condition=False)
    elif after["bootId"] != before["bootId"]:
        sample.add_note("rebooted", meets_condition=False)
    else:
        sample.add_note("same boot")
    return sample


def _run_hot_plug(trial: Trial) -> None:
    row = Row("Add a disk and a vCPU to a running VM", times_best_peer=25, condition="no reboot")
    trial.record_sample(row, measure_hot_plug(trial))


def _run_sparse_upload(trial: Trial) -> None:
    sample = trial.deploy_program([Volume("sparse", image=trial.images.get_sparse_image())])
    allocated_bytes = get_allocated_bytes(trial.hypervisor, "sparse")
    # File system metadata adds to the allocation.
    sample.add_note(
        f"{allocated_bytes / MIB:.0f} MiB on disk",
        meets_condition=allocated_bytes <= DATA_BYTES + MIB,
    )
    row = Row(
        "Upload an 8 GiB raw image holding 400 MiB",
        times_best_peer=10,
        memory_mib=_MAX_TRANSFER_MEMORY_MIB,
        condition="400 MiB on disk",
    )
    trial.record_sample(row, sample)


def _run_stopped_domains(trial: Trial) -> None:
    program = declare_stopped_domains(100)
    trial.record_sample(
        Row("Create 50 volumes and 50 stopped VMs", times_best_peer=7),
        trial.deploy_program(program),
    )
    trial.delete_out_of_band(program[-1])
    row = Row("Refresh and preview those 100 resources", percent_over_floor=15)
    trial.record_sample(row, trial.deployment.refresh_and_preview(program, program[-1]))


def _measure_download(trial: Trial, mirrors: Sequence[MirroredImage], program: Program) -> Sample:
    for mirror in mirrors:
        mirror.peak_connection_count = mirror.sent_bytes = 0
    sample = trial.deploy_program(program)
    if peak := max(mirror.peak_connection_count for mirror in mirrors):
        sample.add_note(
            f"{peak} connection{'s' * (peak != 1)}", meets_condition=peak <= _MAX_CONNECTIONS
        )
    return sample


def measure_uncached_download(
    trial: Trial, mirrors: Sequence[MirroredImage], program: Program
) -> Sample:
    sample = _measure_download(trial, mirrors, program)
    # The floor uploads the mirror's own file.
    are_sent = (
        all(mirror.sent_bytes >= DATA_BYTES for mirror in mirrors) or trial.contender.name == FLOOR
    )
    require_true(are_sent, "the images came from the mirror")
    return sample


def _build_transfer_row(title: str, times_best_peer: float) -> Row:
    return Row(
        title, times_best_peer, memory_mib=_MAX_TRANSFER_MEMORY_MIB, condition=_CONNECTION_CONDITION
    )


def _run_download(trial: Trial) -> None:
    mirror = MirroredImage(trial.enter_context(HttpServer()), trial.images.get_dense_image())
    first, second = Volume("first", image=mirror.image), Volume("second", image=mirror.image)
    sample = measure_uncached_download(trial, [mirror], [first])
    title = "400 MiB image from a mirror that gives 50 MiB/s per connection"
    trial.record_sample(_build_transfer_row(title, 3), sample)
    trial.record_sample(
        _build_transfer_row("The same image again", 10),
        _measure_download(trial, [mirror], [first, second]),
    )


def _run_parallel_downloads(trial: Trial) -> None:
    server = trial.enter_context(HttpServer())
    mirrors = [MirroredImage(server, trial.images.get_dense_image(n)) for n in range(4)]
    program = [Volume(f"image{n}", image=mirror.image) for n, mirror in enumerate(mirrors)]
    trial.record_sample(
        _build_transfer_row("Four such images at once", 2),
        measure_uncached_download(trial, mirrors, program),
    )


def _run_kernel_boot(trial: Trial) -> None:
    title = "Image, network, 2 overlays, 2 seeds, 2 VMs, until both have an IP"
    row = Row(f"{title}; QEMU loads the kernel", times_best_peer=1.6, percent_over_floor=5)
    trial.record_sample(row, trial.deploy_program(declare_running_domains(2, boots_kernel=True)))


def _run_firmware_boot(trial: Trial) -> None:
    trial.record_sample(
        Row("The same, booted from the overlays by the firmware"),
        trial.deploy_program(declare_running_domains(2)),
    )


def _run_volume_create(trial: Trial) -> None:
    trial.record_sample(
        Row("Create one volume", percent_over_floor=10), trial.deploy_program([Volume("disk")])
    )


def _run_plugin_startup(trial: Trial) -> None:
    row = Row("Start the plugin, until it prints its port", seconds=0.02)
    trial.record_sample(row, trial.contender.measure_startup())


SCENARIOS = [
    Scenario("live", _run_hot_plug),
    Scenario("sparse", _run_sparse_upload, prefault_bytes=9 * GIB),
    Scenario("fleet", _run_stopped_domains),
    Scenario("mirror", _run_download, prefault_bytes=2 * GIB),
    Scenario("four", _run_parallel_downloads, prefault_bytes=5 * GIB),
    Scenario("boot", _run_kernel_boot, prefault_bytes=2 * GIB),
    Scenario("firmware", _run_firmware_boot, prefault_bytes=2 * GIB),
    Scenario("volume", _run_volume_create),
    Scenario("port", _run_plugin_startup, is_eligible=lambda contender: contender.is_pulumi),
]
