"""A volume in use is never deleted, and a backing file never becomes a writable disk."""

import base64
import os
import re
import tempfile
from pathlib import Path

import pytest

from lab import Stack
from lab.disk_io import (
    create_overlay,
    create_raw_image,
    declare_idle_domain,
    format_disk_xml,
    read_marker,
    read_marker_after_restart,
    write_marker,
)
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    declare_stopped_domain,
    define_domain,
    deploy_program,
    get_resource_states,
)
from lab.storage import create_disk_pool
from lab.volumes import declare_volume

LIBVIRT_DIRECTORY = "/var/lib/libvirt"
IN_USE_ERROR = "it is in use by"
BACKING_FILE_ERROR = "is the backing file of"
OVMF_CODE, OVMF_VARS = "/usr/share/OVMF/OVMF_CODE_4M.fd", "/usr/share/OVMF/OVMF_VARS_4M.fd"
RACE_PAIR_COUNT = 12


def declare_raw_volumes(names, **inputs):
    return {name: declare_volume(name, size="1MiB", format="raw", **inputs) for name in names}


def list_files(hypervisor, directory=DEFAULT_POOL_PATH):
    return {path.name for path in hypervisor.get_path(directory).iterdir()}


def define_domain_with_xml(hypervisor, name, os_xml="", other_xml=""):
    hypervisor.define_object(
        "domain",
        f"""
        <domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
          <name>{name}</name><memory unit='MiB'>64</memory><features><acpi/></features>
          <os><type machine='q35'>hvm</type>{os_xml}</os>{other_xml}
        </domain>
        """,
    )


def define_stopped_pool(hypervisor, name):
    """Returns the directory of the new pool."""
    hypervisor.run_virsh("pool-define-as", name, "dir", "--target", f"{LIBVIRT_DIRECTORY}/{name}")
    return f"{LIBVIRT_DIRECTORY}/{name}"


def assert_destroy_rejected(stack, hypervisor, used_names):
    """Destroys the stack. Exactly the volumes in `used_names` must remain, each with an error."""
    output = stack.run_destroy("--continue-on-error", fails=True)
    assert set(used_names) - list_files(hypervisor) == set()
    assert get_resource_states(stack).keys() == set(used_names)
    for name in used_names:
        assert re.search(rf"Volume \({name}\):\n.*{IN_USE_ERROR}", output), output


def test_every_kind_of_domain_definition_blocks_a_delete(stack, hypervisor):
    disk_users = ["persistent", "live", "managed_save", "snapshot"]
    names = [*disk_users, "nvram", "kernel", "initrd", "fw_cfg", "fw_cfg_argument"]
    deploy_program(stack, declare_raw_volumes([*names, "unused"]))
    paths = {name: f"{DEFAULT_POOL_PATH}/{name}" for name in names}

    for name in disk_users:
        disk_xml = format_disk_xml(paths[name]).replace("</disk>", "<readonly/></disk>")
        writable_xml = ""
        if name == "snapshot":
            hypervisor.run_command(
                "qemu-img", "create", "-fqcow2", f"{LIBVIRT_DIRECTORY}/snapshots", "1M"
            )
            writable_xml = format_disk_xml(f"{LIBVIRT_DIRECTORY}/snapshots", "vdb", "qcow2")
        define_domain(hypervisor, name, disk_xml + writable_xml)
    hypervisor.run_virsh("start", "live")
    hypervisor.run_virsh("start", "managed_save")
    hypervisor.run_virsh("managedsave", "managed_save")
    hypervisor.run_virsh("snapshot-create-as", "snapshot", "with_disk")
    for name in ("live", "managed_save", "snapshot"):
        hypervisor.run_virsh("detach-disk", name, "vda", "--config")

    loader = f"<loader readonly='yes' type='pflash'>{OVMF_CODE}</loader>"
    define_domain_with_xml(hypervisor, "nvram", f"{loader}<nvram>{paths['nvram']}</nvram>")
    boot_files = f"<kernel>{paths['kernel']}</kernel><initrd>{paths['initrd']}</initrd>"
    define_domain_with_xml(hypervisor, "kernel", boot_files)
    entry = f"<entry name='opt/test/config' file='{paths['fw_cfg']}'/>"
    define_domain_with_xml(
        hypervisor, "fw_cfg", other_xml=f"<sysinfo type='fwcfg'>{entry}</sysinfo>"
    )
    arguments = ("-fw_cfg", f"name=opt/test/config,file={paths['fw_cfg_argument']}")
    arguments_xml = "".join(f"<qemu:arg value='{argument}'/>" for argument in arguments)
    command_line = f"<qemu:commandline>{arguments_xml}</qemu:commandline>"
    define_domain_with_xml(hypervisor, "fw_cfg_argument", other_xml=command_line)

    assert_destroy_rejected(stack, hypervisor, names)
    hypervisor.run_virsh("start", "managed_save")
    hypervisor.run_virsh("snapshot-revert", "snapshot", "with_disk", "--running", "--force")
    assert [read_marker(hypervisor, name) for name in disk_users[1:]] == [""] * 3

    for name in hypervisor.run_virsh("list", "--name").split():
        hypervisor.run_virsh("destroy", name)
    for name in hypervisor.list_objects()["domain"]:
        hypervisor.run_virsh("undefine", name, "--keep-nvram", "--snapshots-metadata")
    stack.run_destroy()
    assert list_files(hypervisor) == set()


