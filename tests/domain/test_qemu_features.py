"""The preview rejects features that the host's QEMU or libvirt does not support."""

import pytest

from lab import HttpServer, Stack
from lab.programs import MIB, declare_stopped_domain, deploy_program, set_properties
from lab.version_proxy import VersionProxy
from lab.volumes import declare_volume, generate_random_bytes, has_content

pytestmark = pytest.mark.version_dependent

QEMU_MODULE_DIRECTORY = "/usr/lib/x86_64-linux-gnu/qemu"
QEMU_BINARY = "/usr/bin/qemu-system-x86_64"


def test_host_download_is_rejected_without_curl_driver(stack, hypervisor):
    hypervisor.run_command("cp", "-a", QEMU_MODULE_DIRECTORY, "/var/lib/libvirt/modules")
    hypervisor.run_command("rm", "/var/lib/libvirt/modules/block-curl.so")
    with HttpServer(hypervisor=hypervisor) as server:
        disk = declare_volume(
            "disk",
            source=server.add_ranged_file("raw", generate_random_bytes(MIB)),
            download="host",
        )
        stack.write_program({"disk": disk})
        stack.run_preview()
        hypervisor.run_command("mount", "--bind", "/var/lib/libvirt/modules", QEMU_MODULE_DIRECTORY)
        assert "QEMU has no `http` block driver" in stack.run_preview(fails=True)
        assert "QEMU has no `http` block driver" in stack.run_up(fails=True)
        hypervisor.run_command("umount", QEMU_MODULE_DIRECTORY)
        stack.run_up()
    assert has_content(hypervisor, "disk", generate_random_bytes(MIB))
    stack.assert_clean()


def test_9p_share_is_rejected_if_qemu_lacks_9p(stack, hypervisor):
    share = {"source": "/srv", "target": "srv"}
    domain = declare_stopped_domain(filesystems=[share])
    stack.write_program({"web": domain})
    stack.run_preview()

    # Renaming the device type removes it from QEMU's capabilities, as in RHEL's build.
    patched_binary = hypervisor.get_path("/var/lib/libvirt/qemu-without-9p")
    patched_binary.write_bytes(
        hypervisor.get_path(QEMU_BINARY).read_bytes().replace(b"virtio-9p-", b"virtio-xx-")
    )
    patched_binary.chmod(0o755)
    # The capabilities cache is shared with other hypervisors.
    hypervisor.run_command("mount", "-t", "tmpfs", "tmpfs", "/var/cache/libvirt/qemu/capabilities")
    hypervisor.run_command("mount", "--bind", "/var/lib/libvirt/qemu-without-9p", QEMU_BINARY)
    assert "is built without 9p" in stack.run_preview(fails=True)
    assert "is built without 9p" in stack.run_up(fails=True)
    set_properties(domain, filesystems=[share | {"driver": "virtiofs"}])
    deploy_program(stack, {"web": domain})
    stack.assert_clean()


def test_read_only_virtiofs_share_is_rejected_before_libvirt_11(hypervisor, tmp_path):
    share = {"source": "/srv", "target": "srv", "driver": "virtiofs", "readOnly": True}
    with VersionProxy(hypervisor, tmp_path / "socket", "10.10") as proxy:
        stack = Stack(tmp_path / "stack", proxy.uri)
        stack.write_program({"web": declare_stopped_domain(filesystems=[share])})
        assert "read-only virtiofs share needs libvirt 11.0.0" in stack.run_preview(fails=True)
        deploy_program(
            stack, {"web": declare_stopped_domain(filesystems=[share | {"driver": "9p"}])}
        )
        stack.assert_clean()
