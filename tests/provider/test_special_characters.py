"""Special characters in any input are escaped, or rejected with an error that names the cause."""

import hashlib
import json
import re
import shlex
from collections import defaultdict
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from lab import CommandError, samples
from lab.plugin import Plugin, RequestRejectedError
from lab.programs import (
    DEFAULT_POOL_PATH,
    add_bom_and_crlf,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    set_properties,
)
from lab.project import PROJECT_ROOT
from lab.samples import (
    SECRET_MARKER,
    find_free_text_paths,
    format_schema_path,
    iterate_leaves,
    map_leaves,
)

SCHEMA = samples.load_schema()
RESOURCES = {
    token.rpartition(":")[2]: resource_schema
    for token, resource_schema in SCHEMA["resources"].items()
}
XML_CHARACTERS = ("<b/>", "&amp;&", "'", '"')
OPTION_CHARACTERS = (",odd=on", "\\", "#;%s", "$(odd)`odd`")
WHITESPACE_AND_UNICODE = ("  ", "é名🙂\u202e\u2028", "\nport=1", "\t")
PATH_TRAVERSALS = ("/../odd",)
INFIXES = [*XML_CHARACTERS, *OPTION_CHARACTERS, *WHITESPACE_AND_UNICODE, *PATH_TRAVERSALS]
CONTROL_CHARACTERS = ["\0", "\x01", "\x1b", "\r", "\x85", "\uffff"]
AFFIX_TEMPLATES = [" {}", "{} ", "{}\n", "-{}", "../{}", "\ufeff{}"]
ADDRESSING_TAGS = ("address", "controller")
REFERENCE_INPUT_PATTERN = "(Id|^host|^pool|networkName|cloneFrom|^source|checksum|arch|machine)$"
VALUE_MISMATCH_ERROR = "stored a different value"
# The XML parser's errors, each with a document that causes it.
XML_PARSE_ERRORS = {"malformed XML": "<domain></other>", "XML has": "<domain/><domain/>"}
LIBVIRT_ERROR_PATTERNS = (r"_definition\)", "cause is unknown")
UNSPECIFIC_ERROR_PATTERN = "|".join(
    [VALUE_MISMATCH_ERROR, *XML_PARSE_ERRORS, *LIBVIRT_ERROR_PATTERNS]
)


def insert_infix(text, infix):
    return (
        text.replace(SECRET_MARKER, SECRET_MARKER + infix, 1)
        if SECRET_MARKER in text
        else text + infix
    )


def generate_variants(text):
    with_infixes = [insert_infix(text, infix) for infix in INFIXES + CONTROL_CHARACTERS]
    return [*with_infixes, *(template.format(text) for template in AFFIX_TEMPLATES), "", " "]


def apply_changes(inputs, changes):
    return map_leaves(inputs, changes.get)


def capture_error(plugin_method, *arguments):
    try:
        plugin_method(*arguments)
    except RequestRejectedError as error:
        return str(error)
    return None


@pytest.fixture
def plugin(hypervisor, tmp_path):
    with Plugin(tmp_path, hypervisor.uri) as plugin:
        yield plugin


def describe_structure(hypervisor, kind, state):
    """Returns the structure of the XML and dnsmasq configuration, and checks QEMU's options."""

    def list_xml_paths(element, parent_path=""):
        element_path = f"{parent_path}/{element.tag}"
        descendant_paths = (
            name
            for child in element
            if child.tag not in ADDRESSING_TAGS
            for name in list_xml_paths(child, element_path)
        )
        return [
            element_path,
            *(f"{element_path}@{name}" for name in element.attrib),
            *descendant_paths,
        ]

    structure = {"files": len(list(hypervisor.get_path(DEFAULT_POOL_PATH).iterdir()))}
    if kind in ("Domain", "Network", "Pool"):
        structure["xml"] = sorted(list_xml_paths(hypervisor.get_xml(kind.lower(), state["id"])))
    if "path" in state["outputs"] and kind != "Pool":
        assert state["outputs"]["path"] == f"{DEFAULT_POOL_PATH}/{state['inputs']['name']}"
        assert hypervisor.get_path(state["outputs"]["path"]).is_file()
    if "dnsmasqOptions" in state["inputs"]:
        file = hypervisor.get_path(f"/var/lib/libvirt/dnsmasq/{state['inputs']['name']}.conf")
        structure["dnsmasq"] = [line.partition("=")[0] for line in file.read_text().split("\n")[5:]]
    if "kernel" in state["inputs"]:
        try:
            line = shlex.split(
                hypervisor.run_virsh("domxml-to-native qemu-argv --domain " + state["id"])
            )
        except CommandError as error:
            # libvirt resolves CPU models and features only here, so the domain would not start.
            if re.search("CPU (model|feature)", error.output):
                return structure
            raise
        for option, value in pairwise(line):
            if option.startswith("-") and option not in ("-kernel", "-initrd", "-append"):
                keys = json.loads(value) if value[0] == "{" else value.replace(",,", "").split(",")
                assert not any(key.startswith("odd") for key in keys), (option, value)
    return structure


