"""Runs that are interrupted or killed, run out of space, or get a wrong `Content-Length`."""

import gzip
import hashlib
import os
import re
import shlex
import signal
from pathlib import Path

import pytest

from lab import run_command, wait_until
from lab.programs import (
    DEFAULT_POOL_PATH,
    MIB,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_import_error,
    get_resource_states,
    serve_stalled_download,
    set_properties,
)
from lab.records import list_other_secrets
from lab.volumes import (
    assert_volumes_rejected,
    declare_volume,
    declare_volumes,
    generate_random_bytes,
    has_content,
)

INITIAL_OBJECTS = {"pool": ["default"]}
# Seconds. Far above the 2 s that cancellation takes, and below every other timeout of the run.
CANCEL_TIMEOUT = 9


def start_download(stack, hypervisor, url):
    stack.write_program({"image": declare_resource("Volume", name="image", source=url)})
    up_process = stack.start_up()
    partial_file = hypervisor.get_path(f"{DEFAULT_POOL_PATH}/image")
    wait_until("the first bytes", lambda: partial_file.exists() and partial_file.stat().st_size)
    return up_process


def test_sigint_during_download_rolls_back_create(stack, hypervisor, server):
    with (
        serve_stalled_download(server) as url,
        start_download(stack, hypervisor, url) as up_process,
    ):
        up_process.send_signal(signal.SIGINT)
        assert "cancelled" in up_process.wait_for_output(fails=True, timeout=CANCEL_TIMEOUT)
    assert hypervisor.list_objects() == INITIAL_OBJECTS
    assert get_resource_states(stack) == {}
    assert not stack.export_state().get("pending_operations")


def test_plugin_rolls_back_and_exits_when_engine_is_killed(stack, hypervisor, server):
    def is_alive(pid):
        try:
            return Path("/proc", pid, "cmdline").read_bytes() != b""
        except (FileNotFoundError, ProcessLookupError):
            return False

    with serve_stalled_download(server) as url, start_download(stack, hypervisor, url):
        engine_pid = run_command("pgrep", "--parent", str(os.getpid()), "^pulumi").strip()
        child_pids = run_command("pgrep", "--parent", engine_pid).split()
        plugin_pids = run_command(
            "pgrep", "--parent", engine_pid, "--full", "pulumi-resource-libvirt"
        ).split()
        os.kill(int(engine_pid), signal.SIGKILL)
        try:
            wait_until(
                "the plugin to exit", lambda: not any(map(is_alive, plugin_pids)), timeout=30
            )
        finally:
            # The language host is orphaned too, and does not exit promptly.
            for pid in filter(is_alive, child_pids):
                os.kill(int(pid), signal.SIGKILL)
    assert hypervisor.list_objects() == INITIAL_OBJECTS


def test_sigint_interrupts_unresponsive_host_and_guest_shutdown(client, hypervisor, hypervisors):
    stack, other_host = client.stack, hypervisors()
    uri, proxy = client.set_up_tcp(hypervisor)
    stack.set_config("libvirt:uri", other_host.uri)
    stack.set_config("libvirt:connectTimeout", "5m")
    (stack.project / "big.raw").write_bytes(content := generate_random_bytes(MIB) * 32)
    program = {
        "disk": declare_volume("disk", size="1MiB"),
        "deaf": declare_resource(
            "Domain", name="deaf", memory="32MiB", disks=[{"volumeId": "${disk.id}"}]
        ),
    }
    deploy_program(stack, program)
    domain_id = other_host.run_virsh("domid", "deaf")

    set_properties(program["deaf"], maxVcpu=2)
    stack.write_program(program | {"big": declare_volume(None, host=uri, source="big.raw")})
    proxy.throttle_after_bytes = MIB
    with stack.start_up() as up_process:
        wait_until("the upload", lambda: proxy.sent_bytes > MIB)
        wait_until(
            "the shutdown request",
            lambda: "startOwed" in other_host.run_virsh("dumpxml deaf --inactive"),
        )
        proxy.is_dropping_traffic = True
        up_process.send_signal(signal.SIGINT)
        assert "cancelled" in up_process.wait_for_output(fails=True, timeout=CANCEL_TIMEOUT)
    assert other_host.run_virsh("domid", "deaf") == domain_id
    assert not stack.export_state().get("pending_operations")

    proxy.close_connections()
    proxy.is_dropping_traffic, proxy.throttle_after_bytes = False, None
    other_host.run_virsh("destroy", "deaf")
    stack.run_up()
    [name] = hypervisor.list_objects()["volume"]
    assert has_content(hypervisor, name.removeprefix("default/"), content)
    assert other_host.run_virsh("vcpucount", "deaf", "--maximum", "--live") == "2"
    stack.assert_clean()


