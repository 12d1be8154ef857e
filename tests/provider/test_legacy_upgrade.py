"""A stack of pulumi-libvirt 0.5.4 migrates to this provider while its guest runs."""

import json
import uuid

import pytest

from lab import Guest, wait_until
from lab.networks import get_reserved_ips
from lab.programs import (
    declare_resource,
    deploy_program,
    format_urn,
    get_resource_states,
    set_properties,
)

MAC = "52:54:00:aa:00:01"
USER_DATA = "#cloud-config\nhostname: web\n"
IGNITION = '{"ignition":{"version":"3.3.0"}}'
POOL_PATH = "/var/lib/libvirt/lab"


def create_legacy_objects(hypervisor):
    """Creates the objects of provider 0.5.4, with the watchdog and console that an XSLT added."""
    guest = Guest()
    hypervisor.run_virsh(f"pool-define-as lab dir --target {POOL_PATH}; pool-start lab --build")
    hypervisor.get_path("/run/user-data").write_text(USER_DATA)
    hypervisor.get_path(f"{POOL_PATH}/ign-3333333").write_text(IGNITION)
    script = f"""cd /run && touch meta-data network-config &&
        genisoimage -quiet -o {POOL_PATH}/seed-2222222 -V cidata -J -r \
            user-data meta-data network-config &&
        qemu-img create -q -f qcow2 {POOL_PATH}/base 64M &&
        qemu-img create -q -f qcow2 -F qcow2 -b {POOL_PATH}/base {POOL_PATH}/root-1111111 1G"""
    hypervisor.run_command("sh", "-c", script)
    hypervisor.define_object(
        "network",
        f"""<network><name>net-4444444</name><forward mode='nat'/><domain name='lab.test'/>
        <dns enable='yes'><host ip='10.17.3.50'><hostname>db</hostname></host></dns>
        <ip family='ipv4' address='10.17.3.1' prefix='24'>
        <dhcp><range start='10.17.3.2' end='10.17.3.254'/>
        <host mac='{MAC}' name='web' ip='10.17.3.10'/></dhcp></ip></network>""",
    )
    graphics_xml = "<graphics type='vnc'><listen type='none'/></graphics>"
    hypervisor.define_object(
        "domain",
        f"""<domain type='qemu'><name>web-5555555</name><memory unit='MiB'>256</memory>
        <os><type machine='pc'>hvm</type><kernel>{guest.kernel}</kernel>
        <initrd>{guest.initrd}</initrd>
        <cmdline>{guest.cmdline}</cmdline></os><features><acpi/><apic/><pae/></features><devices>
        <disk type='volume'><driver type='qcow2'/>
        <source pool='lab' volume='root-1111111'/><target dev='vda'/></disk>
        <disk type='file' device='cdrom'><source file='{POOL_PATH}/seed-2222222'/>
        <target dev='hdd'/><serial>cloudinit</serial></disk>
        <interface type='network'><mac address='{MAC}'/>
        <source network='net-4444444'/><model type='virtio'/></interface>
        <console type='pty'/><console type='pty'><target type='virtio'/></console>
        {graphics_xml}<watchdog model='i6300esb'/></devices></domain>""",
    )
    hypervisor.define_object(
        "domain",
        f"""<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
        <name>core</name><memory unit='MiB'>512</memory><os><type machine='pc'>hvm</type></os>
        <devices>{graphics_xml}</devices><qemu:commandline><qemu:arg value='-fw_cfg'/>
        <qemu:arg value='name=opt/com.coreos/config,file={POOL_PATH}/ign-3333333'/>
        </qemu:commandline></domain>""",
    )
    hypervisor.run_virsh("pool-refresh lab; net-start net-4444444; net-autostart net-4444444")