def test_backing_chains_and_symlinks_block_a_delete(stack, hypervisor):
    names = ["chain", "unattached_chain", "stopped_pool", "sibling", "directory_link", "file_link"]
    names.append("link_in_pool")
    deploy_program(stack, declare_raw_volumes([*names, "unused"]))
    paths = {
        name: create_raw_image(hypervisor, f"{DEFAULT_POOL_PATH}/{name}", name) for name in names
    }

    # Pool overlay -> overlay outside every pool -> the volume, with and without a domain on top.
    for name in ("chain", "unattached_chain"):
        middle = create_overlay(hypervisor, f"{LIBVIRT_DIRECTORY}/{name}/middle", paths[name])
        create_overlay(hypervisor, f"{DEFAULT_POOL_PATH}/{name}.top", middle, "qcow2")
    stopped_directory = define_stopped_pool(hypervisor, "stopped")
    create_overlay(hypervisor, f"{stopped_directory}/overlay", paths["stopped_pool"])
    create_overlay(hypervisor, f"{LIBVIRT_DIRECTORY}/disks/overlay", paths["sibling"])
    hypervisor.run_command("ln", "-s", DEFAULT_POOL_PATH, f"{LIBVIRT_DIRECTORY}/alias")
    hypervisor.run_command("ln", "-s", paths["file_link"], f"{LIBVIRT_DIRECTORY}/disks/current")
    hypervisor.run_command("ln", "-s", "link_in_pool", f"{DEFAULT_POOL_PATH}/latest")
    disks = [
        format_disk_xml(f"{DEFAULT_POOL_PATH}/chain.top", "vda", "qcow2"),
        format_disk_xml(f"{LIBVIRT_DIRECTORY}/alias/directory_link", "vdb"),
        format_disk_xml(f"{LIBVIRT_DIRECTORY}/disks/current", "vdc"),
        format_disk_xml(f"{DEFAULT_POOL_PATH}/latest", "vdd"),
    ]
    define_domain(hypervisor, "foreign", "".join(disks))

    assert_destroy_rejected(stack, hypervisor, names)
    hypervisor.run_virsh("start", "foreign")
    markers = [read_marker(hypervisor, "foreign", f"vd{letter}") for letter in "abcd"]
    assert markers == ["chain", "directory_link", "file_link", "link_in_pool"]
    assert hypervisor.run_virsh("pool-list", "--name").split() == ["default"]

    hypervisor.run_virsh("destroy foreign; undefine foreign")
    hypervisor.run_command(
        "sh",
        "-c",
        f"rm -r {DEFAULT_POOL_PATH}/*.top {DEFAULT_POOL_PATH}/latest {stopped_directory}",
    )
    stack.run_destroy()
    assert list_files(hypervisor) == set()


def deploy_shared_pool(stack, directory, other_host):
    """Deploys `directory` as a pool with the volume `data`, and on `other_host` too if given."""
    directory.mkdir()
    program = {
        "pool": declare_resource("Pool", name="shared", path=str(directory)),
        "data": declare_volume("data", pool="${pool.name}", size="1MiB", format="raw"),
    }
    if other_host:
        program["other"] = declare_resource(
            "Pool", name="shared", path=str(directory), host=other_host.uri
        )
    deploy_program(stack, program)
    return program