def test_incomplete_volume_of_killed_plugin_is_unusable(stack, hypervisor, server):
    with (
        serve_stalled_download(server) as url,
        start_download(stack, hypervisor, url) as up_process,
    ):
        os.kill(up_process.find_child_pid("pulumi-resource-libvirt"), signal.SIGKILL)
        up_process.wait_for_output(fails=True)
    path = f"{DEFAULT_POOL_PATH}/image"
    assert "is partially written" in get_import_error(stack, "Volume", path)
    consumers = declare_volumes(copy={"cloneFrom": path}, overlay={"baseVolumeId": path})
    consumers["guest"] = declare_stopped_domain(disks=[{"volumeId": path}])
    deploy_program(stack, consumers, "--continue-on-error", fails=True)
    assert (hypervisor.list_objects(), get_resource_states(stack)) == (
        INITIAL_OBJECTS | {"volume": ["default/image"]},
        {},
    )

    server.add_file("stalled.raw", content := generate_random_bytes(MIB))
    error_output = deploy_program(stack, declare_volumes(image={"source": url}), fails=True)
    delete_command, clear_marker_command = map(
        shlex.split, re.findall("`(virsh [^`]+)`", error_output)[:2]
    )
    run_command(*clear_marker_command)
    assert "pulumi import" in stack.run_up(fails=True)
    run_command(*delete_command)
    stack.run_up()
    assert has_content(hypervisor, "image", content)
    assert list_other_secrets(hypervisor) == []
    stack.assert_clean()


@pytest.mark.parametrize("name", ["image", None])
def test_upload_succeeds_on_retry_after_daemon_crash(name, stack, hypervisor, server):
    def has_written_bytes():
        return any(file.stat().st_size for file in hypervisor.get_path(DEFAULT_POOL_PATH).iterdir())

    stack.write_program({"image": declare_volume(name, source=server.get_url("stalled.raw"))})
    with serve_stalled_download(server), stack.start_up() as up_process:
        wait_until("the first bytes", has_written_bytes)
        pid = hypervisor.get_path("/run/libvirtd.pid").read_text()
        hypervisor.run_command("kill", "-KILL", pid.strip())
        wait_until(
            "the daemon to exit", lambda: not hypervisor.get_path(f"/proc/{pid.strip()}").exists()
        )
        hypervisor.start_daemon()
        hypervisor.run_virsh("pool-list")
        up_process.send_signal(signal.SIGINT)
        up_process.wait_for_output(fails=True)

    server.add_file("stalled.raw", content := generate_random_bytes(MIB))
    stack.run_up()
    [file] = hypervisor.get_path(DEFAULT_POOL_PATH).iterdir()
    assert has_content(hypervisor, file.name, content)
    assert list_other_secrets(hypervisor) == []
    stack.assert_clean()


