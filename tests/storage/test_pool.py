"""The lifecycle of a Pool."""

from lab import PlannedStep
from lab.programs import (
    declare_resource,
    define_domain,
    deploy_program,
    get_import_error,
    get_resource_states,
    import_resources,
    run_suggested_import,
    set_properties,
)

LIBVIRT_DIRECTORY = "/var/lib/libvirt"


def declare_pool(name, options=None, **properties):
    return declare_resource(
        "Pool", options, **{"name": name, "path": f"{LIBVIRT_DIRECTORY}/{name}"} | properties
    )


def get_running_and_autostart(hypervisor, name):
    """Returns (is_running, is_autostart) of the pool `name`."""
    listings = (
        hypervisor.run_virsh("pool-list", "--name", *flags)
        for flags in ([], ["--all", "--autostart"])
    )
    return tuple(name in names.split() for names in listings)


def create_unmanaged_pool(hypervisor, name):
    hypervisor.run_virsh("pool-define-as", name, "dir", "--target", f"{LIBVIRT_DIRECTORY}/{name}")
    hypervisor.run_virsh("pool-start", name, "--build")
    return hypervisor.run_virsh("pool-uuid", name)


def test_pool_lifecycle_reverts_drift_and_keeps_files_on_delete(stack, hypervisor):
    program = {
        "on": declare_pool("on", path=f"{LIBVIRT_DIRECTORY}/deep/on/", type="dir"),
        "off": declare_pool("off", running=False, autostart=False),
        "moved": declare_pool("moved"),
        "renamed": declare_pool("old"),
    }
    deploy_program(stack, program)
    created_states = get_resource_states(stack)
    assert created_states["on"]["id"] == hypervisor.run_virsh("pool-uuid", "on")
    assert (
        created_states["on"]["outputs"]["capacityBytes"]
        >= created_states["on"]["outputs"]["availableBytes"]
        > 0
    )
    assert [get_running_and_autostart(hypervisor, name) for name in ("on", "off")] == [
        (True, True),
        (False, False),
    ]
    unmanaged_file = hypervisor.get_path(f"{LIBVIRT_DIRECTORY}/deep/on/stranger")
    unmanaged_file.write_text("mine")

    set_properties(
        program["on"], running=False, autostart=False, path=f"{LIBVIRT_DIRECTORY}/deep/on"
    )
    set_properties(program["off"], running=True, autostart=True)
    set_properties(program["moved"], path=f"{LIBVIRT_DIRECTORY}/elsewhere")
    set_properties(program["renamed"], name="new")
    stack.write_program(program)
    assert stack.get_planned_steps() == {
        "on": PlannedStep("update", {"running": "add", "autostart": "add"}),
        "off": PlannedStep("update", {"running": "update", "autostart": "update"}),
        "moved": PlannedStep("replace", {"path": "update-replace"}),
        "renamed": PlannedStep("replace", {"name": "update-replace"}),
    }
    stack.run_up()
    assert [get_running_and_autostart(hypervisor, name) for name in ("on", "off")] == [
        (False, False),
        (True, True),
    ]
    assert hypervisor.run_virsh("pool-uuid", "on") == created_states["on"]["id"]
    assert (
        hypervisor.get_xml("pool", "moved").findtext("target/path")
        == f"{LIBVIRT_DIRECTORY}/elsewhere"
    )
    assert hypervisor.list_objects()["pool"] == ["default", "moved", "new", "off", "on"]

    hypervisor.run_virsh("pool-destroy off; pool-autostart off --disable; pool-destroy new")
    hypervisor.run_virsh("pool-destroy moved; pool-undefine moved")
    stack.run_up("--refresh")
    assert [get_running_and_autostart(hypervisor, name) for name in ("off", "moved")] == [
        (True, True)
    ] * 2
    assert get_running_and_autostart(hypervisor, "new") == (False, True), (
        "`running` is unset, and so unmanaged"
    )
    stack.assert_clean()

    hypervisor.run_virsh("pool-undefine", "new")
    stack.run_destroy()
    assert hypervisor.list_objects() == {"pool": ["default"]}
    assert unmanaged_file.read_text() == "mine"


