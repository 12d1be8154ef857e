"""Behavior common to all resources: config, previews, secrets, names, options and failures."""

import json
import os
import re

from lab import PlannedStep, Stack
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_resource_states,
    mark_secret,
    serve_stalled_download,
    set_properties,
)

INITIAL_OBJECTS = {"pool": ["default"]}
UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"


def declare_small_volume(options=None, **properties):
    return declare_resource("Volume", options, **{"size": "1MiB"} | properties)


def test_host_is_required_from_input_config_or_environment(hypervisor, tmp_path):
    stack = Stack(tmp_path, None)
    error_output = deploy_program(stack, {"a": declare_small_volume(name="a")}, fails=True)
    assert re.search(r"`host`.*uri|uri.*`host`", error_output), error_output

    program = {"a": declare_small_volume(name="a", host=hypervisor.uri)}
    deploy_program(stack, program)
    stack.env["LIBVIRT_DEFAULT_URI"] = hypervisor.uri
    deploy_program(stack, program | {"b": declare_small_volume(name="b")})
    assert hypervisor.list_objects()["volume"] == ["default/a", "default/b"]
    stack.assert_clean()


def test_invalid_config_values_are_reported_together(stack, hypervisor):
    for key, value in {"uri": "qemu:/system", "connectTimeout": "30", "timeout": "x"}.items():
        stack.set_config(f"libvirt:{key}", value)
    error_output = deploy_program(stack, {"a": declare_small_volume()}, fails=True)
    assert "uri: must be a libvirt URI" in error_output
    assert re.search(r"connectTimeout: .*`\d+s`", error_output), error_output
    assert "timeout: is not an input" in error_output
    assert hypervisor.list_objects() == INITIAL_OBJECTS


def test_provider_config_change_replaces_nothing(stack, hypervisor):
    program = {"disk": declare_small_volume(), "vm": declare_stopped_domain()}
    deploy_program(stack, program)
    ids = {name: state["id"] for name, state in get_resource_states(stack).items()}

    stack.set_config("libvirt:connectTimeout", "45s")
    stack.set_config("libvirt:uri", hypervisor.uri.replace("/run/", "/run/./"))
    stack.run_up()
    program["explicit"] = {
        "type": "pulumi:providers:libvirt",
        "properties": {"uri": hypervisor.uri},
    }
    for name in ids:
        program[name]["options"] = {"provider": "${explicit}"}
    deploy_program(stack, program)
    assert {name: state["id"] for name, state in get_resource_states(stack).items()} == ids
    stack.assert_clean()


def test_preview_propagates_unknowns_and_has_no_side_effects(stack, hypervisor):
    program = {
        "net": declare_isolated_network(),
        "pool": declare_resource("Pool", path="/var/lib/libvirt/pool"),
        "base": declare_small_volume(pool="${pool.id}"),
        "root": declare_small_volume(pool="${base.poolId}", baseVolumeId="${base.id}", size="2MiB"),
        "seed": declare_resource("CloudInitDisk", userData="# ${root.path}"),
        "vm": declare_stopped_domain(
            name="vm",
            title="${root.path}",
            disks=[{"volumeId": "${root.id}"}],
            networkInterfaces=[{"networkId": "${net.id}"}],
            cloudInitDiskId="${seed.id}",
        ),
        "echo": declare_stopped_domain(
            title="${vm.name}", description="${vm.networkInterfaces[0].mac}"
        ),
    }
    stack.write_program(program)
    steps = json.loads(stack.run_preview("--json"))["steps"]
    [dependent_inputs] = [
        step["newState"]["inputs"] for step in steps if step["urn"].endswith("::echo")
    ]
    assert (dependent_inputs["title"], dependent_inputs["description"]) == ("vm", UNKNOWN)
    assert hypervisor.list_objects() == INITIAL_OBJECTS
    stack.run_up()

    program["more"] = declare_small_volume()
    set_properties(program["vm"], disks=[{"volumeId": "${more.id}"}, {"volumeId": "${root.id}"}])
    set_properties(program["root"], size="3MiB")
    stack.write_program(program)
    assert stack.get_planned_steps() == {
        "more": PlannedStep("create", {}),
        "root": PlannedStep("update", {"size": "update"}),
        "vm": PlannedStep("update", {"disks[0]": "add"}),
    }
    stack.run_up()
    stack.assert_clean()


