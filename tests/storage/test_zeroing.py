"""A new volume in a block pool exposes no data of a deleted volume."""

import gzip
import os
import signal

from lab import HttpServer, run_command, wait_until
from lab.plugin import Plugin
from lab.programs import DEFAULT_POOL_PATH, GIB, MIB, deploy_program, get_resource_states
from lab.storage import create_disk_pool
from lab.volumes import declare_volume, generate_random_bytes

# Has a short hole, and its size is not block-aligned.
IMAGE = (
    generate_random_bytes(MIB)
    + bytes(2 * MIB)
    + generate_random_bytes(MIB + 512, seed=1)
    + bytes(MIB)
)


def write_stale_data(hypervisor, device, offset, length):
    hypervisor.run_command("qemu-io", "-fraw", "-c", f"write -P 255 {offset} {length}", device)


def is_zero_padded(hypervisor, path, expected):
    content = hypervisor.get_path(path).read_bytes()
    return len(content) >= len(expected) and content == expected.ljust(len(content), b"\0")


def test_new_partition_is_zeroed_outside_its_image(hypervisor, server, tmp_path):
    hypervisor.run_qemu_unprivileged()
    device = create_disk_pool(hypervisor)
    (tmp_path / "raw").write_bytes(IMAGE)
    run_command("qemu-img", "convert", "-fraw", "-Oqcow2", tmp_path / "raw", tmp_path / "qcow2")
    hypervisor.get_path(f"{DEFAULT_POOL_PATH}/original").write_bytes(
        (tmp_path / "qcow2").read_bytes()
    )
    with (
        HttpServer(hypervisor=hypervisor) as host_server,
        Plugin(tmp_path, hypervisor.uri) as plugin,
    ):
        cases = [
            {"size": "9MiB"},
            {"source": str(tmp_path / "raw")},
            {"source": str(tmp_path / "raw"), "size": "20MiB"},
            {"source": str(tmp_path / "qcow2"), "size": "9MiB"},
            {"source": server.add_file("packed", gzip.compress(IMAGE, 1))},
            {
                "source": host_server.add_ranged_file("raw", IMAGE),
                "download": "host",
                "size": "9MiB",
            },
            {"cloneFrom": "default/original", "size": "9MiB"},
        ]
        write_stale_data(hypervisor, device, "17408", "120M")
        created = [
            plugin.create_resource("Volume", inputs | {"name": f"laba{number}", "pool": "block"})
            for number, inputs in enumerate(cases, 1)
        ]
    for inputs, state in zip(cases, created, strict=True):
        expected = IMAGE if inputs.keys() != {"size"} else b""
        assert is_zero_padded(hypervisor, state["outputs"]["path"], expected), inputs
    end_offset = int(
        hypervisor.get_xml("volume", "block/laba7").find("source/device/extent").get("end")
    )
    with hypervisor.get_path(device).open("rb") as disk:
        disk.seek(end_offset)
        assert disk.read(MIB) == b"\xff" * MIB
    assert "domain" not in hypervisor.list_objects()


def test_long_holes_of_upload_are_zeroed_on_the_host(stack, hypervisor):
    device = create_disk_pool(hypervisor, size=65 * GIB)
    offsets = [200 * MIB + 4096, 32 * GIB + 512]
    with (stack.project / "sparse").open("wb") as sparse_file:
        for offset in offsets:
            sparse_file.seek(offset)
            sparse_file.write(IMAGE)
        sparse_file.truncate(64 * GIB)
    sample_offsets = [0, *(offset - 4 * MIB for offset in offsets), 16 * GIB, 64 * GIB - 16 * MIB]
    for offset in sample_offsets:
        write_stale_data(hypervisor, device, offset + 17408, "18M")
    deploy_program(stack, {"disk": declare_volume("laba1", pool="block", source="sparse")})

    path = get_resource_states(stack)["disk"]["outputs"]["path"]
    with (
        hypervisor.get_path(path).open("rb") as actual,
        (stack.project / "sparse").open("rb") as image,
    ):
        for offset in sample_offsets:
            actual.seek(offset)
            image.seek(offset)
            is_equal = actual.read(16 * MIB) == image.read(16 * MIB)
            assert is_equal, offset
    stack.assert_clean()


def test_interrupted_zeroing_leaves_no_usable_volume(stack, hypervisor):
    create_disk_pool(hypervisor, size=15 * 1024 * GIB)
    options = {"customTimeouts": {"create": "6s"}}
    inputs = {"pool": "block", "size": "14TiB"}
    output = deploy_program(stack, {"disk": declare_volume("laba1", options, **inputs)}, fails=True)
    assert "zeroing: " in output
    assert "timed out" in output
    assert hypervisor.list_objects() == {"pool": ["block", "default"]}

    stack.write_program({"disk": declare_volume("laba1", **inputs)})
    with stack.start_up() as up_process:
        wait_until("the zeroing domain to start", lambda: hypervisor.run_virsh("list", "--name"))
        os.kill(up_process.find_child_pid("pulumi-resource-libvirt"), signal.SIGKILL)
        up_process.wait_for_output(fails=True)
    wait_until("the zeroing domain to exit", lambda: not hypervisor.run_virsh("list", "--name"))
    assert "is partially written" in stack.run_up(fails=True)
    hypervisor.run_virsh("vol-delete", "laba1", "block")
    deploy_program(stack, {"disk": declare_volume("laba1", pool="block", size="8MiB")})
    stack.assert_clean()
