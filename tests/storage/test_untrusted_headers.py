"""A qcow2 header that a guest wrote into its raw volume never exposes a file of the host."""

import re

import pytest

from lab import Stack
from lab.disk_io import (
    create_overlay,
    create_raw_image,
    declare_idle_domain,
    format_disk_xml,
    read_marker,
    set_unique_mtime,
)
from lab.programs import (
    DEFAULT_POOL_PATH,
    declare_stopped_domain,
    define_domain,
    deploy_program,
    format_urn,
    import_resources,
    set_properties,
)
from lab.records import downgrade_to_released_state, list_records
from lab.volumes import declare_volume

ACCESS_METHODS = ["target", "exclude", "other_stack", "second_provider", "get", "import"]
# One volume for each operation, since a backing file cannot also be a writable disk.
SOURCES = {"attach": "attached", "clone": "cloned", "overlay": "base"}
HOST_FILE_MARKER = "host file"
QCOW2_MAGIC = "QFI\xfb"
HEADER_ERROR = "refers to another file"


def write_qcow2_headers(hypervisor):
    """Overwrites the start of each source with an overlay of a file outside every pool."""
    host_file = create_raw_image(hypervisor, "/run/private/file", HOST_FILE_MARKER)
    header = hypervisor.get_path(create_overlay(hypervisor, "/run/header", host_file)).read_bytes()
    for name in SOURCES.values():
        with hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}").open("r+b") as file:
            file.write(header)
        set_unique_mtime(hypervisor, f"{DEFAULT_POOL_PATH}/{name}")
    hypervisor.run_virsh("pool-refresh", "default")


def declare_sources():
    return {name: declare_volume(name, size="1MiB", format="raw") for name in SOURCES.values()}


def declare_consumers(source_ids, options=None):
    """Declares one resource per operation, keyed by the operation's name."""
    return {
        "attach": declare_idle_domain("attach", source_ids["attached"], options=options),
        "clone": declare_volume("clone", options, cloneFrom=source_ids["cloned"]),
        "overlay": declare_volume("overlay", options, baseVolumeId=source_ids["base"]),
    }


def declare_reader():
    return declare_idle_domain("reader", "${clone.id}", "${overlay.id}")


def read_consumers(hypervisor):
    return {
        "attach": read_marker(hypervisor, "attach"),
        "clone": read_marker(hypervisor, "reader", "vda"),
        "overlay": read_marker(hypervisor, "reader", "vdb"),
    }


def prepare_consumers(access_method, owner_stack, hypervisor, tmp_path):
    """Returns the consumers' stack, its program so far, the consumers, and the flags of `up`."""
    stack, program, options, flags = owner_stack, declare_sources(), None, []
    source_ids = {name: f"${{{name}.id}}" for name in SOURCES.values()}
    paths = {name: f"{DEFAULT_POOL_PATH}/{name}" for name in SOURCES.values()}
    if access_method in ("other_stack", "get", "import"):
        stack, program = Stack(tmp_path / "consumer", hypervisor.uri), {}

    if access_method == "target":
        flags = [f"--target=**::{name}" for name in (*SOURCES, "reader")]
    elif access_method == "exclude":
        flags = [f"--exclude={format_urn('Volume', name)}" for name in SOURCES.values()]
    elif access_method == "other_stack":
        source_ids = paths
    elif access_method == "second_provider":
        program["second"] = {"type": "pulumi:providers:libvirt"}
        program["second"]["properties"] = {"uri": hypervisor.uri}
        options = {"provider": "${second}"}
    elif access_method == "get":
        program = {n: {"type": "libvirt:Volume", "get": {"id": p}} for n, p in paths.items()}
    else:
        program = import_resources(stack, "Volume", paths)
    return stack, program, declare_consumers(source_ids, options), flags


@pytest.mark.parametrize(
    "access_method",
    [
        pytest.param(method, marks=[pytest.mark.slow] * (method not in ("other_stack", "import")))
        for method in ACCESS_METHODS
    ],
)
def test_recorded_format_overrides_the_header(stack, hypervisor, tmp_path, access_method):
    deploy_program(stack, declare_sources())
    write_qcow2_headers(hypervisor)
    stack, program, consumers, flags = prepare_consumers(access_method, stack, hypervisor, tmp_path)

    deploy_program(stack, program | consumers | {"reader": declare_reader()}, *flags)
    assert read_consumers(hypervisor) == dict.fromkeys(SOURCES, QCOW2_MAGIC)
    stack.assert_clean()


@pytest.mark.parametrize("access_method", ACCESS_METHODS)
def test_header_of_volume_without_record_is_rejected(stack, hypervisor, tmp_path, access_method):
    deploy_program(stack, declare_sources())
    downgrade_to_released_state(stack, hypervisor)
    write_qcow2_headers(hypervisor)
    expected_objects = hypervisor.list_objects()
    stack, program, consumers, flags = prepare_consumers(access_method, stack, hypervisor, tmp_path)

    output = deploy_program(stack, program | consumers, "--continue-on-error", *flags, fails=True)
    assert hypervisor.list_objects() == expected_objects
    for name in consumers:
        assert re.search(rf"\({name}\):\n.*{HEADER_ERROR}", output), output