def test_nested_secrets_are_redacted(stack, hypervisor, server):
    def build_program(label):
        source = server.add_file("image", b"data" * 128).replace("//", "//me:hush-password@")
        return {
            "image": declare_resource(
                "Volume", name=mark_secret("hush-name"), source=f"{source}?key=hush-key"
            ),
            "seed": declare_resource("CloudInitDisk", userData=f"hush-{label}-data"),
            "vm": declare_stopped_domain(
                name="vm",
                disks=[{"volumeId": "${seed.id}", "serial": mark_secret(f"hush-{label}")}],
                consoles=mark_secret([{"logFile": f"/var/log/libvirt/hush-{label}"}]),
            ),
        }

    def assert_hidden(text):
        # Pulumi never encrypts ids, and a volume's id is its path.
        assert "hush" not in text.replace(f"{DEFAULT_POOL_PATH}/hush-name", ""), text

    assert_hidden(deploy_program(stack, build_program("one"), "--diff"))
    assert_hidden(stack.export_plaintext())
    assert_hidden(deploy_program(stack, build_program("two"), "--diff"))
    assert hypervisor.get_xml("domain", "vm").findtext("devices/disk/serial") == "hush-two"

    hypervisor.define_object(
        "domain", hypervisor.run_virsh("dumpxml", "vm").replace("hush-two", "hush-new")
    )
    assert_hidden(stack.run_refresh("--diff"))
    assert_hidden(stack.export_plaintext())
    assert_hidden(stack.run_up("--diff"))
    stack.assert_clean()

    failing_resources = {
        "url": declare_small_volume(
            source=server.get_url("absent?key=hush-key").replace("//", "//me:hush-word@")
        ),
        "pool": declare_small_volume(pool=mark_secret("hush-pool")),
        "kernel": declare_stopped_domain(running=True, kernel=mark_secret("/hush-kernel")),
    }
    errors = deploy_program(
        stack, build_program("two") | failing_resources, "--continue-on-error", fails=True
    )
    assert all(part in errors for part in ("404", "has no pool", "could not start")), errors
    assert_hidden(errors)
    invalid_domain = declare_stopped_domain(
        memory=mark_secret("hush-size"), disks=[{"serial": mark_secret("hush!")}]
    )
    assert_hidden(
        deploy_program(stack, build_program("two") | {"invalid": invalid_domain}, fails=True)
    )


def test_input_that_becomes_secret_is_encrypted_in_state(stack):
    def build_program(wrap_value):
        cdrom = {"device": "cdrom", "serial": wrap_value("hush-serial")}
        return {"vm": declare_stopped_domain(title=wrap_value("hush-title"), disks=[cdrom])}

    deploy_program(stack, build_program(str))
    assert "hush" in stack.export_plaintext()
    deploy_program(stack, build_program(mark_secret))
    assert "hush" not in stack.export_plaintext()
    stack.assert_clean()


def test_generated_names_follow_autonaming_config_and_are_stable(stack, hypervisor):
    def configure_autonaming(**settings):
        config = {"libvirt:uri": hypervisor.uri, "pulumi:autonaming": settings}
        file = stack.project / "Pulumi.lab.yaml"
        secrets_settings = file.read_text().partition("config:")[0]
        file.write_text(f"{secrets_settings}config: {json.dumps(config)}\n")

    program = {"my disk/1": declare_small_volume(), "seed": declare_resource("CloudInitDisk")}
    deploy_program(stack, program)
    configure_autonaming(pattern="${project} ${name}")
    program["proposed"] = declare_small_volume()
    deploy_program(stack, program)
    configure_autonaming(pattern="${stack} ${name}", enforce=True)
    program["enforced"] = declare_resource("CloudInitDisk")
    deploy_program(stack, program)
    names = {name: state["outputs"]["name"] for name, state in get_resource_states(stack).items()}
    assert re.fullmatch(r"my-disk-1-[0-9a-f]{7}\.img", names["my disk/1"])
    assert re.fullmatch(r"seed-[0-9a-f]{7}\.iso", names["seed"])
    assert (names["proposed"], names["enforced"]) == ("lab-proposed", "lab enforced")
    assert hypervisor.list_objects()["volume"] == sorted(
        f"default/{name}" for name in names.values()
    )

    configure_autonaming(mode="disabled")
    stack.assert_clean()
    assert "automatic naming is disabled" in deploy_program(
        stack, program | {"new": declare_small_volume()}, fails=True
    )