# A running domain's lock blocks the delete on any host, so one command suffices for it.
@pytest.mark.parametrize(
    ("domain_state", "command"), [("running", "up"), ("stopped", "up"), ("stopped", "destroy")]
)
def test_domain_on_another_host_of_the_stack_blocks_a_delete(
    stack, hypervisor, hypervisors, tmp_path, domain_state, command
):
    other_host, path = hypervisors(), tmp_path / "shared/data"
    program = deploy_shared_pool(stack, path.parent, other_host)
    define_domain(other_host, "foreign", format_disk_xml(str(path)))
    other_host.run_virsh("start", "foreign")
    write_marker(other_host, "foreign", "data")
    if domain_state == "stopped":
        other_host.run_virsh("destroy", "foreign")

    del program["data"]
    stack.write_program(program)
    delete_volume = stack.run_up if command == "up" else stack.run_destroy
    error_output = delete_volume(fails=True)
    assert path.exists()
    assert IN_USE_ERROR in error_output
    assert read_marker_after_restart(other_host, "foreign") == "data"

    other_host.run_virsh("destroy foreign; undefine foreign")
    stack.run_up()
    assert not path.exists()
    stack.assert_clean()


@pytest.fixture
def shared_directory():
    """A directory that all hypervisors share, with search permission for QEMU's user."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)


# libvirt changes the owner of a running guest's disk to QEMU's user, whose uid varies by host.
@pytest.mark.parametrize(
    ("owner_id", "reason"), [(0, IN_USE_ERROR), (1234, "cannot tell whether a guest")]
)
def test_qemu_on_a_host_outside_the_stack_blocks_a_delete(
    stack, hypervisor, hypervisors, shared_directory, owner_id, reason
):
    other_host, path = hypervisors(), shared_directory / "shared/data"
    hypervisor.run_qemu_unprivileged()
    deploy_shared_pool(stack, path.parent, None)
    define_domain(other_host, "foreign", format_disk_xml(str(path)))
    other_host.run_virsh("start", "foreign")
    write_marker(other_host, "foreign", "data")

    os.chown(path, owner_id, owner_id)
    assert reason in stack.run_destroy(fails=True)
    assert path.stat().st_uid == owner_id
    assert read_marker_after_restart(other_host, "foreign") == "data"
    other_host.run_virsh("destroy", "foreign")
    os.chown(path, 0, 0)
    stack.run_destroy()
    assert not path.exists()


def test_file_that_qemu_cannot_open_is_deleted_only_if_it_is_reproducible(
    stack, hypervisor, tmp_path
):
    image, directory = tmp_path / "image.raw", f"{LIBVIRT_DIRECTORY}/closed"
    image.write_bytes(b"\1" * MIB)
    hypervisor.run_qemu_unprivileged()
    program = {
        "pool": declare_resource(
            "Pool", name="closed", path=directory, permissions={"mode": "0700"}
        )
    }
    program |= {name: declare_volume(name, pool="${pool.name}", source=str(image)) for name in "ab"}
    deploy_program(stack, program)
    create_raw_image(hypervisor, f"{directory}/a", "data")

    error_output = stack.run_destroy("--continue-on-error", fails=True)
    assert "cannot tell whether a guest of another one has it open" in error_output
    assert list_files(hypervisor, directory) == {"a"}
    hypervisor.get_path(directory).chmod(0o711)
    stack.run_destroy()
    assert list_files(hypervisor, directory) == set()


def test_written_file_with_a_declared_owner_is_deleted(stack, hypervisor):
    hypervisor.run_qemu_unprivileged()
    deploy_program(stack, declare_raw_volumes(["data"], permissions={"owner": 1000, "group": 1000}))
    create_raw_image(hypervisor, f"{DEFAULT_POOL_PATH}/data", "data")
    stack.run_destroy()
    assert list_files(hypervisor) == set()


def test_overlay_of_another_stack_on_unmounted_storage_blocks_a_delete(stack, hypervisor, tmp_path):
    deploy_program(stack, declare_raw_volumes(["base"]))
    directory = f"{LIBVIRT_DIRECTORY}/mounted"
    overlay = declare_volume(
        "overlay", pool="${pool.name}", baseVolumeId=f"{DEFAULT_POOL_PATH}/base"
    )
    other_program = {
        "pool": declare_resource("Pool", name="mounted", path=directory),
        "overlay": overlay,
    }
    deploy_program(Stack(tmp_path / "other", hypervisor.uri), other_program)
    hypervisor.run_virsh("pool-destroy mounted; pool-undefine mounted")
    assert_destroy_rejected(stack, hypervisor, ["base"])

    hypervisor.run_command("mount", "-t", "tmpfs", "tmpfs", directory)
    hypervisor.get_path(f"{directory}/NOT_MOUNTED").touch()
    error_output = stack.run_destroy(fails=True)
    command = re.search(
        r"the overlay `\S+/overlay`.*`virsh [^`]*(secret-undefine [^`]+)`", error_output
    )
    assert command, error_output
    hypervisor.run_virsh(command[1])
    stack.run_destroy()
    assert list_files(hypervisor) == set()


def test_stopped_domain_using_partition_symlink_blocks_a_delete(stack, hypervisor):
    create_disk_pool(hypervisor)
    program, options = {}, None
    for name, size in ("laba1", "8MiB"), ("laba2", "16MiB"), ("laba3", "8MiB"):
        program[name] = declare_volume(name, options, pool="block", size=size)
        options = {"dependsOn": [f"${{{name}}}"]}
    deploy_program(stack, program)
    for domain, alias, device in ("a", "by-id/lab-part1", "laba1"), ("b", "by-uuid/2", "laba2"):
        link = hypervisor.get_path(f"/dev/disk/{alias}")
        link.parent.mkdir(parents=True)
        link.symlink_to(f"../../{device}")
        source = f"<source dev='/dev/disk/{alias}'/>"
        define_domain(hypervisor, domain, f"<disk type='block'>{source}<target dev='vda'/></disk>")

    for domain, remaining in ("b", {"laba1", "laba2"}), ("a", {"laba1"}):
        assert f"{IN_USE_ERROR} the guest `{domain}` as `/dev/disk/" in stack.run_destroy(
            fails=True
        )
        assert get_resource_states(stack).keys() == remaining
        hypervisor.run_virsh("undefine", domain)
    stack.run_destroy()
    assert "volume" not in hypervisor.list_objects()


def test_domain_delete_keeps_nvram_that_is_a_volume_or_set_by_extra_xml(stack, hypervisor):
    template = Path(OVMF_VARS).read_bytes()
    paths = {"volume_vm": f"{DEFAULT_POOL_PATH}/vars", "file_vm": f"{LIBVIRT_DIRECTORY}/vars.fd"}
    hypervisor.get_path(paths["file_vm"]).write_bytes(template)
    program = {"vars": declare_volume("vars", {"protect": True}, source=OVMF_VARS)}
    domains = {
        name: declare_stopped_domain(
            name=name, firmware="efi", extraXml=f"<domain><os><nvram>{path}</nvram></os></domain>"
        )
        for name, path in (paths | {"volume_vm": "${vars.path}"}).items()
    }
    deploy_program(stack, program | domains)
    for name, path in paths.items():
        hypervisor.run_virsh("start", name, "--paused")
        assert hypervisor.get_xml("domain", name, inactive=False).findtext("os/nvram") == path
        hypervisor.run_virsh("destroy", name)

    deploy_program(stack, program)
    assert "domain" not in hypervisor.list_objects()
    assert [path for path in paths.values() if not hypervisor.get_path(path).exists()] == []
    assert all(hypervisor.get_path(path).read_bytes() == template for path in paths.values())
    stack.assert_clean()


def test_secret_delete_is_rejected_while_retained_volume_exists(stack, hypervisor):
    path = f"{LIBVIRT_DIRECTORY}/vault/safe"
    inputs = {"pool": "${pool.name}", "size": "1MiB", "encryption": {"secretId": "${key.id}"}}
    program = {
        "pool": declare_resource("Pool", name="vault", path=f"{LIBVIRT_DIRECTORY}/vault"),
        "key": declare_resource("Secret", value="passphrase"),
        "safe": declare_volume("safe", {"retainOnDelete": True}, **inputs),
    }
    deploy_program(stack, program)
    value_file = hypervisor.get_path(
        f"/etc/libvirt/secrets/{get_resource_states(stack)['key']['id']}.base64"
    )

    for _ in range(2):
        assert "in use by" in stack.run_destroy("--continue-on-error", fails=True)
        assert hypervisor.list_objects()["pool"] == ["default"]
        assert base64.b64decode(value_file.read_text()) == b"passphrase"

    # An empty directory may be an unmounted file system, so only the operator can confirm the loss.
    hypervisor.get_path(path).unlink()
    error_output = stack.run_destroy(fails=True)
    command = re.search(r"`virsh [^`]*(secret-undefine [^`]+)`", error_output)
    assert command, error_output
    hypervisor.run_virsh(command[1])
    stack.run_destroy()
    assert not value_file.exists()


BACKING_FILE_CASES = [
    "extra_xml",
    "directory_link",
    "file_link",
    "stopped_pool",
    "outside_pools",
    "indirect_backing",
]


def build_backing_file_disk_inputs(case, is_read_only):
    """Returns the inputs of a Domain that has the volume `case` as a disk."""
    path = f"{DEFAULT_POOL_PATH}/{case}"
    if case == "extra_xml":
        disk_xml = format_disk_xml(path).replace(
            "</disk>", "<readonly/>" * is_read_only + "</disk>"
        )
        return {"extraXml": f"<domain><devices>{disk_xml}</devices></domain>"}
    links = {
        "directory_link": f"{LIBVIRT_DIRECTORY}/alias/{case}",
        "file_link": f"{LIBVIRT_DIRECTORY}/links/current",
    }
    disk = {"file": links[case], "format": "raw"} if case in links else {"volumeId": path}
    return {"disks": [disk | {"readOnly": is_read_only}]}


@pytest.mark.parametrize("operation", ["create", "update"])
def test_backing_file_is_rejected_as_writable_disk(stack, hypervisor, operation):
    paths = {
        case: create_raw_image(hypervisor, f"{DEFAULT_POOL_PATH}/{case}", case)
        for case in BACKING_FILE_CASES
    }
    hypervisor.run_command("mkdir", f"{LIBVIRT_DIRECTORY}/links")
    hypervisor.run_command("ln", "-s", DEFAULT_POOL_PATH, f"{LIBVIRT_DIRECTORY}/alias")
    hypervisor.run_command("ln", "-s", paths["file_link"], f"{LIBVIRT_DIRECTORY}/links/current")
    for case in ("extra_xml", "directory_link", "file_link"):
        create_overlay(hypervisor, f"{paths[case]}.overlay", paths[case])
    stopped_directory = define_stopped_pool(hypervisor, "stopped")
    create_overlay(hypervisor, f"{stopped_directory}/overlay", paths["stopped_pool"])
    outside = create_overlay(
        hypervisor, f"{LIBVIRT_DIRECTORY}/outside/overlay", paths["outside_pools"]
    )
    define_domain(hypervisor, "foreign", format_disk_xml(outside, "vda", "qcow2"))
    middle = create_overlay(
        hypervisor, f"{LIBVIRT_DIRECTORY}/middle/overlay", paths["indirect_backing"]
    )
    create_overlay(hypervisor, f"{DEFAULT_POOL_PATH}/top", middle, "qcow2")

    def declare_domains(is_read_only):
        return {
            case: declare_stopped_domain(
                name=case, **build_backing_file_disk_inputs(case, is_read_only)
            )
            for case in BACKING_FILE_CASES
        }

    if operation == "update":
        deploy_program(
            stack, {case: declare_stopped_domain(name=case) for case in BACKING_FILE_CASES}
        )
    output = deploy_program(stack, declare_domains(False), "--continue-on-error", fails=True)
    domains = set(hypervisor.list_objects()["domain"]) - {"foreign"}
    assert {name for name in domains if hypervisor.run_virsh("domblklist", name)} == set()
    for case in BACKING_FILE_CASES:
        assert re.search(rf"Domain \({case}\):\n.*{BACKING_FILE_ERROR}", output), output

    deploy_program(stack, declare_domains(True))
    assert read_marker_after_restart(hypervisor, "file_link") == "file_link"
    hypervisor.run_virsh("destroy", "file_link")
    stack.assert_clean()


def test_overlay_and_writer_in_one_run_never_both_succeed(stack, hypervisor):
    indices = range(RACE_PAIR_COUNT)
    program = declare_raw_volumes(f"base{index}" for index in indices)
    for index in indices:
        base_id = f"${{base{index}.id}}"
        program[f"overlay{index}"] = declare_volume(f"overlay{index}", baseVolumeId=base_id)
        program[f"writer{index}"] = declare_stopped_domain(
            name=f"writer{index}", disks=[{"volumeId": base_id}]
        )
    deploy_program(stack, program, "--continue-on-error", f"--parallel={len(program)}", fails=True)

    created = list_files(hypervisor) | set(hypervisor.list_objects().get("domain", []))
    created_per_pair = [created & {f"overlay{index}", f"writer{index}"} for index in indices]
    assert [pair for pair in created_per_pair if len(pair) != 1] == []
    stack.write_program({name: resource for name, resource in program.items() if name in created})
    stack.assert_clean()


def test_second_running_writer_is_rejected(stack, hypervisor):
    path = create_raw_image(hypervisor, f"{DEFAULT_POOL_PATH}/data", "data")
    hypervisor.run_command("ln", "-s", DEFAULT_POOL_PATH, f"{LIBVIRT_DIRECTORY}/alias")
    define_domain(hypervisor, "foreign", format_disk_xml(path))
    hypervisor.run_virsh("start", "foreign")
    inputs_by_method = {
        "volume_id": {"disks": [{"volumeId": path}]},
        "symlink": {"disks": [{"file": f"{LIBVIRT_DIRECTORY}/alias/data", "format": "raw"}]},
        "extra_xml": {"extraXml": f"<domain><devices>{format_disk_xml(path)}</devices></domain>"},
    }
    for access_method, inputs in inputs_by_method.items():
        program = {"vm": declare_idle_domain("vm", **inputs)}
        assert "is attached to" in deploy_program(stack, program, fails=True), access_method
        assert hypervisor.list_objects()["domain"] == ["foreign"], access_method

    hypervisor.run_virsh("destroy", "foreign")
    deploy_program(stack, program)
    assert read_marker(hypervisor, "vm") == "data"
    stack.assert_clean()


@pytest.mark.parametrize("pool", ["foreign", "default"])
def test_pool_that_cannot_be_listed_stays_active(stack, hypervisor, pool):
    program = declare_raw_volumes(["attached", "deleted"])
    deploy_program(stack, program)
    hypervisor.run_virsh(
        "pool-define-as", "foreign", "dir", "--target", f"{LIBVIRT_DIRECTORY}/foreign"
    )
    hypervisor.run_virsh("pool-start", "foreign", "--build")
    # Opening this symlink gives ENOTDIR, at which libvirt fails a pool refresh and stops the pool.
    symlink = (
        hypervisor.get_path(
            DEFAULT_POOL_PATH if pool == "default" else f"{LIBVIRT_DIRECTORY}/foreign"
        )
        / "broken"
    )
    symlink.symlink_to("/dev/null/file")

    def assert_pools_active():
        assert sorted(hypervisor.run_virsh("pool-list", "--name").split()) == ["default", "foreign"]

    stack.run_refresh("--expect-no-changes")
    assert_pools_active()
    program["vm"] = declare_stopped_domain(disks=[{"volumeId": "${attached.id}"}])
    without_volume = {"attached": program["attached"]}
    for changed_program in (program, without_volume):
        error_output = deploy_program(stack, changed_program, fails=True)
        assert_pools_active()
        assert "cannot tell whether" in error_output

    symlink.unlink()
    del program["deleted"]
    deploy_program(stack, program)
    assert list_files(hypervisor) == {"attached"}
    stack.assert_clean()


def test_pool_whose_directory_is_missing_stays_active(stack, hypervisor):
    program = declare_raw_volumes(["attached", "deleted"])
    deploy_program(stack, program)
    hypervisor.run_virsh(
        "pool-define-as", "foreign", "dir", "--target", f"{LIBVIRT_DIRECTORY}/foreign"
    )
    hypervisor.run_virsh("pool-start", "foreign", "--build")
    hypervisor.get_path(f"{LIBVIRT_DIRECTORY}/foreign").rmdir()

    del program["deleted"]
    deploy_program(
        stack, program | {"vm": declare_stopped_domain(disks=[{"volumeId": "${attached.id}"}])}
    )
    assert list_files(hypervisor) == {"attached"}
    stack.assert_clean()
    assert sorted(hypervisor.run_virsh("pool-list", "--name").split()) == ["default", "foreign"]