def test_format_in_released_state_overrides_the_header(stack, hypervisor):
    program = declare_sources()
    deploy_program(stack, program)
    downgrade_to_released_state(stack, hypervisor)
    write_qcow2_headers(hypervisor)
    stack.run_refresh("--expect-no-changes")

    consumers = declare_consumers({name: f"${{{name}.id}}" for name in program})
    deploy_program(stack, program | consumers | {"reader": declare_reader()})
    assert read_consumers(hypervisor) == dict.fromkeys(SOURCES, QCOW2_MAGIC)
    assert list_records(hypervisor).keys() >= program.keys()
    stack.assert_clean()


def create_foreign_sources(hypervisor):
    """Creates the sources without the provider, and returns their paths by name."""
    paths = {
        name: create_raw_image(hypervisor, f"{DEFAULT_POOL_PATH}/{name}")
        for name in SOURCES.values()
    }
    write_qcow2_headers(hypervisor)
    return paths


def test_format_declared_by_domain_overrides_the_header(stack, hypervisor):
    paths = create_foreign_sources(hypervisor)
    disks = "".join(map(format_disk_xml, paths.values(), ("vda", "vdb", "vdc")))
    define_domain(hypervisor, "foreign", disks)

    # A writable disk of a domain cannot get an overlay.
    program = declare_consumers(paths) | {"reader": declare_idle_domain("reader", "${clone.id}")}
    del program["overlay"]
    deploy_program(stack, program)
    assert [read_marker(hypervisor, name) for name in ("attach", "reader")] == [QCOW2_MAGIC] * 2
    stack.assert_clean()


@pytest.mark.parametrize(
    ("image_format", "expected_marker"),
    [("raw", QCOW2_MAGIC), ("qcow2", HOST_FILE_MARKER)],
    ids=["raw", "qcow2"],
)
def test_explicit_format_resolves_header_error(stack, hypervisor, image_format, expected_marker):
    paths = create_foreign_sources(hypervisor)
    program = import_resources(stack, "Volume", paths)
    consumers = declare_consumers({name: f"${{{name}.id}}" for name in paths})
    error_output = deploy_program(stack, program | {"attach": consumers["attach"]}, fails=True)
    assert HEADER_ERROR in error_output
    for source in program.values():
        set_properties(source, format=image_format)
        if image_format == "raw" and "remove `baseVolumeId`" in error_output:
            set_properties(source, baseVolumeId=None)
    stack.write_program(program)
    assert {step.op for step in stack.get_planned_steps().values()} <= {"update"}

    # A fourth volume with the same header gets its format on the disk.
    hypervisor.run_command("cp", paths["attached"], f"{DEFAULT_POOL_PATH}/unmanaged")
    disk = {"volumeId": f"{DEFAULT_POOL_PATH}/unmanaged", "format": image_format}
    consumers["attach"]["properties"]["disks"].append(disk)
    deploy_program(stack, program | consumers | {"reader": declare_reader()})
    assert read_consumers(hypervisor) == dict.fromkeys(SOURCES, expected_marker)
    assert read_marker(hypervisor, "attach", "vdb") == expected_marker
    stack.assert_clean()


def test_header_is_rejected_for_file_disk_in_pool(stack, hypervisor):
    disk = {"file": create_foreign_sources(hypervisor)["attached"]}
    program = {"vm": declare_idle_domain("vm", disks=[disk])}
    assert HEADER_ERROR in deploy_program(stack, program, fails=True)

    disk["format"] = "raw"
    deploy_program(stack, program)
    assert read_marker(hypervisor, "vm") == QCOW2_MAGIC
    stack.assert_clean()


def test_released_format_is_recorded_at_detach_and_domain_delete(stack, hypervisor, tmp_path):
    program = declare_sources()
    program["edited"] = declare_stopped_domain(
        disks=[{"volumeId": "${attached.id}"}, {"volumeId": "${base.id}"}]
    )
    deploy_program(
        stack, program | {"deleted": declare_stopped_domain(disks=[{"volumeId": "${cloned.id}"}])}
    )
    downgrade_to_released_state(stack, hypervisor)
    write_qcow2_headers(hypervisor)
    set_properties(program["edited"], disks=[])
    deploy_program(stack, program)

    stack, _, consumers, _ = prepare_consumers("other_stack", stack, hypervisor, tmp_path)
    deploy_program(stack, consumers | {"reader": declare_reader()})
    assert read_consumers(hypervisor) == dict.fromkeys(SOURCES, QCOW2_MAGIC)
    stack.assert_clean()