def test_ignore_changes_preserves_externally_set_values(stack, hypervisor):
    def build_program(memory, label):
        options = {"ignoreChanges": ["memory", "disks[0].serial"]}
        cdrom = {"device": "cdrom", "serial": label}
        return {
            "vm": declare_stopped_domain(
                options, name="vm", memory=memory, title=label, disks=[cdrom]
            )
        }

    def get_persistent_values():
        persistent_xml = hypervisor.get_xml("domain", "vm")
        return [
            persistent_xml.findtext(path)
            for path in ("currentMemory", "devices/disk/serial", "title")
        ]

    deploy_program(stack, build_program("64MiB", "one"))
    hypervisor.run_virsh("setmem", "vm", "32M", "--config")
    deploy_program(stack, build_program("128MiB", "two"))
    assert get_persistent_values() == ["32768", "one", "two"]
    deploy_program(stack, build_program("128MiB", "three"), "--refresh")
    assert get_persistent_values() == ["32768", "one", "three"]
    stack.assert_clean()


def test_custom_timeout_rolls_back_download(stack, hypervisor, server):
    with serve_stalled_download(server) as url:
        image = declare_resource("Volume", {"customTimeouts": {"create": "1s"}}, source=url)
        error_output = deploy_program(stack, {"image": image}, fails=True)
    assert "timed out after 1s; raise the resource's `customTimeouts`" in error_output
    assert hypervisor.list_objects() == INITIAL_OBJECTS
    assert get_resource_states(stack) == {}


def declare_network_without_dhcp_range():
    """On a slow machine, even a guest with no boot disk could get a DHCP lease in time."""
    network = declare_isolated_network()
    set_properties(
        network, dhcp={"ranges": [], "hosts": [{"hostname": "nobody", "ip": "10.17.0.9"}]}
    )
    return network


def test_partial_failure_is_recorded_and_next_run_completes(stack, hypervisor):
    def build_program(wait_for_ip, **properties):
        interface = {"networkId": "${net.id}", "waitForIp": wait_for_ip}
        options = {"customTimeouts": {"create": "4s"}}
        inputs = {"name": "vm", "running": None, "networkInterfaces": [interface]} | properties
        return {
            "net": declare_network_without_dhcp_range(),
            "vm": declare_stopped_domain(options, **inputs),
        }

    assert "timed out after 4s" in deploy_program(
        stack, build_program(True, title=mark_secret("hush-one")), fails=True
    )
    partial_state = stack.get_resource_state("vm")
    assert partial_state["id"] == hypervisor.run_virsh("domuuid", "vm")
    assert partial_state["initErrors"]
    assert "hush" not in stack.export_plaintext()

    # This update fails after applying its changes, and Pulumi keeps the previous inputs.
    failing_resources = build_program(True, description="added", ipTimeout="0s")
    assert "has no address after 0s" in deploy_program(stack, failing_resources, fails=True)
    assert hypervisor.get_xml("domain", "vm").findtext("description") == "added"

    deploy_program(stack, build_program(False, title=mark_secret("hush-one")))
    persistent_xml = hypervisor.get_xml("domain", "vm")
    assert (persistent_xml.findtext("title"), persistent_xml.findtext("description")) == (
        "hush-one",
        None,
    )
    final_state = stack.get_resource_state("vm")
    assert (final_state["id"], final_state.get("initErrors")) == (partial_state["id"], None)
    stack.assert_clean()


def test_refresh_preserves_partial_failure(stack, hypervisor):
    interface = {"networkId": "${net.id}", "waitForIp": True}
    domain = declare_stopped_domain(
        name="vm", running=None, networkInterfaces=[interface], ipTimeout="0s"
    )
    program = {"net": declare_network_without_dhcp_range(), "vm": domain}
    assert "has no address" in deploy_program(stack, program, fails=True)
    set_properties(domain, description="added")
    assert "has no address" in deploy_program(stack, program, "--refresh", fails=True)

    stack.run_refresh()
    set_properties(domain, description=None)
    assert "has no address" in deploy_program(stack, program, fails=True)
    assert hypervisor.get_xml("domain", "vm").findtext("description") is None
    stack.run_destroy()
    assert hypervisor.list_objects() == INITIAL_OBJECTS


