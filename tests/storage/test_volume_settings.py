"""Volumes with permissions or encryption, in block pools, and with alternative id formats."""

import json

from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_resource_states,
    set_properties,
)
from lab.storage import LOOPBACK, create_loop_device


def declare_named_volume(name, options=None, **properties):
    return declare_resource("Volume", options, name=name, **properties)


def get_image_info(hypervisor, name):
    return json.loads(
        hypervisor.run_command(
            "qemu-img", "info", "-U", "--output=json", f"{DEFAULT_POOL_PATH}/{name}"
        )
    )


def test_create_applies_permissions_and_extra_xml_and_resize_works_below_allocation(
    stack, hypervisor
):
    cluster_size_xml = "<volume><target><clusterSize unit='KiB'>{}</clusterSize></target></volume>"
    permissions = {"mode": "0640", "owner": 64055, "group": 100}
    program = {
        "own": declare_named_volume(
            "own", size="1MiB", permissions=permissions, extraXml=cluster_size_xml.format(128)
        ),
        "full": declare_named_volume("full", size="4MiB"),
        "typo": declare_named_volume(
            "typo", size="1MiB", extraXml="<volume><target><nocov/></target></volume>"
        ),
    }
    assert "failed to validate" in deploy_program(stack, program, "--continue-on-error", fails=True)
    assert (
        hypervisor.run_command("stat", "--format=%a %u %g", f"{DEFAULT_POOL_PATH}/own").strip()
        == "640 64055 100"
    )
    assert get_image_info(hypervisor, "own")["cluster-size"] == 128 * 1024

    del program["typo"]
    changed = declare_named_volume(
        "own", size="1MiB", permissions={"mode": "0600"}, extraXml=cluster_size_xml.format(64)
    )
    error_output = deploy_program(stack, program | {"own": changed}, fails=True)
    assert error_output.count("would recreate the volume") >= 2

    hypervisor.run_command(
        "qemu-io", "-fqcow2", "-c", "write -P 7 0 4M", f"{DEFAULT_POOL_PATH}/full"
    )
    assert get_image_info(hypervisor, "full")["actual-size"] > 4100 * 1024
    set_properties(program["full"], size="4100KiB")
    deploy_program(stack, program)
    assert get_image_info(hypervisor, "full")["virtual-size"] == 4100 * 1024
    hypervisor.run_command(
        "qemu-io", "-fqcow2", "-c", "read -P 7 0 4M", f"{DEFAULT_POOL_PATH}/full"
    )
    assert "domain" not in hypervisor.list_objects()
    stack.assert_clean()


def test_disk_pool_constrains_names_formats_and_sizes(stack, hypervisor):
    source = {"devices": [create_loop_device(hypervisor)], "format": "dos"}
    pool = {
        "pool": declare_resource("Pool", name="disk", type="disk", source=source, initialize=True)
    }
    common_inputs = {"pool": "${pool.name}", "size": "8MiB"}
    invalid_resources = {
        "the next one is `laba1`": declare_named_volume(None, **common_inputs),
        "`format`: a pool of type `disk` supports only unencrypted raw": declare_named_volume(
            "q", format="qcow2", **common_inputs
        ),
        "`permissions`: a pool of": declare_named_volume(
            "p", permissions={"mode": "600"}, **common_inputs
        ),
    }
    program = {f"v{index}": resource for index, resource in enumerate(invalid_resources.values())}
    output = deploy_program(stack, pool | program, "--continue-on-error", fails=True)
    assert [
        expected_error for expected_error in invalid_resources if expected_error not in output
    ] == [], output
    assert "volume" not in hypervisor.list_objects()

    first_partition, second_partition = (
        declare_named_volume("laba1", **common_inputs),
        declare_named_volume("laba2", {"dependsOn": ["${a}"]}, **common_inputs),
    )
    program = pool | {"a": first_partition, "b": second_partition}
    deploy_program(stack, program)
    outputs = get_resource_states(stack)["b"]["outputs"]
    size = int(hypervisor.run_command("blockdev", "--getsize64", "/dev/laba2"))
    assert (outputs["format"], outputs["path"], outputs["capacityBytes"]) == (
        "raw",
        "/dev/laba2",
        size,
    )
    assert size > 8 * MIB, "a partition ends on a cylinder"

    set_properties(second_partition, size="32MiB")
    assert "resize it with `parted`" in deploy_program(stack, program, fails=True)
    hypervisor.run_command("parted", "--script", "/dev/laba", "resizepart", "2", "64MiB")
    hypervisor.run_virsh("pool-refresh", "disk")
    stack.run_up("--refresh")
    stack.assert_clean()

    deploy_program(stack, pool)
    assert "volume" not in hypervisor.list_objects()


def test_read_only_qcow2_disk_is_resized_only_after_guest_stops(stack, hypervisor):
    disks = [{"volumeId": "${shared.id}", "readOnly": True}]
    program = {
        "shared": declare_named_volume("shared", size="1MiB"),
        "vm": declare_resource("Domain", name="vm", memory="64MiB", disks=disks),
    }
    deploy_program(stack, program)
    set_properties(program["shared"], size="2MiB")
    stack.write_program(program)
    assert "read-only disk or a backing file of the guest `vm`" in stack.run_preview(fails=True)
    hypervisor.run_virsh("destroy", "vm")
    stack.run_up()
    assert get_image_info(hypervisor, "shared")["virtual-size"] == 2 * MIB


