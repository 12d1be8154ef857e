"""Host-side image transfers: host downloads, clones and conversion to block devices."""

import gzip
import os
import re
import signal
import threading

import pytest

from lab import HttpServer, Stack, run_command, wait_until
from lab.http_server import send_range_response, send_redirect
from lab.programs import (
    DEFAULT_POOL_PATH,
    GIB,
    MIB,
    define_domain,
    deploy_program,
    format_file_disk_xml,
    get_resource_states,
    set_properties,
)
from lab.storage import create_disk_pool
from lab.volumes import (
    assert_volumes_rejected,
    declare_volume,
    declare_volumes,
    generate_random_bytes,
    get_allocated_bytes,
    get_format_and_size,
    has_content,
)

RAW_IMAGE = generate_random_bytes(MIB) + bytes(15 * MIB) + generate_random_bytes(MIB, seed=1)
NON_POOL_DIRECTORY = "/var/lib/libvirt/outside"
"""A directory that belongs to no pool."""


@pytest.fixture
def host_server(hypervisor):
    with HttpServer(hypervisor=hypervisor) as server:
        yield server


def convert_to_qcow2(directory, content):
    (directory / "plain").write_bytes(content)
    run_command(
        "qemu-img",
        "convert",
        "-c",
        "-fraw",
        "-Oqcow2",
        directory / "plain",
        directory / "converted",
    )
    return (directory / "converted").read_bytes()


def create_overlay_image(directory):
    """Returns the content of a qcow2 image that has a backing file."""
    run_command(
        "qemu-img",
        "create",
        "-fqcow2",
        "-Fraw",
        "-u",
        "-b",
        "elsewhere",
        directory / "linked",
        "1M",
    )
    return (directory / "linked").read_bytes()


def write_host_file(hypervisor, path, content):
    hypervisor.get_path(path).parent.mkdir(exist_ok=True)
    hypervisor.get_path(path).write_bytes(content)
    return path


def build_host_download_inputs(url, **inputs):
    return {"source": url, "download": "host"} | inputs


def is_provider_request(request):
    return "pulumi" in request.headers.get("User-Agent", "")


def test_host_download_fetches_url_reachable_only_from_host(
    stack, hypervisor, host_server, tmp_path
):
    qcow2 = convert_to_qcow2(tmp_path, RAW_IMAGE)
    raw_url, image_url = (
        host_server.add_ranged_file("a%20b.raw", RAW_IMAGE),
        host_server.add_ranged_file("image", qcow2),
    )
    program = declare_volumes(
        raw=build_host_download_inputs(f"{raw_url}?signature=hush%2Fone&a=b"),
        image=build_host_download_inputs(
            host_server.add_handler("latest", lambda request: send_redirect(request, image_url))
        ),
        larger=build_host_download_inputs(image_url, size="1GiB"),
    )
    program["overlay"] = declare_volume("overlay", baseVolumeId="${larger.id}")
    compressed_url = host_server.add_ranged_file("packed", gzip.compress(RAW_IMAGE, 0))
    failures = {
        "it is compressed, and the host cannot decompress it": build_host_download_inputs(
            compressed_url
        ),
        "refers to another file": build_host_download_inputs(
            host_server.add_ranged_file("linked", create_overlay_image(tmp_path))
        ),
        "must support HEAD and range requests": build_host_download_inputs(host_server.image_url),
        "404": build_host_download_inputs(host_server.get_url("absent?signature=hush-two")),
        "set it to 17MiB or more": build_host_download_inputs(image_url, size="1MiB"),
    }
    assert "hush" not in assert_volumes_rejected(stack, failures, other_resources=program)

    assert hypervisor.list_objects() == {
        "pool": ["default"],
        "volume": sorted(f"default/{name}" for name in program),
    }
    assert has_content(hypervisor, "raw", RAW_IMAGE)
    assert get_allocated_bytes(hypervisor, "raw") < 8 * MIB
    assert has_content(hypervisor, "image", qcow2)
    assert (
        get_format_and_size(hypervisor, "larger")
        == get_format_and_size(hypervisor, "overlay")
        == ("qcow2", GIB)
    )
    hypervisor.run_command("env", "-C", DEFAULT_POOL_PATH, "qemu-img", "compare", "overlay", "raw")
    outputs = get_resource_states(stack)["image"]["outputs"]
    assert (outputs["format"], outputs["capacityBytes"]) == ("qcow2", len(RAW_IMAGE))
    assert "/a%20b.raw?signature=hush%2Fone&a=b" in {
        request.path for request in host_server.requests
    }
    assert not any(map(is_provider_request, host_server.requests))
    stack.write_program(program)
    stack.assert_clean()


