"""Client-side image downloads: HTTP, caching and memory usage."""

import base64
import hashlib
import lzma
import re
import shutil
import threading
import time
from pathlib import Path

from lab import HttpServer, PlannedStep, Stack, send_response, wait_until
from lab.http_server import create_certificate, send_range_response, send_redirect
from lab.programs import DEFAULT_POOL_PATH, GIB, MIB, deploy_program, set_properties
from lab.volumes import (
    assert_volumes_rejected,
    declare_volumes,
    generate_random_bytes,
    get_allocated_bytes,
    has_content,
)

IMAGE = generate_random_bytes(MIB)
OTHER_IMAGE = generate_random_bytes(MIB, seed=1)
# Large enough to be downloaded with range requests.
LARGE_IMAGE = generate_random_bytes(21 * MIB + 512)
RETRIES_EXHAUSTED = "tries failed"


def chain_handlers(*handlers):
    """Returns a handler that uses each of `handlers` once, then repeats the last one."""
    remaining = list(handlers)
    return lambda request: (remaining.pop(0) if len(remaining) > 1 else remaining[0])(request)


def serve_ranges(content, max_bytes=None):
    return lambda request: send_range_response(request, content, max_bytes=max_bytes)


def serve_body(content, max_bytes=None, status=200, **headers):
    def handle_request(request):
        request.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            request.send_header(name.replace("_", "-"), str(value))
        request.end_headers()
        request.wfile.write(content[:max_bytes])

    return handle_request


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_credentials_are_sent_only_to_origin_and_never_leak(stack, hypervisor, server, tmp_path):
    certificate = create_certificate(tmp_path / "mirror.pem")

    def require_credentials(handler):
        def handle_request(request):
            is_authorized = (
                request.headers["X-Token"] == "hush-one" or request.headers["Authorization"]
            )
            return handler(request) if is_authorized else send_response(request, b"", 401)

        return handle_request

    with HttpServer(certificate=certificate) as mirror, HttpServer() as proxy:
        mirror_url = mirror.add_ranged_file("far", LARGE_IMAGE)
        server.add_handler("near", require_credentials(serve_ranges(IMAGE)))
        server.add_handler(
            "sums", require_credentials(serve_body(f"{compute_sha256(IMAGE)}  hop".encode()))
        )
        same_origin_url = server.add_handler(
            "hop", require_credentials(lambda r: send_redirect(r, server.get_url("near")))
        )
        cross_origin_url = server.add_handler(
            "away", require_credentials(lambda r: send_redirect(r, mirror_url))
        )
        proxy.add_file("proxied", IMAGE)
        # Nothing listens on this address; only the proxy is contacted.
        proxied_url = "http://127.0.0.2:9/proxied"
        stack.env |= dict.fromkeys(("http_proxy", "HTTP_PROXY"), proxy.get_url(""))

        output = assert_volumes_rejected(
            stack,
            {
                "401 Unauthorized; check `headers`": {"source": f"{same_origin_url}?key=hush-two"},
                "invalid peer certificate": {"source": mirror_url},
                "redirects more than 10 times": {
                    "source": server.add_handler("loop", lambda r: send_redirect(r, "/loop"))
                },
            },
        )
        assert RETRIES_EXHAUSTED not in output
        stack.env["SSL_CERT_FILE"] = str(certificate)
        headers = {"X-Token": "hush-one\n"}
        checksum_url = mirror.add_file("sums", compute_sha256(LARGE_IMAGE).encode())
        program = declare_volumes(
            hop={"source": same_origin_url, "headers": headers, "checksum": server.get_url("sums")},
            away={"source": cross_origin_url, "headers": headers, "checksum": checksum_url},
            password={"source": same_origin_url.replace("//", "//me:hush-three@")},
            passwordAway={"source": cross_origin_url.replace("//", "//me:hush-three@")},
            proxied={"source": proxied_url},
        )
        output += deploy_program(stack, program, "--diff")

    expected = dict.fromkeys(program, IMAGE) | {"away": LARGE_IMAGE, "passwordAway": LARGE_IMAGE}
    assert [name for name in program if not has_content(hypervisor, name, expected[name])] == []
    assert f"Basic {base64.b64encode(b'me:hush-three').decode()}" in server.get_request_headers(
        "near", "Authorization"
    )
    assert len(mirror.requests) > 3
    for request in mirror.requests:
        assert not {"x-token", "authorization", "referer"} & {h.lower() for h in request.headers}
    assert [request.path for request in proxy.requests] == [proxied_url]

    set_properties(program["hop"], headers={"X-Token": "hush-four"})
    stack.write_program(program)
    assert stack.get_planned_steps() == {"hop": PlannedStep("update", {"headers": "update"})}
    output += stack.run_up("--diff")
    assert "hush" not in output + stack.export_plaintext()
    cache_files = list(Path(stack.env["XDG_CACHE_HOME"], "pulumi-libvirt").iterdir())
    assert cache_files[0].parent.stat().st_mode & 0o077 == 0
    for file in cache_files:
        assert b"hush-" not in file.name.encode() + file.read_bytes()
        assert file.stat().st_mode & 0o077 == 0
    stack.assert_clean()


