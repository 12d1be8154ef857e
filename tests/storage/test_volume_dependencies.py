"""Volumes with dependents, in every order of the engine's create and delete calls."""

import pytest

from lab import PlannedStep
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_booting_domain,
    declare_isolated_network,
    declare_stopped_domain,
    define_domain,
    deploy_program,
    format_file_disk_xml,
    format_urn,
    get_resource_states,
    set_properties,
)
from lab.volumes import (
    declare_volume,
    declare_volumes,
    generate_random_bytes,
    get_format_and_size,
    has_content,
)

pytestmark = pytest.mark.no_dhcp_ping

FIRST_IMAGE, SECOND_IMAGE = generate_random_bytes(MIB), generate_random_bytes(MIB, seed=1)
OVERLAY_NAMES = [f"o{number}" for number in range(10)]
WRITTEN_SECTOR = b"\x07" * 512


def deploy_overlays(stack, hypervisor, name, **inputs):
    """Deploys a backing volume with ten overlays that contain data, and returns the program."""
    (stack.project / "first").write_bytes(FIRST_IMAGE)
    (stack.project / "second").write_bytes(SECOND_IMAGE)
    program = {
        overlay_name: declare_volume(overlay_name, baseVolumeId="${base.id}", **inputs)
        for overlay_name in OVERLAY_NAMES
    }
    program["base"] = declare_volume(name, source="first", **inputs)
    deploy_program(stack, program)
    run_for_each_overlay(hypervisor, "qemu-io -fqcow2 -c 'write -P 7 0 512' $o")
    return program


def run_for_each_overlay(hypervisor, command):
    script = f"for o in {' '.join(OVERLAY_NAMES)}; do {command}; done"
    hypervisor.run_command("env", "-C", DEFAULT_POOL_PATH, "sh", "-ec", script)


def assert_overlay_content(hypervisor, content):
    hypervisor.get_path("/run/expected").write_bytes(content)
    run_for_each_overlay(hypervisor, "qemu-img compare -fqcow2 -Fraw $o /run/expected")


def test_backing_volume_is_replaced_only_if_overlays_are_disposable(stack, hypervisor):
    program = deploy_overlays(stack, hypervisor, None)
    replace_flags = ("--replace", format_urn("Volume", "base"))
    set_properties(program["base"], source="second")
    assert "declare a second Volume" in deploy_program(stack, program, fails=True)

    # Delete-before-replace: the engine calls `Diff` on each overlay, and deletes those to replace.
    program["base"]["options"] = {"deleteBeforeReplace": True}
    assert "in use by the overlays" in deploy_program(stack, program, *replace_flags, fails=True)
    assert_overlay_content(hypervisor, WRITTEN_SECTOR + FIRST_IMAGE[512:])

    # Create-before-delete: the new backing volume exists before the overlays are checked.
    program["base"]["options"] = {}
    stack.write_program(program)
    assert "would recreate the volume" in stack.run_preview(*replace_flags, fails=True)
    assert "would recreate the volume" in stack.run_up(*replace_flags, fails=True)
    assert_overlay_content(hypervisor, WRITTEN_SECTOR + FIRST_IMAGE[512:])

    for name in OVERLAY_NAMES:
        set_properties(program[name], disposable=True)
    deploy_program(stack, program)
    assert_overlay_content(hypervisor, SECOND_IMAGE)
    assert len(hypervisor.list_objects()["volume"]) == 11
    stack.assert_clean()
    stack.run_destroy()
    assert hypervisor.list_objects() == {"pool": ["default"]}


@pytest.mark.slow
def test_named_disposable_backing_volume_is_replaced_after_its_overlays(stack, hypervisor):
    program = deploy_overlays(stack, hypervisor, "base", disposable=True)
    program["vm"] = declare_stopped_domain(name="vm", disks=[{"volumeId": "${o0.id}"}])
    program["kept"] = declare_volume("kept", baseVolumeId="${base.id}")
    deploy_program(stack, program)
    uuid = hypervisor.run_virsh("domuuid", "vm")

    # The engine deletes the disposable overlays before the backing volume's `Delete` fails.
    set_properties(program["base"], source="second")
    error_output = deploy_program(stack, program, fails=True)
    assert f"the overlay `{DEFAULT_POOL_PATH}/kept`" in error_output
    assert "undo the change and declare a second Volume" in error_output
    assert has_content(hypervisor, "base", FIRST_IMAGE)
    assert "default/kept" in hypervisor.list_objects()["volume"]

    set_properties(program["base"], source="first")
    set_properties(program["kept"], disposable=True)
    deploy_program(stack, program)
    assert_overlay_content(hypervisor, FIRST_IMAGE)
    set_properties(program["base"], source="second")
    deploy_program(stack, program)
    assert_overlay_content(hypervisor, SECOND_IMAGE)
    assert hypervisor.run_virsh("domuuid", "vm") == uuid

    run_for_each_overlay(hypervisor, "qemu-io -fqcow2 -c 'write -P 7 0 512' $o")
    program["base"]["options"] = {"deleteBeforeReplace": True}
    deploy_program(stack, program, "--replace", format_urn("Volume", "base"))
    assert_overlay_content(hypervisor, SECOND_IMAGE)
    stack.assert_clean()


