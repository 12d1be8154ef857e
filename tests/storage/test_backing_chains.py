"""Only the qcow2 header determines the backing file. tests/stock repeats this with AppArmor."""

from lab.disk_io import declare_idle_domain, read_marker, read_marker_after_restart
from lab.programs import MIB, declare_resource, deploy_program
from lab.volumes import declare_volume

POOL_PATH = "/var/lib/libvirt/custom"


def test_virsh_start_uses_backing_file_set_by_offline_rebase(stack, hypervisor):
    program = {"pool": declare_resource("Pool", name="custom", path=POOL_PATH)}
    for name in "first", "second":
        (stack.project / name).write_bytes(name.encode().ljust(MIB, b"\0"))
        program[name] = declare_volume(name, pool="${pool.name}", source=name)
    program["top"] = declare_volume("top", pool="${pool.name}", baseVolumeId="${first.id}")
    deploy_program(stack, program | {"vm": declare_idle_domain("vm", "${top.id}")})
    assert read_marker(hypervisor, "vm") == "first"
    stack.assert_clean()

    hypervisor.run_virsh("destroy", "vm")
    hypervisor.run_command("qemu-img", "rebase", "-u", "-Fraw", "-b", "second", f"{POOL_PATH}/top")
    assert read_marker_after_restart(hypervisor, "vm") == "second"
