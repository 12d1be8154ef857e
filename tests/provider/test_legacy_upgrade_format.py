"""Migration from 0.5 uses the format in the legacy state, not a guest-written header."""

from lab.plugin import Plugin
from lab.programs import DEFAULT_POOL_PATH, format_urn


def test_raw_volume_with_qcow2_header_is_migrated_as_raw(hypervisor, tmp_path):
    path, host_file = f"{DEFAULT_POOL_PATH}/data", "/var/lib/libvirt/private"
    hypervisor.get_path(host_file).write_bytes(bytes(512))
    hypervisor.run_command(
        "qemu-img", "create", "-f", "qcow2", "-b", host_file, "-F", "raw", path, "1G"
    )
    hypervisor.run_command("truncate", "--size=1M", path)
    hypervisor.run_virsh("pool-refresh", "default")
    inputs = {"name": "data", "pool": "default", "size": 2**20, "format": "raw"}
    state = {
        "urn": format_urn("Volume", "data"),
        "id": path,
        "inputs": inputs | {"__defaults": []},
        "outputs": inputs | {"id": path},
    }
    with Plugin(tmp_path, hypervisor.uri) as plugin:
        refreshed = plugin.read_resource(state)
        assert (refreshed["format"], refreshed["size"]) == ("raw", "1MiB")
        assert "baseVolumeId" not in refreshed
        assert plugin.get_changed_paths(state, inputs | {"size": "1MiB"}) == []