def test_all_invalid_inputs_are_reported_together_without_side_effects(stack, hypervisor):
    domain = declare_stopped_domain(
        memory="2048",
        vcpu=0,
        cmdline="quiet",
        disks=[
            {"file": "relative.img", "target": "/dev/vda"},
            {"file": "/a", "volumeId": "/b"},
            {},
            {"device": "cdrom", "bus": "virtio", "readOnly": False},
            {"volumeId": "/b", "bus": "sata", "readOnly": True},
            {"file": "/c", "format": "qcow2", "shareable": True},
        ],
        networkInterfaces=[{"mac": "nonsense"}, {"networkName": "net", "waitForIp": True}],
    )
    error_output = deploy_program(stack, {"vm": domain}, fails=True)
    for path, expected_advice in {
        "memory": "GiB",
        "vcpu": "from 1 to",
        "cmdline": "without `kernel`",
        "disks[0].file": "absolute",
        "disks[0].target": "without `/dev/`",
        "disks[1].volumeId": "together with `file`",
        "disks[2]": "has no source",
        "disks[3].bus": "use `sata` or `scsi`",
        "disks[3].readOnly": "remove it",
        "disks[4]": "make both `readOnly`",
        "disks[4].readOnly": "use the bus `virtio`",
        "disks[5].shareable": "needs a raw disk",
        "networkInterfaces[0]": "has no source; set `networkId`",
        "networkInterfaces[0].mac": "52:54",
        "networkInterfaces[1].waitForIp": "`running` is false",
    }.items():
        assert re.search(rf"{re.escape(path)}(:| value) .*{expected_advice}", error_output), (
            path,
            error_output,
        )
    assert hypervisor.list_objects() == INITIAL_OBJECTS


def test_get_host_describes_requested_hypervisor(stack, hypervisor, hypervisors):
    def build_get_host_invoke(**arguments):
        return {"fn::invoke": {"function": "libvirt:getHost", "arguments": arguments}}

    other_host = hypervisors()
    variables = {
        "own": build_get_host_invoke(),
        "other": build_get_host_invoke(host=other_host.uri),
    }
    stack.write_program({}, {name: f"${{{name}}}" for name in variables}, variables)
    stack.run_up()
    outputs = stack.get_outputs()
    assert outputs["other"]["hostname"] == other_host.run_virsh("hostname")
    default_host_info = outputs["own"]
    assert default_host_info["hostname"] == hypervisor.run_virsh("hostname")
    assert f"<uuid>{default_host_info['uuid']}</uuid>" in hypervisor.run_virsh("capabilities")
    assert f"daemon: {default_host_info['libvirtVersion']}" in hypervisor.run_virsh(
        "version", "--daemon"
    )
    assert (default_host_info["arch"], default_host_info["kvm"]) == (os.uname().machine, False)
    assert default_host_info["cpus"] >= 1
    assert default_host_info["memoryBytes"] > 512 * MIB

    stack.write_program({}, {"bad": "${bad}"}, {"bad": build_get_host_invoke(host="qemu:/system")})
    assert "must be a libvirt URI" in stack.run_up(fails=True)


def test_resource_from_get_is_usable_and_never_deleted(stack, hypervisor):
    hypervisor.run_virsh("vol-create-as", "default", "theirs", "1M")
    external_volume = {"type": "libvirt:Volume", "get": {"id": "default/theirs"}}
    program = {
        "theirs": external_volume,
        "ours": declare_small_volume(name="ours", baseVolumeId="${theirs.id}"),
    }
    deploy_program(stack, program)
    backing_path = hypervisor.get_xml("volume", "default/ours").findtext("backingStore/path")
    assert backing_path == f"{DEFAULT_POOL_PATH}/theirs"
    stack.assert_clean()
    stack.run_destroy()
    assert hypervisor.list_objects()["volume"] == ["default/theirs"]


def test_free_space_change_is_not_drift_of_pool_from_get(stack, hypervisor):
    deploy_program(stack, {"pool": {"type": "libvirt:Pool", "get": {"id": "default"}}})
    hypervisor.get_path(f"{DEFAULT_POOL_PATH}/filler").write_bytes(b"x" * MIB)
    hypervisor.run_virsh("pool-refresh", "default")
    stack.run_refresh("--expect-no-changes")
    hypervisor.run_virsh("pool-autostart", "default")
    stack.run_refresh()
    assert get_resource_states(stack)["pool"]["outputs"]["autostart"]


def test_newer_state_format_is_rejected(stack, hypervisor, tmp_path):
    deploy_program(stack, {"disk": declare_small_volume(name="disk")})
    exported = stack.run_pulumi("stack", "export")
    assert exported.count('"__format": 1') == 1
    (tmp_path / "later.json").write_text(exported.replace('"__format": 1', '"__format": 2'))
    stack.run_pulumi("stack", "import", "--file", tmp_path / "later.json")
    for command in (stack.run_up, stack.run_refresh, stack.run_destroy):
        assert "a later version of this provider; upgrade" in command(fails=True)
    assert hypervisor.list_objects()["volume"] == ["default/disk"]