def test_interrupted_download_resumes_unless_file_changed(stack, hypervisor, server):
    half_size = MIB // 2
    resumed = threading.Event()

    def respond_with_stall(request):
        send_range_response(request, IMAGE, max_bytes=half_size)
        resumed.wait(60)

    def respond_ignoring_if_range(request):
        del request.headers["If-Range"]
        send_range_response(request, OTHER_IMAGE)

    def respond_slowly(request):
        serve_body(IMAGE, max_bytes=0)(request)
        for start in range(0, MIB, MIB // 16):
            request.wfile.write(IMAGE[start : start + MIB // 16])
            time.sleep(0.25)

    range_headers = {"Accept_Ranges": "bytes", "ETag": '"1"'}
    extended_image = IMAGE[:half_size] + OTHER_IMAGE
    success_cases = {
        "busy": (
            IMAGE,
            serve_body(b"", status=503),
            serve_body(b"", status=429),
            serve_body(IMAGE),
        ),
        "dropped": (IMAGE, lambda request: None, serve_body(IMAGE)),
        "often": (IMAGE, serve_ranges(IMAGE, max_bytes=MIB // 8)),
        "silent": (IMAGE, respond_with_stall, serve_ranges(IMAGE)),
        "slow": (IMAGE, respond_slowly),
        "rangeless": (
            IMAGE,
            serve_body(IMAGE, max_bytes=half_size),
            serve_body(IMAGE, max_bytes=9),
            serve_body(IMAGE),
        ),
        # The bytes already received are also a prefix of the new file.
        "grown": (
            extended_image,
            serve_ranges(IMAGE, max_bytes=half_size),
            serve_ranges(extended_image),
        ),
        "pieces": (LARGE_IMAGE, serve_ranges(LARGE_IMAGE)),
        "brokenPiece": (
            LARGE_IMAGE,
            *[serve_ranges(LARGE_IMAGE)] * 4,
            serve_ranges(LARGE_IMAGE, max_bytes=half_size),
            serve_ranges(LARGE_IMAGE),
        ),
        "once": (
            LARGE_IMAGE,
            serve_body(LARGE_IMAGE, **range_headers),
            serve_body(b"", status=403),
        ),
        "boastful": (LARGE_IMAGE, serve_body(LARGE_IMAGE, **range_headers)),
    }
    program = declare_volumes(
        **{
            n: {"source": server.add_handler(n, chain_handlers(*handlers))}
            for n, (_, *handlers) in success_cases.items()
        }
    )
    changed_file_cases = {
        "tagged": (serve_ranges(IMAGE, max_bytes=half_size), serve_ranges(OTHER_IMAGE)),
        "untagged": (serve_body(IMAGE, max_bytes=half_size), serve_body(OTHER_IMAGE)),
        "heedless": (serve_ranges(IMAGE, max_bytes=half_size), respond_ignoring_if_range),
        "large": (serve_ranges(LARGE_IMAGE, max_bytes=3 * MIB), serve_ranges(LARGE_IMAGE[::-1])),
    }
    failures = {
        f"/{name} stopped after": {"source": server.add_handler(name, chain_handlers(*handlers))}
        for name, handlers in changed_file_cases.items()
    }
    failures[f"5 {RETRIES_EXHAUSTED}"] = {
        "source": server.add_handler("down", serve_body(b"", status=502))
    }
    stack.set_config("libvirt:connectTimeout", "3s")
    output = assert_volumes_rejected(stack, failures, other_resources=program)
    resumed.set()

    assert set(re.findall(r"/(\w+) stopped after .*: the file changed", output)) == set(
        changed_file_cases
    )
    assert hypervisor.list_objects()["volume"] == sorted(
        f"default/{name}" for name in success_cases
    )
    assert [
        n for n, (content, *_) in success_cases.items() if not has_content(hypervisor, n, content)
    ] == []
    assert server.get_request_headers("silent", "Range") == [None, f"bytes={half_size}-"]
    assert len(server.get_request_headers("often", "Range")) == 8
    first_range, *later_ranges = server.get_request_headers("pieces", "Range")
    assert first_range is None
    assert len(later_ranges) >= 5
    assert re.search(r"downloading: [\d.]+ KiB of 1.0 MiB, [\d.]+ KiB/s, \d+s left", output)

    program |= declare_volumes(tagged={"source": server.get_url("tagged")})
    deploy_program(stack, program)
    assert has_content(hypervisor, "tagged", OTHER_IMAGE)
    stack.assert_clean()


def test_cache_avoids_downloads_and_never_serves_stale_images(stack, hypervisor, server, tmp_path):
    cache_directory = tmp_path / "images"
    second_stack = Stack(tmp_path / "second", hypervisor.uri)
    for current_stack in stack, second_stack:
        current_stack.set_config("libvirt:cacheDir", str(cache_directory))
    last_modified_header = {"Last_Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    sources = {
        "tagged": {"source": server.add_ranged_file("tagged", IMAGE)},
        "dated": {"source": server.add_handler("dated", serve_body(IMAGE, **last_modified_header))},
        "summed": {"source": server.add_file("summed", IMAGE), "checksum": compute_sha256(IMAGE)},
        "bare": {"source": server.add_file("bare", IMAGE)},
    }
    program = {}

    def declare_batch(batch_index):
        return declare_volumes(
            **{f"{name}{batch_index}": inputs for name, inputs in sources.items()}
        )

    def deploy_batch(batch_index):
        """Creates a volume from each source and returns the sources that yielded `IMAGE`."""
        server.requests.clear()
        program.update(declare_batch(batch_index))
        deploy_program(stack, program)
        unchanged_names = {
            name for name in sources if has_content(hypervisor, f"{name}{batch_index}", IMAGE)
        }
        assert all(
            has_content(hypervisor, f"{name}{batch_index}", OTHER_IMAGE)
            for name in sources.keys() - unchanged_names
        )
        return unchanged_names

    second_stack.write_program(declare_batch(0))
    with second_stack.start_up() as other_process:
        assert deploy_batch(1) == set(sources)
        other_process.wait_for_output()
    assert all(has_content(hypervisor, f"{name}0", IMAGE) for name in sources)
    assert [file.suffix for file in cache_directory.iterdir()] == [".image"] * 3

    # The response has no body, so only the cache can supply the image.
    server.add_handler("dated", serve_body(IMAGE, max_bytes=0, **last_modified_header))
    assert deploy_batch(2) == set(sources)
    assert sorted(request.path for request in server.requests) == ["/bare", "/dated", "/tagged"]
    assert server.get_request_headers("tagged", "If-None-Match") != [None]

    server.add_ranged_file("tagged", OTHER_IMAGE)
    server.add_file("bare", OTHER_IMAGE)
    server.add_handler(
        "dated", serve_body(OTHER_IMAGE, Last_Modified="Sun, 01 Jan 2023 00:00:00 GMT")
    )
    assert deploy_batch(3) == {"summed"}

    for file in cache_directory.iterdir():
        with file.open("r+b") as entry:
            entry.seek(MIB // 2)
            entry.write(b"rot")
    assert deploy_batch(4) == {"summed"}
    assert server.get_request_headers("summed", "Range") == [None]

    shutil.rmtree(cache_directory)
    cache_directory.write_text("not a directory")
    assert deploy_batch(5) == {"summed"}
    stack.assert_clean()


def test_memory_is_bounded_and_holes_stay_sparse(stack, hypervisor, server):
    with (stack.project / "sparse.raw").open("wb") as sparse_file:
        sparse_file.seek(512 * GIB)
        sparse_file.write(IMAGE)
        sparse_file.truncate(1024 * GIB)
    measured = threading.Event()

    def respond_after_measurement(request):
        measured.wait(120)
        send_response(request, IMAGE)

    large_image = LARGE_IMAGE * 8
    compressed_image = lzma.compress(bytes(16 * MIB), preset=6) * 8 + lzma.compress(IMAGE, preset=0)
    program = declare_volumes(
        large={
            "source": server.add_ranged_file("large", large_image),
            "checksum": compute_sha256(large_image),
        },
        packed={"source": server.add_file("packed", compressed_image)},
        sparse={"source": "sparse.raw"},
    )
    program["packed"]["options"] = {"dependsOn": ["${large}"]}
    # This volume keeps the plugin running after the others are created.
    program |= declare_volumes(
        last={"source": server.add_handler("last", respond_after_measurement)}
    )
    program["last"]["options"] = {"dependsOn": ["${packed}", "${sparse}"]}
    stack.write_program(program)
    with stack.start_up() as up:
        wait_until("the last download", lambda: server.get_request_headers("last", "Range"))
        status = Path(f"/proc/{up.find_child_pid('pulumi-resource-libvirt')}/status").read_text()
        measured.set()
        up.wait_for_output()

    # The other half of the 64 MiB limit is for code and libraries, which a debug build exceeds.
    memory_kib = {name: int(size) for name, size in re.findall(r"(\w+):\s*(\d+) kB", status)}
    assert memory_kib["VmHWM"] - memory_kib["RssFile"] < 32 * 1024
    assert has_content(hypervisor, "large", large_image)
    assert has_content(hypervisor, "packed", bytes(128 * MIB) + IMAGE)
    with hypervisor.get_path(f"{DEFAULT_POOL_PATH}/sparse").open("rb") as sparse_file:
        assert sparse_file.seek(0, 2) == 1024 * GIB
        sparse_file.seek(512 * GIB)
        assert sparse_file.read(MIB) == IMAGE
    assert max(get_allocated_bytes(hypervisor, name) for name in ("packed", "sparse")) < 2 * MIB
    stack.assert_clean()
