"""The lifecycle of a Domain, verified on its XML definition. No guest OS boots."""

from xml.etree import ElementTree

from lab import PlannedStep
from lab.programs import (
    DEFAULT_POOL_PATH,
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    define_domain,
    deploy_program,
    format_file_disk_xml,
    get_import_error,
    get_resource_states,
    import_resources,
    run_suggested_import,
    set_properties,
)

CONSOLE_LOG = "/var/log/libvirt/console"


def get_attributes(element, *xpaths):
    """Returns the attribute value at each XPath, such as `target/@dev`."""
    pairs = (xpath.split("/@") for xpath in xpaths)
    matches = ((element.find(path), name) for path, name in pairs)
    return tuple(None if child is None else child.get(name) for child, name in matches)


def get_disks(hypervisor, name="vm"):
    """Maps each disk target to its file name and format."""
    elements = hypervisor.get_xml("domain", name).iterfind("devices/disk")
    rows = (
        get_attributes(disk, "target/@dev", "source/@file", "driver/@type") for disk in elements
    )
    return {dev: (file and file.rpartition("/")[2], format) for dev, file, format in rows}


def get_device_address(hypervisor, xpath):
    return hypervisor.get_xml("domain", "vm").find(f"devices/{xpath}/../address").attrib


def edit_persistent_xml(hypervisor, name, replacements):
    xml = hypervisor.run_virsh("dumpxml", "--inactive", name)
    for old, new in replacements.items():
        assert old in xml
        xml = xml.replace(old, new)
    hypervisor.define_object("domain", xml)


def test_scalar_inputs_support_update_drift_repair_and_removal(stack, hypervisor, guest):
    def get_current_values():
        persistent_xml = hypervisor.get_xml("domain", uuid)
        paths = "name title description vcpu currentMemory os/kernel os/initrd os/cmdline"
        is_autostart = uuid in hypervisor.run_virsh("list", "--all", "--autostart", "--uuid")
        return [*(persistent_xml.findtext(path) for path in paths.split()), is_autostart]

    deploy_program(stack, {"vm": declare_stopped_domain(name="vm")})
    uuid = hypervisor.run_virsh("domuuid", "vm")
    assert get_current_values() == ["vm", None, None, "1", "65536", None, None, None, False]

    title, description = "<a> & 'b' \"c\"", "two\n  lines é\n"
    boot_inputs = {"kernel": guest.kernel, "initrd": guest.initrd, "cmdline": "a=<b> c"}
    inputs = {
        "title": title,
        "description": description,
        "vcpu": 3,
        "memory": "0.5 GiB",
        **boot_inputs,
    }
    program = {
        "vm": declare_stopped_domain(
            name="new", autostart=True, machine="q35", type="qemu", **inputs
        )
    }
    deploy_program(stack, program)
    expected = ["new", title, description, "3", "524288", *boot_inputs.values(), True]
    assert get_current_values() == expected

    edit_persistent_xml(
        hypervisor, "new", {">3</vcpu>": ">2</vcpu>", "524288": "131072", "two": "three"}
    )
    hypervisor.run_virsh("autostart new --disable; domrename new theirs")
    stack.run_refresh()
    drifted = ("name", "description", "vcpu", "memory", "autostart")
    assert stack.get_planned_steps() == {
        "vm": PlannedStep("update", dict.fromkeys(drifted, "update"))
    }
    stack.run_up()
    assert get_current_values() == expected

    deploy_program(stack, {"vm": declare_stopped_domain(memory=None)})
    assert get_current_values() == ["new", None, None, "3", "524288", None, None, None, True]
    stack.assert_clean()


