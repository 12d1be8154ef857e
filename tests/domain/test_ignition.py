"""The lifecycles of Ignition and Combustion resources, and their delivery to a guest."""

import json

import pytest

from lab import PlannedStep
from lab.programs import (
    DEFAULT_POOL_PATH,
    add_bom_and_crlf,
    declare_booting_domain,
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    define_domain,
    deploy_program,
    get_import_error,
    import_resources,
    run_suggested_import,
    set_properties,
)
from lab.storage import create_disk_pool

pytestmark = pytest.mark.no_dhcp_ping

CONFIG = '{\n  "ignition": {"version": "3.3.0"},\n  "note": "hush <é> \\\\ 100%"\n}\n'
SHORT_CONFIG = '{"ignition":{"version":"3.3.0"}}\n'
SCRIPT = "#!/bin/bash\n# combustion: network\ncat <<END\nhush\nEND\n"
CONFIG_ENTRY = "opt/com.coreos/config"
SCRIPT_ENTRY = "opt/org.opensuse.combustion/script"


def declare_ignition(name, content=CONFIG, **properties):
    return declare_resource("Ignition", name=name, content=content, **properties)


def declare_combustion(name, content=SCRIPT, **properties):
    return declare_resource("Combustion", name=name, content=content, **properties)


def get_fw_cfg_entries(hypervisor, domain):
    elements = hypervisor.get_xml("domain", domain).findall("sysinfo[@type='fwcfg']/entry")
    return {entry.get("name"): entry.get("file") or entry.text for entry in elements}


def test_guest_reads_config_and_script_across_update_and_removal(stack, hypervisor):
    program = {
        "net": declare_isolated_network(),
        "config": declare_ignition("config", add_bom_and_crlf(CONFIG)),
        "script": declare_combustion("script", add_bom_and_crlf(SCRIPT)),
        "vm": declare_booting_domain(
            name="vm", ignitionId="${config.id}", combustionId="${script.id}"
        ),
    }
    deploy_program(stack, program)
    initial_report = hypervisor.get_guest_report(hypervisor.wait_for_address("vm"))
    assert (initial_report["ignition"], initial_report["combustion"]) == (CONFIG, SCRIPT)
    assert "hush" not in stack.export_plaintext() + hypervisor.run_virsh("dumpxml", "vm")

    set_properties(program["config"], content=SHORT_CONFIG)
    stack.write_program(program)
    preview = stack.run_preview()
    assert "when they are next stopped and started" in preview
    assert "give it a new root volume" in preview
    stack.run_up()
    updated_report = hypervisor.get_guest_report(hypervisor.wait_for_address("vm"))
    assert (updated_report["bootId"], updated_report["ignition"]) == (
        initial_report["bootId"],
        CONFIG,
    )

    del program["script"]
    set_properties(program["vm"], combustionId=None)
    deploy_program(stack, program)
    final_report = hypervisor.get_guest_report(hypervisor.wait_for_address("vm"))
    assert final_report["ignition"] == SHORT_CONFIG.ljust(len(CONFIG.encode()), "\n")
    assert final_report["combustion"] is None
    assert hypervisor.list_objects()["volume"] == ["default/config"]
    stack.assert_clean()


@pytest.mark.slow
def test_file_update_drift_repair_and_pool_change(stack, hypervisor):
    hypervisor.run_virsh("pool-create-as other dir --target /var/lib/libvirt/other --build")
    program = {name: declare_ignition(name) for name in ("respelt", "tampered", "wiped", "moved")}
    program |= {name: declare_combustion(name) for name in ("edited", "garbled", "gone")}
    deploy_program(stack, program)
    files = {name: hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}") for name in program}
    inode = files["edited"].stat().st_ino

    large_script = "#" * 1_500_000
    set_properties(program["edited"], content=large_script)
    set_properties(program["respelt"], content=json.dumps(json.loads(CONFIG), indent=8))
    set_properties(program["moved"], pool="other")
    stack.write_program(program)
    assert stack.get_planned_steps() == {
        "edited": PlannedStep("update", {"content": "update"}),
        "moved": PlannedStep("replace", {"pool": "add-replace"}),
    }
    stack.run_up()
    assert (files["edited"].read_text(), files["edited"].stat().st_ino) == (
        large_script + "\n",
        inode,
    )
    assert not files["moved"].exists()
    assert hypervisor.get_path("/var/lib/libvirt/other/moved").read_text() == CONFIG

    files["tampered"].write_text(SHORT_CONFIG)
    files["wiped"].write_text("")
    files["garbled"].write_bytes(b"\xff" * 1000)
    files["gone"].unlink()
    set_properties(program["edited"], content=SCRIPT)
    deploy_program(stack, program, "--refresh")
    for name in ("tampered", "wiped"):
        assert files[name].read_text() == CONFIG, name
    for name in ("edited", "garbled", "gone"):
        assert files[name].read_text().rstrip("\n") + "\n" == SCRIPT, name
    stack.assert_clean()
    stack.run_destroy()
    assert "volume" not in hypervisor.list_objects()