def test_every_volume_kind_is_resized_while_guest_runs(stack, hypervisor):
    (stack.project / "first").write_bytes(FIRST_IMAGE)
    program = declare_volumes(
        base={"source": "first"},
        overlay={"baseVolumeId": "${base.id}"},
        raw={"source": "first"},
        clone={"cloneFrom": "${base.id}", "format": "qcow2"},
    )
    attached = ["overlay", "raw", "clone"]
    disks = [{"volumeId": f"${{{name}.id}}"} for name in attached]
    program |= {
        "net": declare_isolated_network(),
        "vm": declare_booting_domain(name="vm", disks=disks),
    }
    deploy_program(stack, program)
    ip = get_resource_states(stack)["vm"]["outputs"]["ipAddress"]
    initial_report = hypervisor.get_guest_report(ip)

    for size, name in enumerate(["base", *attached], 2):
        set_properties(program[name], size=f"{size}MiB")
    stack.write_program(program)
    assert stack.get_planned_steps() == {
        name: PlannedStep("update", {"size": "add"}) for name in ["base", *attached]
    }
    stack.run_up()
    final_report = hypervisor.get_guest_report(ip)
    assert final_report["bootId"] == initial_report["bootId"]
    assert [(disk["sizeBytes"], disk["head"]) for disk in final_report["disks"]] == [
        (size * MIB, FIRST_IMAGE[:64].hex()) for size in (3, 4, 5)
    ]
    assert get_format_and_size(hypervisor, "base") == ("raw", 2 * MIB)
    stack.assert_clean()


def test_unlisted_and_symlinked_overlays_block_backing_volume_delete(stack, hypervisor):
    def create_qcow2_overlay(path, backing_path):
        hypervisor.get_path(path).parent.mkdir(exist_ok=True)
        hypervisor.run_command(
            "qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", backing_path, path
        )
        return path

    root, backing_names = "/var/lib/libvirt", ["stopped", "outside", "directory", "link"]
    (stack.project / "base.raw").write_bytes(generate_random_bytes(2 * MIB))
    deploy_program(
        stack,
        {name: declare_volume(name, source="base.raw") for name in backing_names},
        "--parallel=1",
    )
    hypervisor.run_command("ln", "-s", DEFAULT_POOL_PATH, f"{root}/elsewhere")
    hypervisor.run_command("ln", "-s", "link", f"{DEFAULT_POOL_PATH}/latest")
    hypervisor.run_command(
        "cp", "-p", f"{DEFAULT_POOL_PATH}/directory", f"{DEFAULT_POOL_PATH}/copy"
    )
    overlays = [
        create_qcow2_overlay(f"{root}/stopped/one", f"{DEFAULT_POOL_PATH}/stopped"),
        create_qcow2_overlay(f"{root}/middle/two", f"{DEFAULT_POOL_PATH}/outside"),
        create_qcow2_overlay(f"{DEFAULT_POOL_PATH}/three", f"{root}/elsewhere/directory"),
        create_qcow2_overlay(f"{DEFAULT_POOL_PATH}/four", f"{DEFAULT_POOL_PATH}/latest"),
    ]
    create_qcow2_overlay(f"{DEFAULT_POOL_PATH}/of-the-copy", f"{DEFAULT_POOL_PATH}/copy")
    hypervisor.run_virsh("pool-define-as", "stopped", "dir", "--target", f"{root}/stopped")
    top_overlay = create_qcow2_overlay(f"{root}/top/disk", overlays[1])
    disk_xml = format_file_disk_xml(top_overlay).replace("<source", "<driver type='qcow2'/><source")
    define_domain(hypervisor, "other", disk_xml)

    error_output = stack.run_destroy("--continue-on-error", fails=True)
    assert [
        path for path in overlays if f"in use by the overlay `{path}`" not in error_output
    ] == []
    assert hypervisor.list_objects()["pool"] == ["default", "stopped"]
    hypervisor.run_command("rm", *overlays)
    stack.run_destroy()
    assert hypervisor.list_objects()["volume"] == ["default/copy", "default/of-the-copy"]


def test_disk_path_through_symlinked_directory_blocks_delete(stack, hypervisor):
    root = "/var/lib/libvirt"
    deploy_program(
        stack, {name: declare_volume(name, size="1MiB", format="raw") for name in ("used", "free")}
    )
    hypervisor.run_command("ln", "-s", DEFAULT_POOL_PATH, f"{root}/elsewhere")
    hypervisor.run_command("mkdir", f"{root}/copies")
    hypervisor.run_command("cp", "-p", f"{DEFAULT_POOL_PATH}/free", f"{root}/copies")
    disks = format_file_disk_xml(f"{root}/elsewhere/used") + format_file_disk_xml(
        f"{root}/copies/free", "vdb"
    )
    define_domain(hypervisor, "other", disks)

    assert "in use by the guest `other`" in stack.run_destroy("--continue-on-error", fails=True)
    assert hypervisor.list_objects()["volume"] == ["default/used"]
    hypervisor.run_virsh("undefine", "other")
    stack.run_destroy()


def test_transient_pools_of_concurrent_runs_do_not_hide_overlays(stack, hypervisor):
    directory = "/var/lib/libvirt/other"
    deploy_program(stack, {"base": declare_volume("base", size="1MiB", format="raw")})
    create_command = ("qemu-img", "create", "-u", "-f", "qcow2", "-F", "raw", "-b")
    hypervisor.run_command("mkdir", directory)
    hypervisor.run_virsh("pool-define-as", "other", "dir", "--target", directory)
    pool_commands = [
        f"pool-create-as pulumi-look-{index} dir --target {directory}{'/.' * index}"
        for index in range(1, 33)
    ]
    hypervisor.run_virsh("; ".join(pool_commands))
    hypervisor.run_command(
        *create_command, f"{DEFAULT_POOL_PATH}/base", f"{directory}/overlay", "1M"
    )
    assert f"cannot tell whether `{directory}` has" in stack.run_destroy(fails=True)
    hypervisor.run_virsh("pool-destroy", "pulumi-look-9")
    assert f"in use by the overlay `{directory}/overlay`" in stack.run_destroy(fails=True)
    hypervisor.run_command("rm", "-r", directory)
    stack.run_destroy()