def build_legacy_state(hypervisor):
    """Returns each resource's type, id and inputs, by name."""
    seed_id, ignition_id = (
        f"{POOL_PATH}/{name};{uuid.uuid4()}" for name in ("seed-2222222", "ign-3333333")
    )
    network_uuid = hypervisor.run_virsh("net-uuid", "net-4444444")
    autonamed_inputs = {"__defaults": ["name"], "pool": "lab"}
    web_inputs = {
        "__defaults": ["name", "running", "vcpu"],
        "name": "web-5555555",
        "running": True,
        "vcpu": 1,
        "memory": 256,
        "cloudinit": seed_id,
        "disks": [{"__defaults": ["scsi"], "scsi": False, "volumeId": f"{POOL_PATH}/root-1111111"}],
        "networkInterfaces": [
            {"networkId": network_uuid, "addresses": ["10.17.3.10"], "waitForLease": True}
        ],
        "xml": {"xslt": "<xsl:stylesheet/>"},
    }
    return {
        "pool": (
            "Pool",
            hypervisor.run_virsh("pool-uuid", "lab"),
            {"name": "lab", "target": {"path": POOL_PATH}},
        ),
        "base": (
            "Volume",
            f"{POOL_PATH}/base",
            {"name": "base", "pool": "lab", "source": "base.qcow2"},
        ),
        "root": (
            "Volume",
            f"{POOL_PATH}/root-1111111",
            autonamed_inputs | {"name": "root-1111111", "size": 2**30},
        ),
        "seed": (
            "CloudInitDisk",
            seed_id,
            autonamed_inputs | {"name": "seed-2222222", "userData": USER_DATA},
        ),
        "ign": (
            "Ignition",
            ignition_id,
            autonamed_inputs | {"name": "ign-3333333", "content": IGNITION},
        ),
        "net": (
            "Network",
            network_uuid,
            {"__defaults": ["mode", "name"], "name": "net-4444444", "mode": "nat"},
        ),
        "core": (
            "Domain",
            hypervisor.run_virsh("domuuid", "core"),
            {"name": "core", "coreosIgnition": ignition_id},
        ),
        "web": ("Domain", hypervisor.run_virsh("domuuid", "web-5555555"), web_inputs),
    }


@pytest.fixture
def legacy_stack(stack, hypervisor):
    create_legacy_objects(hypervisor)
    stack.run_up()
    export = json.loads(stack.run_pulumi("stack", "export"))
    resources = export["deployment"]["resources"]
    token, settings = "pulumi:providers:libvirt", {"uri": hypervisor.uri}
    provider = {
        "urn": f"urn:pulumi:lab::lab::{token}::default",
        "type": token,
        "id": str(uuid.uuid4()),
    }
    resources.append(provider | {"custom": True, "inputs": settings, "outputs": settings})
    for name, (kind, resource_id, inputs) in build_legacy_state(hypervisor).items():
        resources.append(
            {
                "urn": format_urn(kind, name),
                "type": format_urn(kind, name).split("::")[2],
                "custom": True,
                "id": resource_id,
                "inputs": {"__defaults": []} | inputs,
                "outputs": {key: value for key, value in inputs.items() if key != "__defaults"}
                | {"id": resource_id},
                "parent": resources[0]["urn"],
                "provider": f"{provider['urn']}::{provider['id']}",
                "dependencies": [resource["urn"] for resource in resources[2:]],
            }
        )
    resources[-1]["outputs"]["networkInterfaces"] = [{"mac": MAC.upper()}]
    (stack.project / "old.json").write_text(json.dumps(export))
    stack.run_pulumi("stack", "import", "--file", "old.json")
    return stack


def build_migrated_program():
    guest, pool_reference = Guest(), {"pool": "${pool.name}"}
    nic = {
        "networkId": "${net.id}",
        "addresses": ["10.17.3.10"],
        "waitForIp": True,
    }
    dns = {"enabled": True, "hosts": [{"hostnames": ["db"], "ip": "10.17.3.50"}]}
    common_inputs = {"type": "qemu", "graphics": {"type": "vnc"}, "restartPolicy": "fail"}
    return {
        "pool": declare_resource("Pool", name="lab", type="dir", path=POOL_PATH),
        "net": declare_resource(
            "Network",
            addresses=["10.17.3.0/24"],
            domain="lab.test",
            dhcp={"enabled": True},
            dns=dns,
        ),
        "base": declare_resource("Volume", name="base", source="base.qcow2", **pool_reference),
        "root": declare_resource(
            "Volume", baseVolumeId="${base.id}", size="1GiB", **pool_reference
        ),
        "seed": declare_resource("CloudInitDisk", userData=USER_DATA, **pool_reference),
        "ign": declare_resource("Ignition", content=IGNITION, **pool_reference),
        "core": declare_resource(
            "Domain", name="core", running=False, ignitionId="${ign.id}", **common_inputs
        ),
        "web": declare_resource(
            "Domain",
            memory="256MiB",
            kernel=guest.kernel,
            initrd=guest.initrd,
            cmdline=guest.cmdline,
            cloudInitDiskId="${seed.id}",
            disks=[{"volumeId": "${root.id}"}],
            networkInterfaces=[nic],
            consoles=[{"type": "serial"}, {"type": "virtio"}],
            **common_inputs,
        ),
    }