def test_unsupported_download_options_fail_preview(stack, hypervisor, server):
    url = server.add_file("packed", gzip.compress(RAW_IMAGE[:MIB], 1))
    inputs = build_host_download_inputs(
        url.replace("//", "//me:hush@"), checksum=server.checksum_file_url, headers={"A": "b"}
    )
    stack.write_program(declare_volumes(image=inputs))
    error_output = stack.run_preview(fails=True)
    for name in "headers", "source":
        assert re.search(
            rf"(property|problem:) {name}\b.*set `download` to `client`", error_output
        ), error_output

    headers = {"A:": "b", "Range": "bytes=0-", "C": "one\ntwo"}
    stack.write_program(
        declare_volumes(image=build_host_download_inputs("/image.raw", headers={"A": "b"}))
    )
    error_output = stack.run_preview(fails=True)
    assert "use `cloneFrom` for a file on the hypervisor" in error_output
    assert "applies only to an HTTP(S) request" in error_output
    stack.write_program(declare_volumes(image={"source": url, "headers": headers}))
    assert "must be one line of text" in stack.run_preview(fails=True)
    del headers["C"]
    stack.write_program(declare_volumes(image={"source": url, "headers": headers}))
    error_output = stack.run_preview(fails=True)
    assert "is not a valid header name" in error_output
    assert "is reserved by the provider" in error_output

    cluster_size_xml = "<target><clusterSize unit='MiB'>2</clusterSize></target>"
    extra_xml = f"<volume><allocation>1</allocation>{cluster_size_xml}</volume>"
    stack.write_program(
        declare_volumes(
            image=build_host_download_inputs(url, extraXml=extra_xml, permissions={"mode": "0444"})
        )
    )
    error_output = stack.run_preview(fails=True)
    assert "set this one's `cloneFrom` to that" in error_output
    assert "cannot set `allocation`" in error_output
    assert "must let QEMU write" in error_output

    program = declare_volumes(image=inputs | {"download": "client"})
    deploy_program(stack, program)
    assert has_content(hypervisor, "image", RAW_IMAGE[:MIB])
    assert any(map(is_provider_request, server.requests))
    set_properties(program["image"], download=None, headers=None)
    stack.write_program(program)
    stack.assert_clean()


def test_stalled_host_download_times_out_and_removes_helper_domain(stack, hypervisor, host_server):
    stalled, released = threading.Event(), threading.Event()

    def respond_with_stall(request):
        if request.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            return send_range_response(request, RAW_IMAGE)
        stalled.set()
        return released.wait(120)

    program = declare_volumes(
        image=build_host_download_inputs(host_server.add_handler("stalling", respond_with_stall))
    )
    try:
        stack.set_config("libvirt:connectTimeout", "3s")
        assert "taken longer than `connectTimeout`" in deploy_program(stack, program, fails=True)
        assert hypervisor.list_objects() == {"pool": ["default"]}

        stalled.clear()
        with stack.start_up() as up:
            assert stalled.wait(90)
            plugin_pid = up.find_child_pid("pulumi-resource-libvirt")
            assert hypervisor.run_virsh("list", "--name").startswith("pulumi-copy-")
            os.kill(plugin_pid, signal.SIGKILL)
            up.wait_for_output(fails=True)
        wait_until(
            "the helper domain to be removed",
            lambda: not hypervisor.run_virsh("list", "--all", "--name"),
        )
    finally:
        released.set()

    # The killed plugin left a partial volume, which must not be accepted as the image.
    host_server.add_ranged_file("stalling", RAW_IMAGE)
    stack.set_config("libvirt:connectTimeout", None)
    assert "is partially written" in stack.run_up(fails=True)
    hypervisor.run_virsh("vol-delete", "image", "default")
    stack.run_up()
    assert has_content(hypervisor, "image", RAW_IMAGE)
    stack.assert_clean()