def test_invalid_content_fails_preview_without_leaking_it(stack):
    cases = [
        (declare_ignition("a", "variant: fcos\nversion: 1.5.0\n# hush\n"), "If it is Butane YAML"),
        (declare_ignition("b", '{"variant": "fcos", "version": "hush"}'), "is a Butane config"),
        (declare_ignition("c", '{\n"hush": 1,\n}'), "trailing comma at line 3"),
        (declare_ignition("d", '{"hush": {}}'), "has no version"),
        (declare_ignition("e", None), "is required"),
        (declare_combustion("f", CONFIG), "declare an Ignition"),
        (declare_combustion("g", "\r\n"), "must not be empty"),
        (declare_combustion("h", "#\0!\0"), "save it as UTF-8"),
        (declare_combustion("i,j"), "has a comma"),
        (declare_stopped_domain(arch="s390x", combustionId="/script"), "has no fw_cfg device"),
    ]
    for resource, expected_error in cases:
        stack.write_program({"wrong": resource})
        error_output = stack.run_preview(fails=True)
        assert expected_error in error_output
        assert "hush" not in error_output


def test_block_pool_is_rejected(stack, hypervisor):
    create_disk_pool(hypervisor)
    program = {"config": declare_ignition("laba1", pool="block")}
    assert "is not file-based" in deploy_program(stack, program, fails=True)
    set_properties(program["config"], pool="default")
    deploy_program(stack, program)
    assert hypervisor.list_objects()["volume"] == ["default/laba1"]
    stack.assert_clean()


def test_files_and_referencing_domain_are_imported(stack, hypervisor):
    for name, text in {"a": CONFIG, "b": CONFIG, "c": CONFIG, "script": SCRIPT}.items():
        hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}").write_text(text)
    hypervisor.run_virsh("vol-create-as default disk 1M")
    for resource_type, name in [
        ("Ignition", "script"),
        ("Combustion", "a"),
        ("Combustion", "disk"),
    ]:
        assert "import it as a Volume" in get_import_error(stack, resource_type, name)
    existing_entries = {
        CONFIG_ENTRY: f"{DEFAULT_POOL_PATH}/a",
        SCRIPT_ENTRY: f"{DEFAULT_POOL_PATH}/script",
    }
    entries_xml = "".join(
        f"<entry name='{name}' file='{file}'/>" for name, file in existing_entries.items()
    )
    unrelated_entry = "<entry name='opt/other'>stays</entry>"
    define_domain(
        hypervisor,
        "vm",
        extra_xml=f"<sysinfo type='fwcfg'>{entries_xml}{unrelated_entry}</sysinfo>",
    )

    program = import_resources(stack, "Ignition", {"a": f"{DEFAULT_POOL_PATH}/a", "b": "default/b"})
    program |= import_resources(stack, "Combustion", {"script": "script"})
    program |= import_resources(stack, "Domain", {"vm": "vm"})
    assert "hush" not in str(program)
    set_properties(program["a"], content=CONFIG)
    set_properties(program["script"], content=SCRIPT)
    assert {"ignitionId", "combustionId"} <= program["vm"]["properties"].keys()
    assert "hush" not in stack.export_plaintext()
    stack.write_program(program)
    assert stack.get_planned_steps() == {}

    program["c"] = declare_ignition("c", SHORT_CONFIG)
    run_suggested_import(stack, deploy_program(stack, program, fails=True))
    set_properties(program["vm"], ignitionId="${c.id}")
    deploy_program(stack, program)
    assert (
        hypervisor.get_path(f"{DEFAULT_POOL_PATH}/c").read_text().rstrip() == SHORT_CONFIG.rstrip()
    )
    assert get_fw_cfg_entries(hypervisor, "vm") == existing_entries | {
        CONFIG_ENTRY: f"{DEFAULT_POOL_PATH}/c",
        "opt/other": "stays",
    }
    stack.assert_clean()


def test_domain_validates_config_reference_and_blocks_its_deletion(stack, hypervisor):
    program = {"config": declare_ignition("config"), "script": declare_combustion("script")}
    program["vm"] = declare_stopped_domain(name="vm", ignitionId="${script.id}")
    assert "is no Ignition config" in deploy_program(stack, program, fails=True)
    hypervisor.get_path(f"{DEFAULT_POOL_PATH}/a,b").write_text(CONFIG)
    set_properties(program["vm"], ignitionId=f"{DEFAULT_POOL_PATH}/a,b")
    assert "has a comma" in deploy_program(stack, program, fails=True)
    hypervisor.run_virsh("vol-delete", f"{DEFAULT_POOL_PATH}/a,b")
    set_properties(program["vm"], ignitionId=f"{DEFAULT_POOL_PATH}/config")
    deploy_program(stack, program)

    # AppArmor is not active here, but `virt-aa-helper --dryrun` prints the domain's rules.
    profile = f"libvirt-{hypervisor.run_virsh('domuuid', 'vm')}"
    helper_command = f"/usr/lib/libvirt/virt-aa-helper --dryrun --replace --uuid {profile}"
    rules = hypervisor.run_command("sh", "-c", f"{helper_command} </etc/libvirt/qemu/vm.xml 2>&1")
    assert f'"{DEFAULT_POOL_PATH}/config" r,' in rules

    definition = hypervisor.run_virsh("dumpxml", "vm")
    hypervisor.define_object(
        "domain", definition.replace(f"{DEFAULT_POOL_PATH}/config", "/elsewhere")
    )
    deploy_program(stack, program, "--refresh")
    assert get_fw_cfg_entries(hypervisor, "vm") == {CONFIG_ENTRY: f"{DEFAULT_POOL_PATH}/config"}

    del program["config"]
    assert "in use by the guest `vm`" in deploy_program(stack, program, fails=True)
    set_properties(program["vm"], ignitionId=None)
    deploy_program(stack, program)
    assert hypervisor.get_xml("domain", "vm").find("sysinfo") is None
    assert hypervisor.list_objects()["volume"] == ["default/script"]
    stack.assert_clean()
