"""Truncated, changing and redirected images fail, and leave no volume."""

import hashlib

import pytest

from lab import HttpServer, run_command
from lab.http_server import create_certificate, send_range_response, send_redirect
from lab.plugin import Plugin, RequestRejectedError
from lab.programs import DEFAULT_POOL_PATH, MIB, deploy_program
from lab.storage import create_disk_pool
from lab.volumes import (
    assert_volumes_rejected,
    declare_volumes,
    generate_random_bytes,
    get_format_and_size,
    has_content,
)

# Spans three QEMU range requests, and ends with zeros at an offset that is not sector-aligned.
RAW_IMAGE = generate_random_bytes(5 * MIB) + bytes(4 * MIB) + generate_random_bytes(100) + bytes(7)
PADDED_IMAGE = RAW_IMAGE + bytes(-len(RAW_IMAGE) % 512)
SMALL_IMAGE = RAW_IMAGE[:MIB]
NON_POOL_DIRECTORY = "/var/lib/libvirt/no-pool"
INITIAL_OBJECTS = {"pool": ["default"]}


@pytest.fixture
def host_server(hypervisor):
    """A server that only the hypervisor can reach."""
    with HttpServer(hypervisor=hypervisor) as server:
        yield server


@pytest.fixture
def plugin(hypervisor, tmp_path):
    with Plugin(tmp_path, hypervisor.uri) as plugin:
        yield plugin


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def convert_to_qcow2(directory, content, *options):
    (directory / "input").write_bytes(content)
    run_command(
        "qemu-img", "convert", "-fraw", "-Oqcow2", *options, directory / "input", directory / "out"
    )
    return (directory / "out").read_bytes()


def build_host_download_inputs(url, **inputs):
    return {"source": url, "download": "host"} | inputs


def add_redirect(server, name, location):
    return server.add_handler(name, lambda request: send_redirect(request, location))


@pytest.mark.parametrize(
    "options", ["preallocation=metadata", pytest.param("extended_l2=on", marks=pytest.mark.slow)]
)
def test_truncated_qcow2_fails_for_every_source_type(
    options, plugin, hypervisor, host_server, tmp_path
):
    image = convert_to_qcow2(tmp_path, generate_random_bytes(3 * MIB + 512), "-o", options)
    hypervisor.get_path(NON_POOL_DIRECTORY).mkdir()

    def publish_image(content):
        for path in f"{DEFAULT_POOL_PATH}/original", f"{NON_POOL_DIRECTORY}/original":
            hypervisor.get_path(path).write_bytes(content)
        hypervisor.run_virsh("pool-refresh", "default")
        (tmp_path / "local").write_bytes(content)
        return [
            {"baseVolumeId": f"{DEFAULT_POOL_PATH}/original"},
            {"cloneFrom": "default/original"},
            {"cloneFrom": f"{NON_POOL_DIRECTORY}/original"},
            build_host_download_inputs(host_server.add_ranged_file("image", content)),
            {"source": str(tmp_path / "local")},
        ]

    for inputs in publish_image(image[: 2 * MIB]):
        with pytest.raises(RequestRejectedError, match="truncated"):
            plugin.create_resource("Volume", inputs)
    assert hypervisor.list_objects() == INITIAL_OBJECTS | {"volume": ["default/original"]}
    for inputs in publish_image(image):
        path = plugin.create_resource("Volume", inputs)["outputs"]["path"]
        hypervisor.run_command("qemu-img", "compare", path, f"{NON_POOL_DIRECTORY}/original")