def test_machine_change_updates_and_arch_change_replaces(stack, hypervisor):
    program = {
        "vm": declare_stopped_domain(name="vm"),
        "pc": declare_stopped_domain(name="pc", machine="pc"),
    }
    program["arch"] = declare_stopped_domain(name="arch")
    for resource in program.values():
        set_properties(resource, disks=[{"device": "cdrom"}])
    deploy_program(stack, program)
    assert (list(get_disks(hypervisor)), list(get_disks(hypervisor, "pc"))) == (["sda"], ["hda"])
    before = get_resource_states(stack)

    set_properties(program["vm"], machine="pc", running=True)
    set_properties(program["pc"], machine="q35", running=True)
    set_properties(program["arch"], arch="i686")
    deploy_program(stack, program)
    os_types = {name: hypervisor.get_xml("domain", name).find("os/type").attrib for name in program}
    assert "i440fx" in os_types["vm"]["machine"]
    assert "q35" in os_types["pc"]["machine"]
    assert os_types["arch"]["arch"] == "i686"
    not_replaced = [
        name for name in program if hypervisor.run_virsh("domuuid", name) == before[name]["id"]
    ]
    assert not_replaced == ["vm", "pc"]
    stack.assert_clean()


def test_disks_keep_target_and_address_across_updates(stack, hypervisor):
    for name in ("loose.img", "one.iso", "two.iso"):
        hypervisor.run_command("truncate", "--size=1M", f"/var/lib/libvirt/{name}")
    program = {name: declare_resource("Volume", name=name, size="1MiB") for name in "abc"}
    program["raw"] = declare_resource("Volume", name="raw", size="1MiB", format="raw")
    a, b, c, raw = ({"volumeId": f"${{{name}.id}}"} for name in program)
    file_disk_input = {"file": "/var/lib/libvirt/loose.img", "format": "raw", "bus": "scsi"}
    cdrom = {"device": "cdrom", "file": "/var/lib/libvirt/one.iso"}

    def deploy_disks(*disk_inputs):
        deploy_program(
            stack, program | {"vm": declare_stopped_domain(name="vm", disks=list(disk_inputs))}
        )
        return get_disks(hypervisor)

    initial_disks = deploy_disks(a, b, file_disk_input, cdrom)
    assert initial_disks == {
        "vda": ("a", "qcow2"),
        "vdb": ("b", "qcow2"),
        "sda": ("loose.img", "raw"),
        "sdb": ("one.iso", "raw"),
    }
    initial_address = get_device_address(hypervisor, "disk/target[@dev='vdb']")
    assert deploy_disks(cdrom, b, c, file_disk_input, a) == initial_disks | {"vdc": ("c", "qcow2")}
    outputs = stack.get_resource_state("vm")["outputs"]["disks"]
    assert [disk["target"] for disk in outputs] == ["sdb", "vdb", "vdc", "sda", "vda"]

    other_cdrom = cdrom | {"file": "/var/lib/libvirt/two.iso"}
    swapped = {"vdb": ("raw", "raw"), "sdb": ("two.iso", "raw"), "vdc": ("c", "qcow2")}
    assert deploy_disks(other_cdrom, raw, c, file_disk_input, a) == initial_disks | swapped
    assert get_device_address(hypervisor, "disk/target[@dev='vdb']") == initial_address

    flags = {"serial": "S1", "readOnly": True}
    final_inputs = [{"device": "cdrom"}, raw | {"shareable": True}, c | {"target": "sdf"} | flags]
    expected = {"sdb": (None, "raw"), "vdb": ("raw", "raw"), "sdf": ("c", "qcow2")}
    assert deploy_disks(*final_inputs) == expected
    persistent_xml = hypervisor.get_xml("domain", "vm")
    assert persistent_xml.find("devices/disk[serial='S1'][readonly]/target").get("bus") == "scsi"
    assert persistent_xml.find("devices/disk[shareable]/target").get("dev") == "vdb"

    # Removes the flags, changes the buses, and replaces a file with a block device.
    block = {"blockDevice": "/dev/zero", "target": "vdb"}
    moved = deploy_disks({"device": "cdrom", "bus": "scsi"}, block, c | {"bus": "virtio"})
    assert moved == {"sdb": (None, "raw"), "vdb": (None, "raw"), "vda": ("c", "qcow2")}
    persistent_xml = hypervisor.get_xml("domain", "vm")
    assert get_attributes(persistent_xml, ".//disk[@type='block']/source/@dev") == ("/dev/zero",)
    assert get_attributes(persistent_xml, ".//disk[@device='cdrom']/target/@bus") == ("scsi",)
    flags = ("serial", "shareable", "readonly")
    assert [
        flag for flag in flags if persistent_xml.findall(f".//disk[@device='disk']/{flag}")
    ] == []
    assert deploy_disks(*final_inputs) == expected

    hypervisor.run_virsh(
        f"detach-disk vm vdb --config; attach-disk vm {DEFAULT_POOL_PATH}/a vdx --config"
    )
    assert "detach-disk" in stack.run_up("--refresh", fails=True)
    hypervisor.run_virsh("detach-disk vm vdx --config")
    stack.run_up("--refresh")
    assert sorted(get_disks(hypervisor).values(), key=str) == sorted(expected.values(), key=str)
    stack.assert_clean()
    deploy_program(stack, program)
    assert hypervisor.list_objects() == {
        "pool": ["default"],
        "volume": [f"default/{name}" for name in program],
    }


