"""Operations scan the host while unrelated objects are defined, started, stopped and undefined."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from lab.plugin import Plugin
from lab.programs import DEFAULT_POOL_PATH
from lab.storage import LOOPBACK, serve_iscsi

IQN = "iqn.2025-01.test.lab:churn"
ITERATION_COUNT = 10
DEFINITIONS = {
    "san": f"""<pool type="iscsi-direct"><name>san</name><source>
        <host name="{LOOPBACK}"/><device path="{IQN}"/>
        <initiator><iqn name="{IQN}-host"/></initiator></source></pool>""",
    "directory": """<pool type="dir"><name>directory</name>
        <target><path>/var/lib/libvirt/churn</path></target></pool>""",
    "domain": f"""<domain type="qemu"><name>domain</name><memory>65536</memory>
        <os><type>hvm</type></os><devices><disk type="file"><driver type="qcow2"/>
        <source file="{DEFAULT_POOL_PATH}/disk"/><target dev="vda"/></disk></devices></domain>""",
}


@contextmanager
def repeat_commands(hypervisor, *commands):
    """Runs the virsh `commands` in a loop, until the end of the block."""
    stop_event = threading.Event()

    def run_loop():
        while not stop_event.is_set():
            hypervisor.run_virsh("; ".join(commands * 5))

    with ThreadPoolExecutor(1) as executor:
        loop = executor.submit(run_loop)
        try:
            yield
        finally:
            stop_event.set()
        loop.result()


def test_scans_succeed_while_other_pools_and_domains_change(hypervisor, tmp_path):
    for name, xml in DEFINITIONS.items():
        (tmp_path / name).write_text(xml)
    hypervisor.run_virsh("vol-create-as", "default", "disk", "1M", "--format=qcow2")
    hypervisor.run_virsh("vol-create-as", "default", "base", "1M", "--format=qcow2")
    hypervisor.run_command("truncate", "--size=1M", "/var/lib/libvirt/lun")
    serve_iscsi(hypervisor, IQN, *["/var/lib/libvirt/lun"] * 4)
    pool_commands = [
        command
        for name in ("san", "directory")
        for command in (
            f"pool-define {tmp_path / name}",
            f"pool-start {name} {'--build' * (name == 'directory')}",
            f"pool-destroy {name}",
            f"pool-undefine {name}",
        )
    ]
    domain_commands = (
        f"define {tmp_path / 'domain'}",
        "snapshot-create-as domain",
        "undefine domain --snapshots-metadata",
    )
    with (
        repeat_commands(hypervisor, *pool_commands),
        repeat_commands(hypervisor, *domain_commands),
    ):
        for _ in range(ITERATION_COUNT):
            # Each process scans anew.
            with Plugin(tmp_path, hypervisor.uri) as plugin:
                plugin.delete_resource(plugin.create_resource("Volume", {"baseVolumeId": "base"}))
                plugin.delete_resource(plugin.create_resource("Secret", {"value": "hush"}))
                volumes = plugin.invoke_function("listVolumes", {})["volumes"]
                names = [volume["name"] for volume in volumes if volume["pool"] == "default"]
                assert names == ["base", "disk"]
                for function in "listPools", "listDomains":
                    plugin.invoke_function(function, {})