def test_clones_are_independent_and_ignore_untrusted_headers(stack, hypervisor, tmp_path):
    unaligned_image = RAW_IMAGE + generate_random_bytes(512)
    (stack.project / "disk.raw").write_bytes(RAW_IMAGE)
    program = declare_volumes(
        base={"source": "disk.raw"},
        overlay={"baseVolumeId": "${base.id}"},
        forged={"size": "2MiB", "format": "raw"},
    )
    deploy_program(stack, program)
    # A guest can write a qcow2 header to its raw disk.
    forged = create_overlay_image(tmp_path).ljust(2 * MIB, b"\0")
    write_host_file(hypervisor, f"{DEFAULT_POOL_PATH}/forged", forged)
    write_host_file(hypervisor, f"{DEFAULT_POOL_PATH}/stranger", forged)
    write_host_file(hypervisor, f"{DEFAULT_POOL_PATH}/busy", RAW_IMAGE)
    shared_path = write_host_file(hypervisor, f"{DEFAULT_POOL_PATH}/shared", bytes(MIB))
    hypervisor.run_virsh("pool-refresh", "default")
    in_use_path = write_host_file(hypervisor, f"{NON_POOL_DIRECTORY}/busy", RAW_IMAGE)
    define_domain(
        hypervisor,
        "writer",
        format_file_disk_xml(f"{DEFAULT_POOL_PATH}/busy")
        + format_file_disk_xml(in_use_path, "vdb")
        + format_file_disk_xml(shared_path, "vdc").replace("</disk>", "<shareable/></disk>"),
    )
    hypervisor.run_virsh("start", "writer")

    program |= declare_volumes(
        raw={"cloneFrom": "${base.id}"},
        flat={"cloneFrom": "${overlay.id}", "size": "1GiB"},
        converted={"cloneFrom": "default/base", "format": "qcow2"},
        file={
            "cloneFrom": write_host_file(
                hypervisor, f"{NON_POOL_DIRECTORY}/odd", convert_to_qcow2(tmp_path, unaligned_image)
            )
        },
        rawFile={
            "cloneFrom": write_host_file(hypervisor, f"{NON_POOL_DIRECTORY}/raw", RAW_IMAGE),
            "size": "18MiB",
        },
        asRaw={"cloneFrom": "${forged.id}", "size": "3MiB"},
        live={"cloneFrom": in_use_path},
    )
    failures = {
        "stranger` refers to another file": {"cloneFrom": "default/stranger"},
        "linked`: it refers to another file": {
            "cloneFrom": write_host_file(hypervisor, f"{NON_POOL_DIRECTORY}/linked", forged)
        },
        "it is compressed": {
            "cloneFrom": write_host_file(
                hypervisor, f"{NON_POOL_DIRECTORY}/gz", gzip.compress(b"x")
            )
        },
        "No such file": {"cloneFrom": f"{NON_POOL_DIRECTORY}/absent"},
        "has no such volume": {"cloneFrom": "default/absent"},
        "below that of the original": {"cloneFrom": "${base.id}", "size": "1MiB"},
        "being written by the guest `writer`, and is shared": {"cloneFrom": "default/shared"},
        "is a writable disk of the guest `writer`": {"baseVolumeId": f"{DEFAULT_POOL_PATH}/busy"},
    }
    assert_volumes_rejected(stack, failures, other_resources=program)
    hypervisor.run_virsh("destroy", "writer")
    program |= declare_volumes(still={"cloneFrom": "default/busy"})
    assert_volumes_rejected(
        stack,
        {"writable disk": {"baseVolumeId": f"{DEFAULT_POOL_PATH}/busy"}},
        other_resources=program,
    )
    hypervisor.run_virsh("detach-disk", "writer", "vda", "--config")
    program |= declare_volumes(above={"baseVolumeId": f"{DEFAULT_POOL_PATH}/busy"})
    deploy_program(stack, program)

    assert hypervisor.list_objects()["domain"] == ["writer"]
    assert has_content(hypervisor, "live", RAW_IMAGE)
    assert has_content(hypervisor, "raw", RAW_IMAGE)
    assert has_content(hypervisor, "still", RAW_IMAGE)
    assert has_content(hypervisor, "rawFile", RAW_IMAGE + bytes(MIB))
    assert has_content(hypervisor, "asRaw", forged + bytes(MIB))
    assert get_resource_states(stack)["asRaw"]["outputs"]["format"] == "raw"
    write_host_file(hypervisor, f"{NON_POOL_DIRECTORY}/odd.raw", unaligned_image)
    for name, size, reference_path in [
        ("flat", GIB, "raw"),
        ("converted", len(RAW_IMAGE), "raw"),
        ("file", len(unaligned_image), f"{NON_POOL_DIRECTORY}/odd.raw"),
    ]:
        assert get_format_and_size(hypervisor, name) == ("qcow2", size)
        assert hypervisor.get_xml("volume", f"default/{name}").find("backingStore") is None
        hypervisor.run_command(
            "env", "-C", DEFAULT_POOL_PATH, "qemu-img", "compare", name, reference_path
        )
    assert (
        max(get_allocated_bytes(hypervisor, name) for name in ("raw", "rawFile", "flat")) < 3 * MIB
    )
    stack.assert_clean()