def test_added_disk_does_not_inherit_device_type_of_removed_disk(stack, hypervisor):
    program = {
        name: declare_resource("Volume", name=name, size="1MiB", format="raw") for name in "ab"
    }
    program["vm"] = declare_stopped_domain(
        name="vm", disks=[{"device": "cdrom", "volumeId": "${a.id}"}]
    )
    deploy_program(stack, program)
    set_properties(program["vm"], disks=[{"volumeId": "${b.id}"}])
    deploy_program(stack, program)
    assert get_disks(hypervisor) == {"vda": ("b", "raw")}
    assert hypervisor.get_xml("domain", "vm").find("devices/disk/readonly") is None
    stack.assert_clean()


def test_interfaces_and_consoles_keep_identity_across_updates(stack, hypervisor):
    def deploy_devices(interfaces, consoles):
        vm = declare_stopped_domain(name="vm", networkInterfaces=interfaces, consoles=consoles)
        deploy_program(stack, {"net": declare_isolated_network(), "vm": vm})
        devices = hypervisor.get_xml("domain", "vm").find("devices")
        interface_xpaths = ("mac/@address", "source/@network", "source/@bridge", "model/@type")
        console_elements = [
            *devices.iter("serial"),
            *devices.iterfind("console/target[@type='virtio']/.."),
        ]
        return (
            [
                get_attributes(interface, *interface_xpaths)
                for interface in devices.iter("interface")
            ],
            [(console.tag, *get_attributes(console, "log/@file")) for console in console_elements],
        )

    nic_by_id, bridge = {"networkId": "${net.id}"}, {"bridge": "br9", "model": "e1000e"}
    (first_nic, second_nic), consoles = deploy_devices([nic_by_id, bridge], None)
    assert (first_nic[1:], second_nic[1:]) == (("net", None, "virtio"), (None, "br9", "e1000e"))
    assert consoles == [("serial", None)]

    fixed_mac_nic = {"networkName": "other", "mac": "52:54:00:AA:00:01"}
    console_inputs = [{"type": "serial", "logFile": CONSOLE_LOG}, {"type": "virtio"}]
    interfaces, consoles = deploy_devices(
        [bridge, fixed_mac_nic, {"networkName": "net"}], console_inputs
    )
    assert set(interfaces) == {
        first_nic,
        second_nic,
        ("52:54:00:aa:00:01", "other", None, "virtio"),
    }
    assert consoles == [("serial", CONSOLE_LOG), ("console", None)]

    moved_nics = [{"networkName": "net"}, {"bridge": "br8", "model": "virtio"}]
    interfaces, consoles = deploy_devices(
        [bridge | {"model": "virtio"}, nic_by_id], console_inputs[1:]
    )
    assert set(interfaces) == {first_nic, (second_nic[0], None, "br9", "virtio")}
    assert consoles == [("console", None)]

    pinned_mac_nic = nic_by_id | {"mac": "52:54:00:aa:00:02"}
    interfaces, _ = deploy_devices([bridge, pinned_mac_nic], console_inputs[1:])
    assert sorted(mac for mac, *_ in interfaces) == sorted([second_nic[0], pinned_mac_nic["mac"]])
    first_nic = (pinned_mac_nic["mac"], *first_nic[1:])

    hypervisor.run_virsh("attach-interface", "vm", "network", "net", "--config")
    stack.run_refresh()
    interfaces, consoles = deploy_devices(moved_nics, None)
    assert (len(interfaces), interfaces[0]) == (2, first_nic)
    assert consoles == [("serial", None)]
    assert deploy_devices(None, []) == ([], [])
    stack.assert_clean()