def test_unspecific_error_pattern_matches_provider_messages(tmp_path):
    with Plugin(tmp_path, f"qemu+unix:///system?socket={tmp_path}/absent") as plugin:
        for expected_error, xml in XML_PARSE_ERRORS.items():
            assert expected_error in capture_error(plugin.check_inputs, "Domain", {"extraXml": xml})
    # No known input triggers this error, so its text is checked against the source.
    source_files = [
        *PROJECT_ROOT.glob("provider/src/**/*.rs"),
        *PROJECT_ROOT.glob("crates/**/*.rs"),
    ]
    assert any(VALUE_MISMATCH_ERROR in file.read_text() for file in source_files)


@pytest.mark.parametrize("kind", RESOURCES)
@pytest.mark.slow
def test_special_characters_in_every_string_input_are_escaped_or_rejected(
    kind, plugin, hypervisor, server
):
    untested_paths = find_free_text_paths(RESOURCES[kind]["inputProperties"])
    all_samples, failures = samples.create_sample_inputs(hypervisor, server)[kind], []
    before = hypervisor.list_objects()

    def create_and_describe(inputs):
        state = plugin.create_resource(kind, inputs)
        try:
            assert plugin.read_resource(state) == state["inputs"]
            assert plugin.get_changed_paths(state, state["inputs"]) == []
            return describe_structure(hypervisor, kind, state)
        except RequestRejectedError as error:
            raise AssertionError(f"`Read` or `Diff` failed after `Create`: {error}") from error
        finally:
            assert capture_error(plugin.delete_resource, state) is None

    def bisect_changes(sample, expected_structure, changes):
        """Applies all `changes` in one create, and bisects them if it fails."""
        try:
            assert create_and_describe(apply_changes(sample, changes)) == expected_structure
            return
        except RequestRejectedError as error:
            failure = str(error) if re.search(UNSPECIFIC_ERROR_PATTERN, str(error)) else None
        except (AssertionError, CommandError, ElementTree.ParseError) as error:
            failure = str(error)
        items = list(changes.items())
        if midpoint := len(items) // 2:
            bisect_changes(sample, expected_structure, dict(items[:midpoint]))
            bisect_changes(sample, expected_structure, dict(items[midpoint:]))
        elif failure:
            failures.append((changes, failure))

    for sample in all_samples:
        expected_structure, batches = create_and_describe(sample), defaultdict(dict)
        for leaf_path, text in iterate_leaves(sample):
            if format_schema_path(leaf_path) not in untested_paths:
                continue
            untested_paths.remove(format_schema_path(leaf_path))
            accepted = {}
            for index, variant in enumerate(generate_variants(text)):
                if reason := capture_error(
                    plugin.check_inputs, kind, apply_changes(sample, {leaf_path: variant})
                ):
                    assert leaf_path[0] in reason, (leaf_path, variant, reason)
                else:
                    accepted[index] = variant
            # Batched by group, since libvirt's rejection of one infix masks the others' effects.
            for group in XML_CHARACTERS, OPTION_CHARACTERS, WHITESPACE_AND_UNICODE, PATH_TRAVERSALS:
                accepted_infixes = [
                    variant for variant in group if accepted.pop(INFIXES.index(variant), None)
                ]
                combined_change = {leaf_path: insert_infix(text, "".join(accepted_infixes))}
                if accepted_infixes and not capture_error(
                    plugin.check_inputs, kind, apply_changes(sample, combined_change)
                ):
                    batches[group] |= combined_change
                else:
                    accepted |= {
                        INFIXES.index(variant): insert_infix(text, variant)
                        for variant in accepted_infixes
                    }
            for index, variant in accepted.items():
                batches[index][leaf_path] = variant
        for changes in batches.values():
            # Reference inputs always fail, so they run separately to avoid bisecting the batch.
            for leaf_path in [
                leaf_path
                for leaf_path in changes
                if re.search(REFERENCE_INPUT_PATTERN, format_schema_path(leaf_path))
            ]:
                bisect_changes(sample, expected_structure, {leaf_path: changes.pop(leaf_path)})
            bisect_changes(sample, expected_structure, changes)

    assert not failures, "\n".join(map(repr, failures))
    assert not untested_paths, "set these in a sample of tests/lab/samples.py"
    assert hypervisor.list_objects() == before


