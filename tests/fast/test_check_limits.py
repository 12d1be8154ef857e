"""Check rejects inputs above a limit, in bounded memory and without a hypervisor."""

import pytest

from lab.large_inputs import build_metadata_inputs, build_nested_xml, build_reservation_inputs
from lab.plugin import Plugin, RequestRejectedError
from lab.programs import MIB

KIB = 1024


@pytest.fixture
def plugin(tmp_path):
    uri = f"qemu+unix:///system?socket={tmp_path}/absent"
    with Plugin(tmp_path, uri, max_memory_bytes=512 * MIB) as plugin:
        yield plugin


def test_inputs_above_limit_are_rejected(plugin, tmp_path):
    nested_entities = "".join(f"<!ENTITY e{n + 1} '{f'&e{n};' * 10}'>" for n in range(12))
    (tmp_path / "own").write_text("text")
    entities = [f"<!ENTITY e0 'a'>{nested_entities}", f"<!ENTITY e12 SYSTEM '{tmp_path}/own'>"]
    attributes = " ".join(f"a{n}=''" for n in range(25_000))
    dns_hosts = [{"ip": f"10.17.0.{n}", "hostnames": ["a" * 60] * 1000} for n in range(2, 22)]
    cases = [
        ("Domain", build_metadata_inputs("a" * 256 * KIB), "larger than 256 KiB"),
        ("Domain", build_metadata_inputs("<b/>" * 60_000), "more than 1024 elements"),
        ("Domain", build_metadata_inputs(build_nested_xml(30)), "more than 32 levels"),
        ("Domain", build_metadata_inputs(build_nested_xml(35_000)), "more than 256 levels"),
        ("Domain", build_metadata_inputs(f"<b {attributes}/>"), "more than 64 attributes"),
        *(
            (
                "Domain",
                {"extraXml": f"<!DOCTYPE domain [{declaration}]><domain>&e12;</domain>"},
                "entity",
            )
            for declaration in entities
        ),
        ("Domain", {"title": "a" * (256 * KIB + 1)}, "longer than 256 KiB"),
        ("Domain", {"description": "a\n" * MIB}, "longer than 256 KiB"),
        ("Domain", {"name": "a" * 241}, "at most 240 bytes"),
        ("Network", build_reservation_inputs(4097), "at most 4096"),
        ("Domain", {"disks": [{"device": "cdrom"}] * 1025}, "at most 1024"),
        ("Network", {"dns": {"hosts": dns_hosts}}, "more than 1 MiB"),
        ("CloudInitDisk", {"userData": "a" * (16 * MIB + 1)}, "larger than 16 MiB"),
        ("Ignition", {"content": '{"a":' * 100_000}, "not valid JSON"),
    ]
    for resource_type, inputs, expected_error in cases:
        with pytest.raises(RequestRejectedError, match=expected_error):
            plugin.check_inputs(resource_type, inputs)
