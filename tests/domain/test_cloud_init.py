"""The lifecycle of a CloudInitDisk."""

import pytest

from lab import PlannedStep, run_command
from lab.programs import (
    DEFAULT_POOL_PATH,
    declare_booting_domain,
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_import_error,
    get_resource_states,
    import_resources,
    run_suggested_import,
    set_properties,
)

pytestmark = pytest.mark.no_dhcp_ping

SEED_INPUTS = {
    "userData": '#cloud-config\n\t"quoted" \\ <é> 100%',
    "metaData": "instance-id: one\n",
    "networkConfig": "version: 2\n",
    "vendorData": "#!/bin/sh\n",
}
FILE_NAMES = ["user-data", "meta-data", "network-config", "vendor-data"]
EXPECTED_FILES = dict(zip(FILE_NAMES, SEED_INPUTS.values(), strict=True))
FIRST_BOOT_WARNING = "will not repeat its first-boot steps"


def declare_seed(name, options=None, **properties):
    return declare_resource("CloudInitDisk", options, name=name, **properties)


def read_user_data(hypervisor, name):
    """Reads `user-data` with `isoinfo`, independently of the provider's ISO parser."""
    return hypervisor.run_command(
        "isoinfo", "-J", "-x", "/user-data", "-i", f"{DEFAULT_POOL_PATH}/{name}"
    )


def create_external_seed(hypervisor, directory, name, user_data, label="cidata"):
    files = [directory / "user-data", directory / "meta-data"]
    for file, content in zip(files, [user_data, "instance-id: theirs\n"], strict=True):
        file.write_text(content)
    run_command(
        "genisoimage",
        "-J",
        "-R",
        "-V",
        label,
        "-o",
        hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}"),
        *files,
    )


def test_guest_reads_seed_after_update_and_replacement(stack, hypervisor):
    program = {
        "net": declare_isolated_network(),
        "seed": declare_seed("seed", **SEED_INPUTS),
        "vm": declare_booting_domain(name="vm", cloudInitDiskId="${seed.id}"),
    }
    deploy_program(stack, program)
    ip = hypervisor.wait_for_address("vm")
    initial_report = hypervisor.get_guest_report(ip)
    assert initial_report["cidata"] == EXPECTED_FILES

    long_user_data = "#cloud-config\n" + "# more\n" * 1000
    program["seed"] = declare_seed("seed", userData=long_user_data)
    deploy_program(stack, program)
    default_files = {
        "meta-data": 'instance-id: "seed"\n',
        "network-config": None,
        "vendor-data": None,
    }
    assert hypervisor.get_guest_report(ip)["cidata"] == default_files | {
        "user-data": long_user_data
    }

    program["seed"] = declare_seed("renamed", **SEED_INPUTS)
    deploy_program(stack, program)
    assert hypervisor.list_objects()["volume"] == ["default/renamed"]
    assert hypervisor.get_guest_report(ip)["cidata"] == EXPECTED_FILES

    del program["seed"]
    set_properties(program["vm"], cloudInitDiskId=None)
    deploy_program(stack, program)
    final_report = hypervisor.get_guest_report(ip)
    assert (final_report["cidata"], final_report["bootId"]) == (None, initial_report["bootId"])
    assert "volume" not in hypervisor.list_objects()
    stack.assert_clean()


def test_seed_update_drift_repair_and_pool_change(stack, hypervisor, tmp_path):
    hypervisor.run_virsh("pool-create-as other dir --target /var/lib/libvirt/other --build")
    program = {
        name: declare_seed(name, **SEED_INPUTS)
        for name in ("edited", "tampered", "wiped", "gone", "moved")
    }
    deploy_program(stack, program)
    images = {name: hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}") for name in program}
    [original] = {image.read_bytes() for image in images.values()}

    large_user_data = "#" * 1_500_000
    set_properties(program["edited"], userData=large_user_data)
    set_properties(program["moved"], pool="other")
    stack.write_program(program)
    assert stack.get_planned_steps() == {
        "edited": PlannedStep("update", {"userData": "update"}),
        "moved": PlannedStep("replace", {"pool": "add-replace"}),
    }
    assert FIRST_BOOT_WARNING in stack.run_up()
    assert read_user_data(hypervisor, "edited") == large_user_data
    assert not images["moved"].exists()
    assert hypervisor.get_path("/var/lib/libvirt/other/moved").read_bytes() == original

    create_external_seed(hypervisor, tmp_path, "tampered", "theirs")
    images["wiped"].write_bytes(b"")
    images["gone"].unlink()
    set_properties(program["edited"], userData="short", metaData="instance-id: two\n")
    assert FIRST_BOOT_WARNING not in deploy_program(stack, program, "--refresh")
    assert read_user_data(hypervisor, "edited") == "short"
    assert b"####" not in images["edited"].read_bytes(), "old data may contain a secret"
    for name in ("tampered", "wiped", "gone"):
        assert images[name].read_bytes() == original, name
    stack.assert_clean()
    stack.run_destroy()
    assert "volume" not in hypervisor.list_objects()


def test_seed_import_accepts_every_id_format(stack, hypervisor, tmp_path):
    for name in "abcdef":
        create_external_seed(hypervisor, tmp_path, name, f"#cloud-config\n# {name}\n")
    create_external_seed(hypervisor, tmp_path, "installer", "", label="DEBIAN")
    assert "import it as a Volume" in get_import_error(stack, "CloudInitDisk", "installer")

    ids = {"a": f"{DEFAULT_POOL_PATH}/a", "b": "default/b", "c": "c", "d": f"{hypervisor.uri}#d"}
    program = import_resources(stack, "CloudInitDisk", ids)
    assert "userData" not in program["b"]["properties"]
    set_properties(program["b"], userData="#cloud-config\n# b\n")
    stack.write_program(program)
    assert "cloud-config" not in stack.run_pulumi("stack", "export")
    assert stack.get_planned_steps() == {}

    program["e"] = declare_seed("e", userData="ours")
    error_output = deploy_program(stack, program, fails=True)
    assert read_user_data(hypervisor, "e") == "#cloud-config\n# e\n"
    run_suggested_import(stack, error_output)
    program["f"] = declare_seed("f", {"import": "default/f"}, userData="ours")
    deploy_program(stack, program)
    assert {n: s["id"] for n, s in get_resource_states(stack).items()} == {
        n: f"{DEFAULT_POOL_PATH}/{n}" for n in program
    }
    assert [read_user_data(hypervisor, name) for name in "ef"] == ["ours"] * 2
    stack.assert_clean()


def test_attached_seed_is_not_deleted(stack, hypervisor):
    program = {"seed": declare_seed("seed"), "vm": declare_stopped_domain(name="vm")}
    deploy_program(stack, program)
    set_properties(program["vm"], cloudInitDiskId=f"{DEFAULT_POOL_PATH}/seed")
    deploy_program(stack, program)
    del program["seed"]
    assert "in use by the guest `vm`" in deploy_program(stack, program, fails=True)
    assert hypervisor.list_objects()["volume"] == ["default/seed"]

    set_properties(program["vm"], cloudInitDiskId=None)
    deploy_program(stack, program)
    assert "volume" not in hypervisor.list_objects()
    stack.assert_clean()


def test_user_data_without_cloud_config_header_is_rejected(stack):
    seed = declare_resource("CloudInitDisk", userData="hostname: web\nssh_authorized_keys: [key]\n")
    stack.write_program({"seed": seed})
    assert "make `#cloud-config` its first line" in stack.run_preview(fails=True)