@pytest.mark.version_dependent
@pytest.mark.slow
def test_full_pool_keeps_existing_data_and_retry_succeeds(stack, hypervisor):
    hypervisor.run_command("mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", DEFAULT_POOL_PATH)
    (stack.project / "small.raw").write_bytes(small_content := generate_random_bytes(2 * MIB))
    (stack.project / "large.raw").write_bytes(large_content := generate_random_bytes(8 * MIB))
    initial_program = declare_volumes(kept={"source": "small.raw"})
    initial_program["seed"] = declare_resource(
        "Ignition", name="seed", content='{"ignition": {"version": "3.3.0"}}'
    )
    deploy_program(stack, initial_program)

    program = initial_program | declare_volumes(
        large={"source": "large.raw"}, copy={"cloneFrom": "${kept.id}"}
    )
    large_config = f'{{"ignition": {{"version": "3.3.0"}}, "note": "{"x" * 2 * MIB}"}}'
    set_properties(program["seed"], content=large_config)
    # The clone fills the pool temporarily, which a parallel upload's space check would miss.
    output = deploy_program(stack, program, "--continue-on-error", "--parallel=1", fails=True)
    assert "No space left on device" in output
    assert "check the pool's free space" in output
    assert hypervisor.list_objects()["volume"] == ["default/kept", "default/seed"]
    assert has_content(hypervisor, "kept", small_content)

    hypervisor.run_command("mount", "-o", "remount,size=32m", DEFAULT_POOL_PATH)
    stack.run_up()
    contents = {
        "kept": small_content,
        "copy": small_content,
        "large": large_content,
        "seed": f"{large_config}\n".encode(),
    }
    assert [
        name for name, content in contents.items() if not has_content(hypervisor, name, content)
    ] == []
    stack.assert_clean()


def test_wrong_content_length_fails_without_leaving_a_volume(stack, hypervisor, server, guest):
    def serve_with_content_length(name, content, length):
        def send_response(request):
            request.send_response(200)
            request.send_header("Content-Length", str(length))
            request.end_headers()
            request.wfile.write(content)

        return {"source": server.add_handler(name, send_response)}

    raw = generate_random_bytes(MIB)
    checksum = {"checksum": f"sha256:{hashlib.sha256(raw).hexdigest()}"}
    failures = {
        "/more stopped after": serve_with_content_length("more", raw, 2**50),
        "has the checksum": serve_with_content_length("less", raw, MIB // 2) | checksum,
        "incomplete deflate stream": serve_with_content_length(
            "packed", gzip.compress(raw), MIB // 2
        ),
        "is truncated": serve_with_content_length("image", guest.image.read_bytes(), 2 * MIB),
    }
    assert_volumes_rejected(stack, failures)
    assert hypervisor.list_objects() == INITIAL_OBJECTS
    assert hypervisor.run_virsh("secret-list") == ""


def test_new_volume_does_not_inherit_stale_incomplete_marker(stack, hypervisor, server):
    with (
        serve_stalled_download(server) as url,
        start_download(stack, hypervisor, url) as up_process,
    ):
        os.kill(up_process.find_child_pid("pulumi-resource-libvirt"), signal.SIGKILL)
        up_process.wait_for_output(fails=True)
    hypervisor.run_virsh("vol-delete", f"{DEFAULT_POOL_PATH}/image")
    deploy_program(stack, declare_volumes(image={"size": "1MiB"}))
    assert list_other_secrets(hypervisor) == []
    stack.assert_clean()


def test_complete_qcow2_variants_are_not_reported_as_truncated(stack, hypervisor):
    (raw := stack.project / "raw").write_bytes(
        generate_random_bytes(MIB) + bytes(2 * MIB) + b"text" * 1152
    )
    conversion_options = [
        "-c",
        "-c -o compression_type=zstd,cluster_size=2M",
        "-c -o cluster_size=512",
        "-o compat=0.10",
        "-o extended_l2=on",
        "-o extended_l2=on,preallocation=metadata",
        "-o preallocation=metadata,lazy_refcounts=on",
        "-o preallocation=falloc",
    ]
    images = {f"kind{key}": stack.project / f"kind{key}" for key in range(len(conversion_options))}
    for options, image in zip(conversion_options, images.values(), strict=True):
        run_command("qemu-img", "convert", "-O", "qcow2", *options.split(), raw, image)
    for name in "kind0", "kind2", "kind4":
        modified_image = images[f"{name}-used"] = stack.project / f"{name}-used"
        modified_image.write_bytes(images[name].read_bytes())
        run_command("qemu-img", "snapshot", "-c", "before", modified_image)
        run_command("qemu-img", "resize", modified_image, "1G")
        run_command("qemu-io", "-c", "write 900M 512", "-c", "write -z 0 128k", modified_image)
    deploy_program(stack, declare_volumes(**{name: {"source": name} for name in images}))
    assert [
        key for key, image in images.items() if not has_content(hypervisor, key, image.read_bytes())
    ] == []