def test_import_accepts_every_id_format(stack, hypervisor):
    uuids = {name: create_unmanaged_pool(hypervisor, name) for name in ("a", "b", "c", "d")}
    assert "the id is its UUID or its name" in get_import_error(stack, "Pool", "absent")

    program = import_resources(
        stack, "Pool", {"a": "a", "b": uuids["b"], "c": f"{hypervisor.uri}#c"}
    )
    assert program["a"]["properties"] == {
        "name": "a",
        "path": f"{LIBVIRT_DIRECTORY}/a",
        "autostart": False,
    }
    assert program["c"]["properties"]["host"] == hypervisor.uri
    assert stack.get_planned_steps() == {}

    deploy_program(stack, program | {"d": declare_pool("d", {"import": "d"}, autostart=True)})
    assert {name: state["id"] for name, state in get_resource_states(stack).items()} == uuids
    assert get_running_and_autostart(hypervisor, "d") == (True, True)
    stack.assert_clean()


def test_errors_are_recoverable(stack, hypervisor):
    uuid = create_unmanaged_pool(hypervisor, "taken")
    hypervisor.get_path(f"{LIBVIRT_DIRECTORY}/file").touch()
    program = {
        "taken": declare_pool("taken"),
        "unstartable": declare_pool("unstartable", path=f"{LIBVIRT_DIRECTORY}/file/x"),
    }
    error_output = deploy_program(stack, program, "--continue-on-error", fails=True)
    assert "a pool named `taken` already exists" in error_output
    assert "could not start the pool" in error_output
    assert get_resource_states(stack) == {}
    assert hypervisor.list_objects() == {"pool": ["default", "taken"]}
    run_suggested_import(stack, error_output)

    hypervisor.run_virsh("vol-create-as", "taken", "data", "1M")
    relocated_pools = {"taken": declare_pool("taken", path=f"{LIBVIRT_DIRECTORY}/elsewhere")}
    assert "which contains the volume `data`" in deploy_program(stack, relocated_pools, fails=True)
    assert hypervisor.run_virsh("pool-uuid", "taken") == uuid

    disk_xml = "<disk type='volume'><source pool='taken' volume='data'/><target dev='vda'/></disk>"
    define_domain(hypervisor, "user", disk_xml)
    assert "in use by the guest `user`" in stack.run_destroy(fails=True)
    assert get_running_and_autostart(hypervisor, "taken")[0]

    hypervisor.run_virsh("undefine user; vol-delete data taken")
    stack.run_up()
    assert (
        hypervisor.get_xml("pool", "taken").findtext("target/path")
        == f"{LIBVIRT_DIRECTORY}/elsewhere"
    )
    stack.assert_clean()


def test_replacement_is_rejected_if_pool_may_contain_unlisted_files(stack, hypervisor):
    program = {"unlisted": declare_pool("unlisted"), "halted": declare_pool("halted")}
    deploy_program(stack, program)
    for name in program:
        hypervisor.get_path(f"{LIBVIRT_DIRECTORY}/{name}/data").write_text("mine")
    hypervisor.run_virsh("pool-destroy", "halted")

    relocated_pools = {
        name: declare_pool(name, path=f"{LIBVIRT_DIRECTORY}/{name}2") for name in program
    }
    error_output = deploy_program(
        stack, program | {"unlisted": relocated_pools["unlisted"]}, fails=True
    )
    assert "which contains the volume `data`" in error_output
    program["halted"] = relocated_pools["halted"]
    assert "is stopped and may contain volumes" in deploy_program(stack, program, fails=True)

    hypervisor.get_path(f"{LIBVIRT_DIRECTORY}/halted/data").unlink()
    hypervisor.run_virsh("pool-start", "halted")
    stack.run_up()
    assert (
        hypervisor.get_xml("pool", "halted").findtext("target/path")
        == f"{LIBVIRT_DIRECTORY}/halted2"
    )
    stack.assert_clean()