def test_pool_and_secret_accept_host_qualified_ids(stack, hypervisor):
    def build_program(pool):
        return {
            "pool": {"type": "libvirt:Pool", "get": {"id": pool}},
            "key": declare_resource("Secret", usage={"type": "iscsi", "name": "san"}, value="hush"),
            "disk": declare_named_volume("disk", pool="${pool.id}", size="1MiB"),
            "seed": declare_resource("CloudInitDisk", pool="${pool.id}", userData="#cloud-config"),
            "san": declare_resource("Pool", type="iscsi", source=source, running=False),
        }

    auth = {"username": "me", "secretId": f"{hypervisor.uri}#${{key.id}}"}
    source = {"hosts": [{"name": LOOPBACK}], "devices": ["iqn.2021-10.test.lab:a"], "auth": auth}
    wrong_host_volume = declare_named_volume(
        "stray", pool="qemu+unix:///system?socket=/absent#default", size="1MiB"
    )
    stack.write_program(build_program(f"{hypervisor.uri}#default") | {"stray": wrong_host_volume})
    assert "the pool `default` is on " in stack.run_up("--continue-on-error", fails=True)
    stack.write_program(build_program(f"{hypervisor.uri}#default"))
    stack.run_refresh()
    assert stack.get_planned_steps().keys() <= {"pool"}
    stack.write_program(build_program("default"))
    assert stack.get_planned_steps().keys() <= {"pool"}


def test_every_import_id_format_resolves_to_same_volume(stack, hypervisor):
    hypervisor.run_virsh("vol-create-as", "default", "base", "1M")

    def build_program(volume_id):
        return {
            "base": {"type": "libvirt:Volume", "get": {"id": volume_id}},
            "overlay": declare_named_volume("overlay", baseVolumeId="${base.id}"),
            "vm": declare_stopped_domain(
                name="vm", disks=[{"volumeId": "${base.id}", "readOnly": True}]
            ),
        }

    deploy_program(stack, build_program("default/base"))
    assert get_image_info(hypervisor, "overlay")["backing-filename"] == f"{DEFAULT_POOL_PATH}/base"
    assert (
        hypervisor.get_xml("domain", "vm").find(".//disk/source").get("file")
        == f"{DEFAULT_POOL_PATH}/base"
    )
    stack.assert_clean()
    for volume_id in (f"{DEFAULT_POOL_PATH}/base", f"{hypervisor.uri}#default/base", "base"):
        stack.write_program(build_program(volume_id))
        assert {
            name: step for name, step in stack.get_planned_steps().items() if name != "base"
        } == {}
    stack.run_up()
    stack.assert_clean()


def test_encrypted_volume_protects_its_secret_and_is_resized(stack, hypervisor):
    encryption = {"secretId": "${key.id}"}
    program = {
        "key": declare_resource("Secret", value="hush-phrase"),
        "safe": declare_named_volume("safe", size="1MiB", encryption=encryption),
    }
    deploy_program(stack, program)
    assert get_image_info(hypervisor, "safe")["encrypted"]
    secret_id = get_resource_states(stack)["key"]["id"]

    # After a pool refresh, libvirt no longer associates the secret with the volume.
    hypervisor.run_virsh("pool-refresh", "default")
    changed = program | {"key": declare_resource("Secret", value="hush-other")}
    assert f"would lock the volume `{DEFAULT_POOL_PATH}/safe`" in deploy_program(
        stack, changed, fails=True
    )
    encryption["secretId"] = secret_id
    error_output = deploy_program(stack, {"safe": program["safe"]}, fails=True)
    assert f"in use by the volume `{DEFAULT_POOL_PATH}/safe`" in error_output

    hypervisor.run_command("cp", f"{DEFAULT_POOL_PATH}/safe", f"{DEFAULT_POOL_PATH}/copy")
    invalid_resources = {
        "no secret is known to open it": declare_stopped_domain(
            disks=[{"volumeId": "default/copy"}]
        ),
        "its copy would not be": declare_named_volume("clone", cloneFrom="${safe.id}"),
        "cannot be a backing file": declare_named_volume("over", baseVolumeId="${safe.id}"),
    }
    invalid_program = {
        f"f{index}": resource for index, resource in enumerate(invalid_resources.values())
    }
    output = deploy_program(stack, program | invalid_program, "--continue-on-error", fails=True)
    assert [
        expected_error for expected_error in invalid_resources if expected_error not in output
    ] == [], output
    image = declare_named_volume("image", source="image.raw", encryption=encryption)
    assert "would be copied unencrypted" in deploy_program(
        stack, program | {"image": image}, fails=True
    )

    encryption["secretId"] = "${key.id}"
    set_properties(program["safe"], size="2MiB")
    program["copy"] = declare_named_volume(
        "copy", {"import": "default/copy"}, encryption=encryption
    )
    program["vm"] = declare_stopped_domain(name="vm", disks=[{"volumeId": "${copy.id}"}])
    deploy_program(stack, program)
    assert get_image_info(hypervisor, "safe")["virtual-size"] == 2 * MIB
    assert hypervisor.get_xml("domain", "vm").find(".//encryption/secret").get("uuid") == secret_id

    unencrypted_volume = declare_named_volume("copy", disposable=True, size="1MiB")
    error_output = deploy_program(stack, program | {"copy": unencrypted_volume}, fails=True)
    assert "the guest `vm` will open it with the old `encryption`" in error_output
    set_properties(unencrypted_volume, name="plain")
    deploy_program(stack, program | {"copy": unencrypted_volume})
    assert hypervisor.get_xml("domain", "vm").find(".//encryption") is None
    stack.assert_clean()
    stack.run_destroy()
    assert (hypervisor.list_objects(), hypervisor.run_virsh("secret-list")) == (
        {"pool": ["default"]},
        "",
    )