def test_upload_of_resized_then_truncated_qcow2_fails(plugin, hypervisor, tmp_path):
    path = tmp_path / "grown"
    run_command("qemu-img", "create", "-fqcow2", path, "8M")
    # The resize moves the L1 table after the only L2 table, which then maps the last clusters.
    commands = ["write 0 4M", "truncate 8T", "write 4M 1M"]
    run_command("qemu-io", *(f"-c{command}" for command in commands), path)
    image = path.read_bytes()
    path.write_bytes(image[: -MIB // 2])
    with pytest.raises(RequestRejectedError, match="truncated"):
        plugin.create_resource("Volume", {"source": str(path)})
    assert hypervisor.list_objects() == INITIAL_OBJECTS
    path.write_bytes(image)
    plugin.create_resource("Volume", {"source": str(path), "name": "image"})
    assert has_content(hypervisor, "image", image)


def test_overlay_clone_fails_if_backing_file_is_truncated(stack, hypervisor, tmp_path):
    image = convert_to_qcow2(tmp_path, SMALL_IMAGE)
    program = declare_volumes(
        base={"source": str(tmp_path / "out")}, overlay={"baseVolumeId": "${base.id}"}
    )
    deploy_program(stack, program)
    # Only a part of the last cluster is missing.
    hypervisor.get_path(f"{DEFAULT_POOL_PATH}/base").write_bytes(image[:-512])
    failures = {
        f"`{DEFAULT_POOL_PATH}/base`: the image is truncated": {"cloneFrom": "${overlay.id}"}
    }
    assert_volumes_rejected(stack, failures, other_resources=program)

    hypervisor.get_path(f"{DEFAULT_POOL_PATH}/base").write_bytes(image)
    deploy_program(
        stack, program | declare_volumes(clone={"cloneFrom": "${overlay.id}", "format": "raw"})
    )
    assert has_content(hypervisor, "clone", SMALL_IMAGE)
    stack.assert_clean()


def test_host_download_fails_if_file_changes(plugin, hypervisor, host_server):
    def serve_replaced_file(replacement):
        """Serves `replacement` after the first range, with neither ETag nor Last-Modified."""
        versions = [RAW_IMAGE]

        def handle_request(request):
            if not request.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
                versions.append(replacement)
            send_range_response(request, versions[-1], has_validator=False)

        return host_server.add_handler("latest", handle_request)

    changed = bytearray(RAW_IMAGE)
    changed[3 * MIB] ^= 1
    changed[-50] ^= 1
    for replacement in bytes(changed), RAW_IMAGE + SMALL_IMAGE:
        with pytest.raises(RequestRejectedError, match="the file changed on its server"):
            plugin.create_resource(
                "Volume", build_host_download_inputs(serve_replaced_file(replacement))
            )
        assert hypervisor.list_objects() == INITIAL_OBJECTS
    plugin.create_resource(
        "Volume", build_host_download_inputs(host_server.get_url("latest"), name="image")
    )
    assert has_content(hypervisor, "image", replacement + bytes(-len(replacement) % 512))


def test_checksum_verifies_host_download(stack, hypervisor, host_server, server, tmp_path):
    compressed = convert_to_qcow2(tmp_path, b"text" * MIB, "-c")
    large_image = SMALL_IMAGE + bytes(40 * MIB) + SMALL_IMAGE
    raw_url = host_server.add_ranged_file("raw", RAW_IMAGE)
    checksum_line = f"{compute_sha256(RAW_IMAGE)}  raw"
    program = declare_volumes(
        inline=build_host_download_inputs(
            host_server.add_ranged_file("once", large_image), checksum=compute_sha256(large_image)
        ),
        hostSums=build_host_download_inputs(
            raw_url, checksum=host_server.add_ranged_file("a", checksum_line.encode("utf-16"))
        ),
        clientSums=build_host_download_inputs(
            raw_url, checksum=server.add_file("sums", checksum_line.encode())
        ),
        resized=build_host_download_inputs(
            host_server.add_ranged_file("qcow2", compressed),
            checksum=hashlib.sha512(compressed).hexdigest(),
            size="64MiB",
        ),
    )
    failures = {
        f"not sha256:{compute_sha256(SMALL_IMAGE)}": build_host_download_inputs(
            raw_url, checksum=compute_sha256(SMALL_IMAGE)
        ),
        "404": build_host_download_inputs(raw_url, checksum=server.get_url("absent")),
    }
    assert_volumes_rejected(stack, failures, other_resources=program)
    assert hypervisor.list_objects() == INITIAL_OBJECTS | {
        "volume": sorted(f"default/{n}" for n in program)
    }
    assert has_content(hypervisor, "inline", large_image)
    assert has_content(hypervisor, "hostSums", PADDED_IMAGE)
    assert has_content(hypervisor, "clientSums", PADDED_IMAGE)
    assert get_format_and_size(hypervisor, "resized") == ("qcow2", 64 * MIB)
    ranges = host_server.get_request_headers("once", "Range")
    assert len(ranges) == len(set(ranges))
    stack.write_program(program)
    stack.assert_clean()


def test_staging_file_is_readable_only_by_owner(plugin, hypervisor, host_server):
    create_disk_pool(hypervisor)
    modes = set()

    def record_modes(request):
        modes.update(
            file.stat().st_mode & 0o777 for file in hypervisor.get_path(DEFAULT_POOL_PATH).iterdir()
        )
        send_range_response(request, SMALL_IMAGE)

    url = host_server.add_handler("image", record_modes)
    plugin.create_resource("Volume", build_host_download_inputs(url, name="laba1", pool="block"))
    assert modes == {0o600}


@pytest.mark.parametrize("download", ["client", "host"])
def test_redirect_to_http_requires_trusted_digest(download, stack, hypervisor, tmp_path):
    certificate = create_certificate(tmp_path / "server.pem")
    stack.env["SSL_CERT_FILE"] = str(certificate)
    hypervisor.run_command("mount", "-t", "tmpfs", "tmpfs", "/etc/ssl/certs")
    hypervisor.get_path("/etc/ssl/certs/ca-certificates.crt").write_bytes(certificate.read_bytes())
    namespace = hypervisor if download == "host" else None
    digest = compute_sha256(SMALL_IMAGE)

    with HttpServer(namespace, certificate) as https, HttpServer(namespace) as http:

        def build_redirected_inputs(name, **inputs):
            url = add_redirect(https, name, http.add_ranged_file(name, SMALL_IMAGE))
            return {"source": url, "download": download} | inputs

        def redirect_after_head(request):
            if request.command == "HEAD":
                return send_range_response(request, SMALL_IMAGE)
            return send_redirect(request, http.add_ranged_file("late", SMALL_IMAGE))

        # A different digest prevents a cache hit.
        checksum_url = http.add_ranged_file("sums", compute_sha256(RAW_IMAGE).encode())
        redirected_checksum_url = add_redirect(
            https, "moved", http.add_ranged_file("moved", digest.encode())
        )
        secure_url = add_redirect(https, "secure", https.add_ranged_file("target", SMALL_IMAGE))
        program = declare_volumes(
            inline=build_redirected_inputs("inline", checksum=digest),
            httpsSums=build_redirected_inputs(
                "httpsSums", checksum=https.add_ranged_file("sums", digest.encode())
            ),
            secure={"source": secure_url, "download": download},
        )
        expected_error = "it redirects from HTTPS to HTTP"
        failures = {
            f"/unverified: {expected_error}": build_redirected_inputs("unverified"),
            f"/httpSums: {expected_error}": build_redirected_inputs(
                "httpSums", checksum=checksum_url
            ),
            f"/moved: {expected_error}": build_redirected_inputs(
                "movedSums", checksum=redirected_checksum_url
            ),
            "/late: ": {
                "source": https.add_handler("late", redirect_after_head),
                "download": download,
            },
        }
        signed = build_redirected_inputs("signed", checksum=digest)
        signed["source"] += "?signature=hush"
        if download == "host":
            failures["the query of `source` would be sent unencrypted"] = signed
        else:
            signed["source"] = signed["source"].replace("//", "//user:hush@")
            # A different digest prevents a cache hit.
            signed |= {
                "checksum": hashlib.sha512(SMALL_IMAGE).hexdigest(),
                "headers": {"A": "hush"},
            }
            program |= declare_volumes(signed=signed)
        assert "set `checksum` to the image's digest" in assert_volumes_rejected(
            stack, failures, program
        )

    assert all(has_content(hypervisor, name, SMALL_IMAGE) for name in program)
    assert hypervisor.list_objects() == INITIAL_OBJECTS | {
        "volume": sorted(f"default/{n}" for n in program)
    }
    assert {request.path[1:] for request in http.requests} <= {"sums", *program}
    for request in http.requests:
        assert "hush" not in str(request.headers)
        assert "Authorization" not in request.headers
    stack.write_program(program)
    stack.assert_clean()
