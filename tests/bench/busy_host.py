"""The cost of the safety checks on a host with many unmanaged domains and volumes.

Compare each row of `busy-host` with the same row of `empty-host`.
"""

from lab import Hypervisor
from lab.programs import DEFAULT_POOL_PATH

from .checks import require_absent
from .report import Row
from .resources import Domain, Volume
from .trial import Trial

_ROOT = "/var/lib/libvirt/others"
_DELETED_VOLUME_COUNT = 20


def _add_domains(hypervisor: Hypervisor, count: int) -> None:
    """Defines stopped domains, each with a qcow2 disk in a directory of its own."""
    hypervisor.run_command("mkdir", _ROOT)
    hypervisor.run_command("qemu-img", "create", "-fqcow2", f"{_ROOT}/disk.qcow2", "1G")
    image = hypervisor.get_path(f"{_ROOT}/disk.qcow2").read_bytes()
    for index in range(count):
        directory = hypervisor.get_path(f"{_ROOT}/{index}")
        directory.mkdir()
        (directory / "disk.qcow2").write_bytes(image)
        (directory / "domain.xml").write_text(
            f"<domain type='qemu'><name>other{index}</name><memory>65536</memory>"
            "<os><type machine='q35'>hvm</type></os><devices><disk type='file'>"
            f"<driver type='qcow2'/><source file='{_ROOT}/{index}/disk.qcow2'/>"
            "<target dev='vda'/></disk></devices></domain>"
        )
    for start in range(0, count, 250):
        files = (hypervisor.get_path(f"{_ROOT}/{n}/domain.xml") for n in range(start, count)[:250])
        hypervisor.run_virsh("; ".join(f"define {file}" for file in files))


def _add_volumes(hypervisor: Hypervisor, count: int) -> None:
    for index in range(count):
        with hypervisor.get_path(f"{DEFAULT_POOL_PATH}/other{index}").open("wb") as file:
            file.truncate(2**20 + index * 512)
    hypervisor.run_virsh("pool-refresh", "default")


def measure_guards(domain_count: int, volume_count: int, trial: Trial) -> None:
    _add_domains(trial.hypervisor, domain_count)
    subject, disk = f"Beside {domain_count:,} domains", Volume("disk")
    trial.deploy_program([disk, Domain("vm")])
    trial.record_sample(
        Row(f"{subject}: attach a volume"), trial.deploy_program([disk, Domain("vm", (disk,))])
    )
    trial.pulumi.destroy_resources([disk, Domain("vm", (disk,))])
    trial.deploy_program([disk])
    trial.record_sample(Row(f"{subject}: delete a volume"), trial.pulumi.destroy_resources([disk]))
    require_absent(trial.hypervisor, [disk])

    _add_volumes(trial.hypervisor, volume_count)
    volumes = [Volume(f"disk{index}") for index in range(_DELETED_VOLUME_COUNT)]
    trial.deploy_program(volumes)
    title = f"{subject} and {volume_count:,} volumes: delete {len(volumes)} volumes"
    trial.record_sample(Row(title), trial.pulumi.destroy_resources(volumes))
    require_absent(trial.hypervisor, volumes)