def test_special_characters_in_arguments_and_config_match_nothing_or_are_rejected(
    plugin, hypervisor, server
):
    samples.create_sample_inputs(hypervisor, server)
    names = {"getPool": "default", "getVolume": "base"}
    for token, function in SCHEMA["functions"].items():
        name = token.rpartition(":")[2]
        object_name = names.get(name, "theirs")
        valid_values = {"host": hypervisor.uri, "pool": "default", "mac": "52:54:00:00:00:01"}
        name_arguments = ("name", "id", "networkId", "networkName", "domainId")
        valid_values |= dict.fromkeys(name_arguments, object_name)
        arguments = find_free_text_paths(function["inputs"]["properties"])
        for argument in arguments:
            required_arguments = {
                key: object_name for key in ("name", "networkName", "domainId") if key in arguments
            }
            other_arguments = required_arguments if argument in ("host", "mac") else {}
            expected_result = plugin.invoke_function(
                name, other_arguments | {argument: valid_values[argument]}
            )
            for variant in generate_variants(valid_values[argument]):
                try:
                    result = plugin.invoke_function(name, other_arguments | {argument: variant})
                except RequestRejectedError as error:
                    reason = str(error)
                else:
                    reason = ""
                    assert variant.strip() == valid_values[argument] or argument == "host", (
                        name,
                        variant,
                    )
                    assert result.keys() == expected_result.keys()
                assert not re.search(UNSPECIFIC_ERROR_PATTERN, reason), (name, variant, reason)

    settings = {"uri": "ops@hush", "connectTimeout": "9s", "cacheDir": "/hush", "cacheSize": "1G"}
    for setting in find_free_text_paths(SCHEMA["provider"]["inputProperties"]):
        for variant in generate_variants(settings[setting]):
            reason = capture_error(plugin.check_config, {setting: variant})
            is_text = setting == "cacheDir" or variant.strip() == settings[setting]
            assert setting in reason if reason else is_text, (setting, variant)


def test_special_characters_reach_running_domain_unchanged(stack, hypervisor, server, tmp_path):
    special_text = "a, b=<c> & 'd' \"é名\" $(e)"
    names = [special_text, "../up", "-rf", ".", "名" * 100, "new\nline"]
    inputs_by_kind = {
        "Volume": {"size": "1MiB"},
        "CloudInitDisk": {},
        "Ignition": {"content": '{"ignition": {"version": "3.3.0"}}'},
        "Pool": {"type": "logical", "running": False},
        "Network": {"mode": "isolated"},
        "Domain": {"memory": "64MiB", "running": False},
    }
    program = {
        f"{kind}{index}": declare_resource(kind, **inputs) | {"name": name}
        for kind, inputs in inputs_by_kind.items()
        for index, name in enumerate(names)
    }
    directory = f"/var/lib/libvirt/{special_text}"
    program |= {
        "pool": declare_resource("Pool", name=special_text, path=directory),
        "disk": declare_resource(
            "Volume", name=special_text, pool="${pool.id}", source=server.image_url
        ),
        "top": declare_resource(
            "Volume", name=f"{special_text}2", pool="${pool.id}", baseVolumeId="${disk.id}"
        ),
        "vm": declare_stopped_domain(
            name=special_text,
            running=True,
            shutdownTimeout="0s",
            disks=[{"volumeId": "${top.id}"}],
            consoles=[{"logFile": "${pool.path}.log"}],
            filesystems=[{"target": "a,b=<c>", "source": "${pool.path}"}],
            smbios={"serial": special_text, "oemStrings": [special_text]},
        ),
    }
    stack.set_config("libvirt:cacheDir", str(tmp_path / special_text))
    deploy_program(stack, program)
    assert (tmp_path / special_text).is_dir()
    live = hypervisor.get_xml("domain", special_text, inactive=False)
    assert live.find("devices/disk/source").get("file") == f"{directory}/{special_text}2"
    assert [entry.text for entry in live.findall("sysinfo/*/entry")] == [special_text, special_text]
    assert hypervisor.get_path(f"{directory}.log").exists()
    generated = [file.name for file in hypervisor.get_path(DEFAULT_POOL_PATH).iterdir()]
    assert len(generated) == 3 * len(names)
    assert all(re.fullmatch(r"\w[\w.-]*", name) for name in generated), generated
    stack.assert_clean()


