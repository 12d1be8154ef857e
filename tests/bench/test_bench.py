"""The benchmark harness runs and verifies its results. Timings are not asserted."""

import sys
from dataclasses import replace

import pytest

from bench import declarations
from bench.checks import VerificationError, require_absent, require_deployed
from bench.direct import DirectClient
from bench.resources import Domain, Image, Seed, Volume
from lab import run_command
from lab.project import PROJECT_ROOT, require_artifact
from lab.volumes import generate_random_bytes


def test_benchmark_reports_provider_and_baseline_timings():
    plugin = require_artifact("build/bin/pulumi-resource-libvirt", "build").resolve()
    # `cargo test` builds the examples.
    binary_options = ("--plugin", plugin, "--idle", plugin.parent / "examples/idle")
    options = ("--rows", "volume", "port", "--repeats", "1")
    table = run_command(
        sys.executable, "-m", "bench", *binary_options, *options, cwd=PROJECT_ROOT / "tests"
    )

    header, _, volume_row, port_row = (
        line.strip("| ").split(" | ") for line in table.splitlines()[:4]
    )
    assert header == ["Work", "Ours", "Floor", "Ours / floor", "Target", "Met"]
    assert volume_row[0] == "Create one volume"
    assert "libvirt" in volume_row[2]
    assert "peak" in port_row[1]
    assert {volume_row[-1], port_row[-1]} <= {"yes", "no"}


def test_verification_rejects_missing_or_mismatched_objects(hypervisor, tmp_path):
    def create_image(seed):
        path = tmp_path / f"{seed}.raw"
        path.write_bytes(generate_random_bytes(8192, seed))
        return Image(path, str(path), "raw")

    disk = Volume("disk", image=create_image(1))
    machine = Domain("vm", (disk,))
    with DirectClient(hypervisor) as direct:
        direct.apply_changes([], [disk, machine])
    require_deployed(hypervisor, [disk, machine])

    for expected in (
        Volume("missing"),
        replace(disk, image=create_image(2)),
        replace(machine, vcpu=2),
        replace(machine, disks=()),
    ):
        with pytest.raises(VerificationError):
            require_deployed(hypervisor, [expected])
    with pytest.raises(VerificationError):
        require_absent(hypervisor, [disk])


def test_baseline_and_provider_define_same_hardware(stack, hypervisor):
    def build_program(name):
        disk, seed = Volume(f"{name}Disk"), Seed(f"{name}Seed")
        return [disk, seed, Domain(name, (disk,), seed=seed)]

    def get_hardware(name):
        domain = hypervisor.get_xml("domain", name)
        elements = [*domain.findall("devices/*"), *domain.findall("features/*"), domain.find("cpu")]
        return sorted(
            str((element.tag, *map(element.get, ("type", "model", "mode")))) for element in elements
        )

    declarations.write_program(stack, build_program("ours"), "yaml")
    stack.run_up()
    with DirectClient(hypervisor) as direct:
        direct.apply_changes([], build_program("floor"))
    assert get_hardware("floor") == get_hardware("ours")
    stack.assert_clean()