def test_clone_with_unprivileged_qemu_preserves_ownership(stack, hypervisor, tmp_path):
    hypervisor.run_qemu_unprivileged()
    create_disk_pool(hypervisor)
    # This pool has the most free space, but QEMU lacks permission to convert an image in it.
    inaccessible_path = "/var/lib/libvirt/closed"
    hypervisor.get_path(inaccessible_path).mkdir()
    hypervisor.run_command(
        "mount", "-t", "tmpfs", "-o", "size=1P,mode=700", "tmpfs", inaccessible_path
    )
    hypervisor.run_virsh("pool-create-as", "closed", "dir", "--target", inaccessible_path)
    qcow2 = convert_to_qcow2(tmp_path, RAW_IMAGE[:MIB])
    modes_by_path = {
        f"{NON_POOL_DIRECTORY}/open": 0o644,
        f"{DEFAULT_POOL_PATH}/open": 0o644,
        f"{NON_POOL_DIRECTORY}/private": 0o600,
    }
    for path, mode in modes_by_path.items():
        hypervisor.get_path(write_host_file(hypervisor, path, qcow2)).chmod(mode)
        os.chown(hypervisor.get_path(path), 1234, 1234)
    cluster_size_xml = "<volume><target><clusterSize unit='KiB'>128</clusterSize></target></volume>"
    program = declare_volumes(
        own={
            "cloneFrom": f"{NON_POOL_DIRECTORY}/open",
            "permissions": {"owner": 1234, "mode": "0644"},
        },
        tuned={"cloneFrom": "default/open", "extraXml": cluster_size_xml},
        again={"cloneFrom": "${tuned.id}"},
        laba1={"source": str(tmp_path / "converted"), "pool": "block"},
    )
    assert_volumes_rejected(
        stack,
        {"with `chmod`": {"cloneFrom": f"{NON_POOL_DIRECTORY}/private"}},
        other_resources=program,
    )
    for path in *modes_by_path, f"{DEFAULT_POOL_PATH}/own":
        assert hypervisor.get_path(path).stat().st_uid == 1234, path
    assert hypervisor.get_xml("volume", "default/tuned").findtext(".//clusterSize") == "131072"

    hypervisor.get_path(f"{NON_POOL_DIRECTORY}/private").chmod(0o644)
    deploy_program(
        stack, program | declare_volumes(allowed={"cloneFrom": f"{NON_POOL_DIRECTORY}/private"})
    )
    stack.assert_clean()