def test_domain_import_accepts_every_id_format_and_preserves_unmodelled_xml(stack, hypervisor):
    hypervisor.run_virsh("vol-create-as", "default", "disk", "1M")
    devices = f"""
        <disk type='file'>
          <driver cache='none'/><source file='{DEFAULT_POOL_PATH}/disk'/>
          <target dev='vda'/><boot order='1'/>
        </disk>
        <disk type='file' device='cdrom'><target dev='sda' bus='sata'/></disk>
        <interface type='network'><source network='theirs'/><mtu size='1400'/></interface>
        <serial type='file'><source path='{CONSOLE_LOG}'/></serial>
        <graphics type='vnc' listen='127.0.0.1' passwd='hush'/><watchdog model='i6300esb'/>
    """
    metadata = "<metadata><x:tool xmlns:x='urn:other'>theirs &amp; kept</x:tool></metadata>"
    define_domain(hypervisor, "full", devices, metadata)
    define_domain(hypervisor, "user", "<interface type='user'/>")
    for name in ("bare", "clash", "option"):
        define_domain(hypervisor, name)
    uuids = {
        name: hypervisor.run_virsh("domuuid", name) for name in hypervisor.list_objects()["domain"]
    }
    before = hypervisor.run_virsh("dumpxml", "full", "--security-info")
    assert "the id is its UUID or its name" in get_import_error(stack, "Domain", "absent")

    ids = {"full": "full", "user": uuids["user"], "bare": f"{hypervisor.uri}#bare"}
    program = import_resources(stack, "Domain", ids)
    assert program["full"]["properties"]["disks"][0] == {
        "cache": "none",
        "target": "vda",
        "volumeId": f"{DEFAULT_POOL_PATH}/disk",
    }
    assert stack.get_planned_steps() == {}

    program["clash"] = declare_stopped_domain(name="clash")
    error_output = deploy_program(stack, program, fails=True)
    assert "a domain named `clash` already exists" in error_output
    run_suggested_import(stack, error_output)
    program["option"] = declare_stopped_domain({"import": "option"}, name="option", title="ours")
    set_properties(program["full"], memory="128MiB")
    deploy_program(stack, program)
    assert {name: state["id"] for name, state in get_resource_states(stack).items()} == uuids
    assert hypervisor.get_xml("domain", "option").findtext("title") == "ours"
    after = hypervisor.run_virsh("dumpxml", "full", "--security-info")
    assert after == before.replace(">65536<", ">131072<")
    stack.assert_clean()


