"""Error handling does not depend on the daemon's locale, which is French here."""

import pytest

from lab.libvirt_versions import DEBIAN_13_VERSION
from lab.plugin import Plugin, RequestRejectedError
from lab.programs import (
    DEFAULT_POOL_PATH,
    declare_resource,
    define_domain,
    deploy_program,
    format_file_disk_xml,
)


@pytest.fixture
def hypervisor(hypervisors):
    """Only the Debian 13 root has the locale and the translations."""
    hypervisor = hypervisors(libvirt_version=DEBIAN_13_VERSION)
    hypervisor.set_locale("fr_FR.UTF-8")
    assert "introuvable" in hypervisor.run_virsh("vol-info", "/absent", fails=True)
    return hypervisor


def test_missing_directories_do_not_block_volume_delete(stack, hypervisor):
    hypervisor.run_virsh("pool-define-as", "stopped", "dir", "--target", "/absent/pool")
    define_domain(hypervisor, "other", format_file_disk_xml("/absent/disks/data"))
    deploy_program(stack, {"data": declare_resource("Volume", name="data", size="1MiB")})
    stack.assert_clean()
    stack.run_destroy()
    assert not hypervisor.get_path(f"{DEFAULT_POOL_PATH}/data").exists()


def test_extra_xml_schema_error_includes_advice(hypervisor, tmp_path):
    with Plugin(tmp_path, hypervisor.uri) as plugin:
        for kind, inputs in [
            ("Network", {"mode": "isolated", "extraXml": "<network><typo/></network>"}),
            ("Domain", {"running": False, "extraXml": "<domain><typo/></domain>"}),
        ]:
            with pytest.raises(
                RequestRejectedError, match="check the names and values in `extraXml`"
            ):
                plugin.create_resource(kind, inputs)


def test_qemu_permission_error_includes_advice(hypervisor, tmp_path):
    hypervisor.run_qemu_unprivileged()
    hypervisor.run_command("mkdir", "--mode=700", "/run/private")
    hypervisor.run_command("truncate", "--size=1M", "/run/private/image")
    with Plugin(tmp_path, hypervisor.uri) as plugin:
        with pytest.raises(RequestRejectedError, match="QEMU's user must be able to read"):
            plugin.create_resource("Volume", {"cloneFrom": "/run/private/image"})
        hypervisor.run_command("chmod", "755", "/run/private")
        plugin.delete_resource(
            plugin.create_resource("Volume", {"cloneFrom": "/run/private/image"})
        )