def test_bom_and_crlf_are_normalized_and_utf16_inputs_are_rejected(stack, hypervisor, server):
    image = b"data" * 128
    checksum_file = f"# Sums\n{hashlib.sha256(image).hexdigest()}  image\n"
    extra_xml = "<domain>\n  <on_crash>restart</on_crash>\n</domain>\n"
    texts = {
        "seed": ("CloudInitDisk", "userData", "#cloud-config\nhostname: é\n"),
        "config": ("Ignition", "content", '{\n"ignition": {"version": "3.3.0"}\n}\n'),
        "script": ("Combustion", "content", "#!/bin/sh\ntrue\n"),
    }
    program = {
        name: declare_resource(kind, name=name, **{input_name: add_bom_and_crlf(text)})
        for name, (kind, input_name, text) in texts.items()
    }
    commented_xml = extra_xml.replace("restart", "<!-- was destroy -->restart")
    windows_xml = add_bom_and_crlf(
        f"<?xml version='1.0' encoding='UTF-8'?>\n<!-- Mine -->\n{commented_xml}"
    )
    program["vm"] = declare_stopped_domain(name="vm", extraXml=windows_xml)
    for encoding in "utf-8", "utf-16-le", "utf-16-be":
        checksum = server.add_file(encoding, add_bom_and_crlf(checksum_file).encode(encoding))
        program[encoding] = declare_resource(
            "Volume", source=server.add_file("image", image), checksum=checksum
        )
    deploy_program(stack, program)
    assert hypervisor.get_xml("domain", "vm").findtext("on_crash") == "restart"
    for name, (_, _, text) in texts.items():
        assert text.encode() in hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}").read_bytes()

    for name, (_, input_name, text) in texts.items():
        set_properties(program[name], **{input_name: text})
    set_properties(program["vm"], extraXml=extra_xml)
    stack.write_program(program)
    stack.assert_clean()

    utf16_resources = {
        name: declare_resource(kind, **{input_name: text.encode("utf-16").decode(errors="replace")})
        for name, (kind, input_name, text) in (
            texts | {"vm": ("Domain", "extraXml", extra_xml)}
        ).items()
    }
    for name, resource in utf16_resources.items():
        stack.write_program({f"wide-{name}": resource})
        assert "save it as UTF-8" in stack.run_preview(fails=True)


def test_extra_xml_may_repeat_an_input_but_not_contradict_it(plugin):
    disk = {"blockDevice": "/dev/a", "target": "vda", "cache": "none"}
    subnet = {"addresses": ["10.17.0.0/24"]}
    cases = [
        ("Domain", {"title": "a"}, "<title>{}</title>", "a", "b", "title"),
        ("Domain", {"memory": "1GiB"}, "<currentMemory>{}</currentMemory>", 2**20, 1, "memory"),
        ("Domain", {"firmware": "efi"}, "<os firmware='{}'/>", "efi", "bios", "firmware"),
        (
            "Domain",
            {"disks": [disk]},
            "<devices><disk><target dev='vda'/><driver cache='{}' io='native'/></disk></devices>",
            *("none", "unsafe", "disks[0].cache"),
        ),
        ("Network", subnet | {"mtu": 9000}, "<mtu size='{}'/>", 9000, 1400, "mtu"),
        ("Network", subnet | {"mode": "nat"}, "<forward mode='{}'/>", "nat", "route", "mode"),
        ("Network", subnet, "<ip address='10.17.0.1' prefix='{}'/>", 24, 16, "addresses[0]"),
        *(
            (
                kind,
                inputs | {"permissions": {"mode": "0700"}},
                "<target><permissions><mode>{}</mode></permissions></target>",
                *("700", "0777", "permissions.mode"),
            )
            for kind, inputs in [("Pool", {"path": "/a"}), ("Volume", {"size": "1MiB"})]
        ),
    ]
    for kind, inputs, xml, equal_value, conflicting_value, path in cases:
        root = f"<{kind.lower()}>{xml}</{kind.lower()}>"
        plugin.check_inputs(kind, inputs | {"extraXml": root.format(equal_value)})
        reason = capture_error(
            plugin.check_inputs, kind, inputs | {"extraXml": root.format(conflicting_value)}
        )
        assert (
            reason == f"{path}: is given another value by `extraXml`; remove it from one of the two"
        )

    # A disk's default target is assigned in `Create`, so `Check` cannot detect this conflict.
    extra_xml = f"<domain>{cases[3][2].format('unsafe')}</domain>"
    inputs = {"disks": [disk | {"target": None}], "extraXml": extra_xml, "running": False}
    assert "disks[0].cache: is given another value" in capture_error(
        plugin.create_resource, "Domain", inputs
    )
    assert plugin.invoke_function("listDomains", {})["domains"] == []