def test_missing_domain_is_recreated_and_saved_state_does_not_block_delete(stack, hypervisor):
    program = {name: declare_stopped_domain(name=name) for name in ("gone", "late")}
    program["saved"] = declare_stopped_domain(name="saved", running=None)
    program["disk"] = declare_resource("Volume", name="disk", size="1MiB")
    program["snapped"] = declare_stopped_domain(name="snapped", disks=[{"volumeId": "${disk.id}"}])
    deploy_program(stack, program)
    hypervisor.run_virsh("undefine gone; managedsave saved; snapshot-create-as snapped")

    set_properties(program["gone"], title="new")
    assert "run `pulumi refresh`" in deploy_program(stack, program, fails=True)
    stack.run_up("--refresh")
    assert hypervisor.get_xml("domain", "gone").findtext("title") == "new"
    resized = program | {"saved": declare_stopped_domain(name="saved", running=None, vcpu=2)}
    assert "virsh managedsave-remove" in deploy_program(stack, resized, fails=True)
    hypervisor.run_virsh("managedsave-remove", "saved")
    stack.run_up()
    assert hypervisor.get_xml("domain", "saved").findtext("vcpu") == "2"
    stack.assert_clean()

    hypervisor.run_virsh("undefine late; start saved; managedsave saved")
    stack.run_destroy()
    assert hypervisor.list_objects() == {"pool": ["default"]}


def test_failed_create_rolls_back_and_suggested_fix_succeeds(stack, hypervisor):
    hypervisor.run_virsh("vol-create-as default held 1M; vol-create-as default base 1M")
    hypervisor.run_virsh("vol-create-as default over 1M --format=qcow2 --backing-vol=base")
    hypervisor.run_command("truncate", "--size=1M", "/var/lib/libvirt/loose")
    define_domain(hypervisor, "holder", format_file_disk_xml(f"{DEFAULT_POOL_PATH}/held"))
    hypervisor.run_virsh("start", "holder")
    in_use_disk, backing_disk = (
        {"volumeId": f"{DEFAULT_POOL_PATH}/{name}"} for name in ("held", "base")
    )
    non_pool_disk = {"file": "/var/lib/libvirt/loose"}
    attempts_by_error = {
        "attached to the guest `holder`": (
            {"disks": [in_use_disk]},
            {"disks": [in_use_disk | {"shareable": True}]},
        ),
        "is the backing file of the overlay": (
            {"disks": [backing_disk]},
            {"disks": [backing_disk | {"readOnly": True}]},
        ),
        "set the disk's `format`": (
            {"disks": [non_pool_disk]},
            {"disks": [non_pool_disk | {"format": "raw"}]},
        ),
        "offers no KVM": ({"type": "kvm"}, {}),
        "could not start the domain": ({"running": True, "kernel": "/absent"}, {"running": True}),
    }

    def build_program(attempt_index):
        return {
            f"vm{n}": declare_stopped_domain(**attempts[attempt_index])
            for n, attempts in enumerate(attempts_by_error.values())
        }

    output = deploy_program(stack, build_program(0), "--continue-on-error", fails=True)
    assert [message for message in attempts_by_error if message not in output] == [], output
    assert hypervisor.list_objects()["domain"] == ["holder"]
    assert get_resource_states(stack) == {}
    deploy_program(stack, build_program(1))
    assert len(hypervisor.list_objects()["domain"]) == 1 + len(attempts_by_error)
    stack.assert_clean()


def test_rejected_update_leaves_domain_unchanged(stack, hypervisor):
    def get_domain_state():
        autostart_names = hypervisor.run_virsh("list", "--all", "--autostart", "--name")
        return ElementTree.tostring(hypervisor.get_xml("domain", "vm")), autostart_names

    define_domain(hypervisor, "taken")
    deploy_program(stack, {"vm": declare_stopped_domain(name="vm")})
    before = get_domain_state()
    for message, inputs in {
        "belongs to another domain": {"name": "taken"},
        "could not define": {"autostart": True, "disks": [{"device": "cdrom", "bus": "ide"}]},
    }.items():
        assert message in deploy_program(
            stack, {"vm": declare_stopped_domain(**{"name": "vm"} | inputs)}, fails=True
        )
        assert get_domain_state() == before
    stack.write_program({"vm": declare_stopped_domain(name="vm")})
    stack.assert_clean()