def test_concurrent_clones_and_uploads_from_two_processes_succeed(stack, hypervisor, tmp_path):
    original = write_host_file(
        hypervisor, f"{DEFAULT_POOL_PATH}/original", convert_to_qcow2(tmp_path, RAW_IMAGE)
    )
    stacks = {"a": stack, "b": Stack(tmp_path / "second", hypervisor.uri)}
    for prefix, current_stack in stacks.items():
        clones = {f"{prefix}{n}": {"cloneFrom": original, "format": "raw"} for n in range(10)}
        uploads = {f"{prefix}{n}": {"source": str(tmp_path / "plain")} for n in range(10, 20)}
        current_stack.write_program(declare_volumes(**clones, **uploads))
    with stack.start_up("--parallel=20") as first, stacks["b"].start_up("--parallel=20") as second:
        first.wait_for_output()
        second.wait_for_output()
    assert all(
        has_content(hypervisor, f"{prefix}{n}", RAW_IMAGE) for prefix in stacks for n in range(20)
    )
    assert "domain" not in hypervisor.list_objects()
    stack.assert_clean()


def test_every_source_is_written_to_block_volume_as_raw(
    stack, hypervisor, server, host_server, tmp_path
):
    device = create_disk_pool(hypervisor)
    # Zeros must be written explicitly, because a device retains stale data.
    hypervisor.run_command("qemu-io", "-fraw", "-c", "write -P 255 1M 120M", device)
    qcow2 = convert_to_qcow2(tmp_path, RAW_IMAGE)
    sources = [
        {"source": server.add_file("qcow2", qcow2)},
        {"source": server.add_file("raw", RAW_IMAGE), "size": "20MiB"},
        build_host_download_inputs(host_server.add_ranged_file("qcow2", qcow2)),
        {"cloneFrom": write_host_file(hypervisor, f"{NON_POOL_DIRECTORY}/image", qcow2)},
        {"source": server.add_file("packed", gzip.compress(RAW_IMAGE, 1))},
    ]
    program = {}
    for number, inputs in enumerate(sources, 1):
        # Partitions are numbered in creation order.
        options = {"dependsOn": [f"${{v{number - 1}}}"]} if program else None
        program[f"v{number}"] = declare_volume(f"laba{number}", options, pool="block", **inputs)
    last_volume = program.pop("v5")
    program["back"] = declare_volume("back", cloneFrom="${v1.id}")
    deploy_program(stack, program)
    assert hypervisor.get_path(f"{DEFAULT_POOL_PATH}/back").read_bytes().startswith(RAW_IMAGE)
    assert [name for name in hypervisor.list_objects()["volume"] if "default" in name] == [
        "default/back"
    ]

    # No directory pool is now active for staging the conversion.
    hypervisor.run_virsh("pool-destroy", "default")
    program["v5"] = last_volume
    deploy_program(stack, program)
    assert hypervisor.list_objects()["pool"] == ["block", "default"]
    hypervisor.run_virsh("pool-start", "default")
    for name, state in get_resource_states(stack).items():
        assert state["outputs"]["format"] == "raw"
        with hypervisor.get_path(state["outputs"]["path"]).open("rb") as device_file:
            assert device_file.read(len(RAW_IMAGE)).startswith(RAW_IMAGE), name
    stack.assert_clean()
