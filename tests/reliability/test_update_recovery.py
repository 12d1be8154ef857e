"""An update resumes a killed update, and does not mistake out-of-band changes for one."""

import os
import signal

from lab import wait_until
from lab.programs import (
    DEFAULT_POOL_PATH,
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    set_properties,
)
from lab.volumes import declare_volumes


def build_disk(name, **properties):
    return {"volumeId": f"${{{name}.id}}"} | properties


def declare_empty_volumes(names):
    return declare_volumes(**{name: {"size": "1MiB", "format": "raw"} for name in names})


def test_next_run_completes_restart_pending_from_killed_run(stack, hypervisor):
    """Without an operating system, the guests ignore hot-unplug and shutdown requests."""
    domains = {
        "grows": declare_resource("Domain", name="grows", memory="32MiB", disks=[build_disk("a")]),
        "shrinks": declare_resource(
            "Domain", name="shrinks", memory="32MiB", disks=[build_disk("c"), build_disk("d")]
        ),
    }
    program = declare_empty_volumes("abcd") | domains
    deploy_program(stack, program)

    set_properties(domains["grows"], disks=[build_disk("a", cache="unsafe"), build_disk("b")])
    set_properties(domains["shrinks"], disks=[build_disk("c")])
    stack.write_program(program)
    with stack.start_up() as up_process:
        wait_until(
            "the restart", lambda: "startOwed" in hypervisor.run_virsh("dumpxml grows --inactive")
        )
        wait_until(
            "the hot-unplug",
            lambda: len(hypervisor.get_xml("domain", "shrinks").findall("*/disk")) == 1,
        )
        os.kill(up_process.find_child_pid("pulumi-resource-libvirt"), signal.SIGKILL)
        up_process.wait_for_output(fails=True)

    for domain in domains.values():
        set_properties(domain, shutdownTimeout="1s")
    output = deploy_program(stack, program, "--continue-on-error", fails=True)
    for name in domains:
        assert "did not shut down" in output.partition(f"({name}):")[2].partition("\n\n")[0], output
        hypervisor.run_virsh("destroy", name)
    stack.run_up()
    live_definitions = [hypervisor.get_xml("domain", name, inactive=False) for name in domains]
    assert [
        (domain.get("id", "") != "", len(domain.findall("*/disk"))) for domain in live_definitions
    ] == [
        (True, 2),
        (True, 1),
    ]
    stack.assert_clean()


def test_manually_attached_disk_does_not_affect_other_changes(stack, hypervisor):
    domains = {
        "drops": declare_stopped_domain(name="drops", disks=[build_disk("a", serial="old")]),
        "drifts": declare_stopped_domain(name="drifts", disks=[build_disk("c", serial="old")]),
    }
    program = declare_empty_volumes("abcd") | domains
    deploy_program(stack, program)
    hypervisor.define_object(
        "domain", hypervisor.run_virsh("dumpxml drifts").replace(">old<", ">by-hand<")
    )
    for name, volume_name in ("drops", "b"), ("drifts", "d"):
        hypervisor.run_virsh(
            "attach-disk", name, f"{DEFAULT_POOL_PATH}/{volume_name}", "vdb", "--config"
        )

    set_properties(domains["drops"], disks=[build_disk("a"), build_disk("b")])
    set_properties(domains["drifts"], disks=[build_disk("c", serial="old"), build_disk("d")])
    deploy_program(stack, program)
    serials = {
        name: [
            disk_element.findtext("serial")
            for disk_element in hypervisor.get_xml("domain", name).iter("disk")
        ]
        for name in domains
    }
    # No preview has shown the drift, and reverting it would restart a running domain.
    assert serials == {"drops": [None, None], "drifts": ["by-hand", None]}
    stack.run_up("--refresh")
    stack.assert_clean()


def test_manually_stopped_network_stays_stopped(stack, hypervisor):
    network = declare_isolated_network()
    deploy_program(stack, {"net": network})
    hypervisor.run_virsh("net-destroy", "net")
    set_properties(network, autostart=False)
    deploy_program(stack, {"net": network})
    assert hypervisor.run_virsh("net-list", "--name") == ""
    stack.assert_clean()


def test_network_and_pool_stopped_by_killed_restart_are_started(stack, hypervisor):
    program = {
        "net": declare_isolated_network(),
        "pool": declare_resource("Pool", name="pool", path=f"{DEFAULT_POOL_PATH}-2"),
    }
    deploy_program(stack, program)
    state_file = stack.project / "before.json"
    stack.run_pulumi("stack", "export", "--file", state_file)
    set_properties(program["net"], domain="lab.test")
    set_properties(program["pool"], permissions={"mode": "0750"})
    deploy_program(stack, program)
    hypervisor.run_virsh("net-destroy net; pool-destroy pool")
    stack.run_pulumi("stack", "import", "--file", state_file)

    stack.run_up()
    assert hypervisor.run_virsh("net-list --name; pool-list --name").split() == [
        "net",
        "default",
        "pool",
    ]
    stack.assert_clean()
