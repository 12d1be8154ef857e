"""Inputs at a limit are accepted and larger downloads are aborted, both in bounded memory."""

import gzip

import pytest

from lab.http_server import send_redirect
from lab.large_inputs import build_metadata_inputs, build_nested_xml, build_reservation_inputs
from lab.plugin import Plugin, RequestRejectedError
from lab.programs import MIB

INITIAL_OBJECTS = {"pool": ["default"]}


@pytest.fixture
def plugin(hypervisor, tmp_path):
    with Plugin(tmp_path, hypervisor.uri, max_memory_bytes=512 * MIB) as plugin:
        yield plugin


@pytest.mark.parametrize(
    ("resource_type", "inputs", "changed_inputs"),
    [
        pytest.param(
            "Domain",
            *(
                build_metadata_inputs("".join(f"<b c='{word}{n}'/>" for n in range(1021)))
                for word in "xy"
            ),
            id="elements",
        ),
        pytest.param(
            "Domain",
            build_metadata_inputs(build_nested_xml(29) * 35),
            build_metadata_inputs(build_nested_xml(29)),
            id="levels",
        ),
        pytest.param(
            "Network",
            build_reservation_inputs(4096),
            build_reservation_inputs(4096, first_index=4096),
            id="items",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "CloudInitDisk",
            {"userData": "a" * 16 * MIB},
            {"userData": "b"},
            id="seed",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_inputs_at_limit_are_accepted(resource_type, inputs, changed_inputs, plugin, hypervisor):
    state = plugin.create_resource(resource_type, inputs)
    assert plugin.read_resource(state) == state["inputs"]
    assert plugin.get_changed_paths(state, state["inputs"]) == []
    assert plugin.get_changed_paths(state, state["inputs"] | changed_inputs)
    plugin.delete_resource(state)
    assert hypervisor.list_objects() == INITIAL_OBJECTS


def repeat_to_15_mib(text):
    return text * (15 * MIB // len(text))


@pytest.mark.slow
def test_ignition_config_with_many_objects_uses_bounded_memory(plugin):
    version, items = '"ignition":{"version":"3.3.0"}', repeat_to_15_mib('{"path":"/a"},')
    files = f'"storage":{{"files":[{items}{{}}]}}'
    state = plugin.create_resource("Ignition", {"content": f"{{{version},{files}}}"})
    assert (
        plugin.get_changed_paths(state, state["inputs"] | {"content": f"{{{files}, {version}}}"})
        == []
    )


@pytest.mark.slow
def test_combustion_and_cloud_init_with_many_items_use_bounded_memory(plugin):
    script = "[" + repeat_to_15_mib('{"a":0},') + "0]\n"
    is_unchanged = plugin.check_inputs("Combustion", {"content": script})["content"] == script
    assert is_unchanged
    user_data = "#cloud-config\nruncmd:\n" + repeat_to_15_mib("- a\r\n")
    state = plugin.create_resource("CloudInitDisk", {"userData": user_data})
    assert plugin.get_changed_paths(state, state["inputs"] | {"userData": f"{user_data}- b"}) == [
        "userData"
    ]


def test_downloads_above_limit_are_aborted(plugin, hypervisor, server):
    def serve_infinite_stream(name, chunk):
        def handle_request(request):
            request.send_response(200)
            request.end_headers()
            while True:
                request.wfile.write(chunk)

        return server.add_handler(name, handle_request)

    image_url = server.add_file("0", b"data" * 128)
    for redirect_count in range(1, 12):
        server.add_handler(
            str(redirect_count),
            lambda request, location=str(redirect_count - 1): send_redirect(request, location),
        )
    plugin.delete_resource(plugin.create_resource("Volume", {"source": server.get_url("10")}))

    compressed_zeros = gzip.compress(bytes(16 * MIB))
    # A zstd frame with a window of 2 GiB, and one byte.
    large_window_url = server.add_file(
        "wide", bytes([0x28, 0xB5, 0x2F, 0xFD, 0, 21 << 3, 9, 0, 0, 1])
    )
    cases = [
        ({"source": server.get_url("11")}, "redirects more than 10 times"),
        (
            {"source": image_url, "checksum": serve_infinite_stream("sums", b"#" * MIB)},
            "at most 16 MiB",
        ),
        (
            {"source": serve_infinite_stream("packed", compressed_zeros), "size": "64MiB"},
            "more than 64MiB",
        ),
        ({"source": serve_infinite_stream("plain", b"a" * MIB), "size": "8MiB"}, "more than 8MiB"),
        ({"source": large_window_url}, "over 128 MiB of memory"),
    ]
    for inputs, expected_error in cases:
        with pytest.raises(RequestRejectedError, match=expected_error):
            plugin.create_resource("Volume", inputs)
    assert hypervisor.list_objects() == INITIAL_OBJECTS
