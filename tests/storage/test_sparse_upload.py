"""Uploads stay sparse and exact on libvirt 9.6 to 10.0, whose daemon hangs on hole messages."""

import pytest

from lab import Stack, run_command
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    deploy_program,
    get_resource_states,
    set_properties,
)
from lab.storage import create_disk_pool
from lab.version_proxy import VersionProxy
from lab.volumes import declare_volume, generate_random_bytes, get_allocated_bytes, has_content

# Long holes at both ends and between the data, and a short hole in each block of data.
DATA_BLOCK = (
    generate_random_bytes(MIB // 4) + bytes(MIB // 8) + generate_random_bytes(MIB // 8, seed=1)
)
IMAGE = (bytes(4 * MIB) + DATA_BLOCK) * 12 + bytes(8 * MIB + 512)


@pytest.mark.parametrize(
    ("version", "sends_holes"), [pytest.param("9.6", False, marks=pytest.mark.slow), ("10.1", True)]
)
def test_uploads_are_exact_and_sparse(hypervisor, tmp_path, version, sends_holes):
    device = create_disk_pool(hypervisor)
    hypervisor.run_command("qemu-io", "-fraw", "-c", "write -P 255 17408 80M", device)
    with VersionProxy(hypervisor, tmp_path / "socket", version) as proxy:
        stack = Stack(tmp_path / "stack", proxy.uri)
        images = {"raw": IMAGE, "zeros": bytes(8 * MIB), "short-tail": DATA_BLOCK + bytes(MIB // 2)}
        for name, content in images.items():
            (stack.project / name).write_bytes(content)
        qcow2 = stack.project / "qcow2"
        options = ("-fraw", "-Oqcow2", "-opreallocation=metadata")
        run_command("qemu-img", "convert", *options, stack.project / "raw", qcow2)
        images["qcow2"] = qcow2.read_bytes()
        resources = {name: declare_volume(name, source=name) for name in images}
        resources["partition"] = declare_volume("laba1", pool="block", source="raw")
        resources["seed"] = declare_resource("CloudInitDisk", name="seed", userData="#" * 2 * MIB)
        deploy_program(stack, resources)
        set_properties(resources["seed"], userData="#short")
        deploy_program(stack, resources)

        assert (proxy.hole_count > 0) == sends_holes
        assert [name for name in images if not has_content(hypervisor, name, images[name])] == []
        assert get_allocated_bytes(hypervisor, "raw") < 7 * MIB
        assert get_allocated_bytes(hypervisor, "qcow2") < 9 * MIB
        assert get_allocated_bytes(hypervisor, "zeros") < MIB
        assert b"##" not in hypervisor.get_path(f"{DEFAULT_POOL_PATH}/seed").read_bytes()
        partition = hypervisor.get_path(
            get_resource_states(stack)["partition"]["outputs"]["path"]
        ).read_bytes()
        is_exact = partition == IMAGE.ljust(len(partition), b"\0")
        assert is_exact
        stack.assert_clean()