def dump_definitions(hypervisor):
    dump_commands = (
        "dumpxml web-5555555 --inactive; dumpxml core; net-dumpxml net-4444444 --inactive"
    )
    return hypervisor.run_virsh(dump_commands), hypervisor.list_objects()


def test_legacy_stack_is_migrated_updated_live_and_destroyed(legacy_stack, hypervisor):
    stack, resources = legacy_stack, build_migrated_program()
    hypervisor.run_virsh("start", "web-5555555")
    boot_id = hypervisor.get_guest_report("10.17.3.10")["bootId"]
    original_definitions, ids = (
        dump_definitions(hypervisor),
        {name: state["id"] for name, state in get_resource_states(stack).items()},
    )

    strict_program = {
        name: resource | {"options": {"replaceOnChanges": ["*"]}}
        for name, resource in resources.items()
    }
    strict_program["web"]["options"]["ignoreChanges"] = ["disks"]
    stack.write_program(strict_program, outputs={"ip": "${web.ipAddress}"})
    assert {name: step.op for name, step in stack.get_planned_steps().items()} == dict.fromkeys(
        resources, "update"
    )
    stack.run_up()
    assert stack.get_outputs() == {"ip": "10.17.3.10"}
    assert dump_definitions(hypervisor) == original_definitions
    stack.assert_clean()
    assert {name: state["id"] for name, state in get_resource_states(stack).items()} == ids

    resources["data"] = declare_resource("Volume", pool="${pool.name}", size="8MiB")
    resources["web"]["properties"]["disks"].append({"volumeId": "${data.id}"})
    set_properties(resources["seed"], userData=USER_DATA + "# edited\n")
    resources["ign2"] = declare_resource(
        "Ignition", name="ign2", pool="${pool.name}", content=IGNITION
    )
    set_properties(resources["core"], ignitionId="${ign2.id}")
    deploy_program(stack, resources)
    wait_until("the new disk", lambda: len(hypervisor.get_guest_report("10.17.3.10")["disks"]) == 2)
    assert hypervisor.get_guest_report("10.17.3.10")["bootId"] == boot_id
    assert hypervisor.get_xml("domain", "web-5555555").find("devices/watchdog") is not None
    core_xml = hypervisor.run_virsh("dumpxml", "core")
    assert f"{POOL_PATH}/ign2" in core_xml
    assert "-fw_cfg" not in core_xml
    stack.assert_clean()

    stack.run_destroy()
    assert hypervisor.list_objects() == {"pool": ["default"]}
    assert hypervisor.run_command("ls", POOL_PATH) == ""


def test_legacy_inputs_get_migration_advice_and_refresh_works_before_migration(
    legacy_stack, hypervisor
):
    stack, resources = legacy_stack, build_migrated_program()
    stack.write_program(resources | {"web": declare_resource("Domain", memory=256)})
    assert "write the MiB with their unit" in stack.run_preview(fails=True)

    hypervisor.run_virsh("pool-destroy", "lab")
    assert "may still exist" in stack.run_refresh(fails=True)
    hypervisor.run_virsh("pool-start lab; undefine core")
    stack.run_refresh()
    assert set(get_resource_states(stack)) == set(resources) - {"core"}
    invalid_program = build_migrated_program()
    # A console that is added in the same run does not substitute for the missing one.
    set_properties(invalid_program["web"], consoles=[{"type": "serial"}, {"type": "serial"}])
    assert 'consoles: lacks `{"type":"virtio"}`' in deploy_program(
        stack, invalid_program, fails=True
    )
    set_properties(invalid_program["base"], source="newer.qcow2")
    assert "would recreate the volume" in deploy_program(stack, invalid_program, fails=True)
    deploy_program(stack, resources)
    assert get_reserved_ips(hypervisor, "net-4444444") == {"10.17.3.10"}
    assert hypervisor.list_objects()["domain"] == ["core", "web-5555555"]
    stack.assert_clean()


def test_deleting_legacy_domain_removes_its_reservation(legacy_stack, hypervisor):
    legacy_stack.run_destroy("--target", format_urn("Domain", "web"))
    assert hypervisor.list_objects()["domain"] == ["core"]
    assert get_reserved_ips(hypervisor, "net-4444444") == set()
