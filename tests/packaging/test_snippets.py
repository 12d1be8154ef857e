"""The resources' examples in `provider/snippets`, which the reference and the SDKs show."""

import re

import pytest
import yaml

from lab import Stack
from lab.programs import get_resource_states, import_from_file
from lab.project import PROJECT_ROOT, require_artifact

SNIPPETS = {
    path.stem: path.read_text() for path in (PROJECT_ROOT / "provider/snippets").glob("*.yaml")
}
DEBIAN_IMAGE_BASE_URL = "https://cloud.debian.org/images/cloud/trixie/latest"


@pytest.mark.slow
def test_snippets_deploy_together_and_their_import_ids_resolve(stack, hypervisor, server, tmp_path):
    hypervisor.define_object(
        "network",
        """
        <network><name>default</name><forward/>
          <ip address='192.168.122.1' prefix='24'>
            <dhcp><range start='192.168.122.2' end='192.168.122.254'/></dhcp>
          </ip>
        </network>
        """,
    )
    hypervisor.run_virsh("net-start", "default")
    initial_objects = hypervisor.list_objects()
    program, imports = {"config": {}, "resources": {}, "outputs": {}}, []
    for kind, text in SNIPPETS.items():
        text = text.replace(
            f"{DEBIAN_IMAGE_BASE_URL}/debian-13-genericcloud-amd64.qcow2", server.image_url
        )
        text = text.replace(f"{DEBIAN_IMAGE_BASE_URL}/SHA512SUMS", server.checksum_file_url)
        assert "https://" not in text
        header, sections = yaml.safe_load_all(text)
        for section, entries in sections.items():
            assert not entries.keys() & program[section].keys()
            program[section] |= entries
        imports += [(kind, import_id) for import_id in header["importIds"]]
    program |= {"name": "lab", "runtime": "yaml"}
    (stack.project / "Pulumi.yaml").write_text(yaml.safe_dump(program))
    stack.set_config("password", "twelve-letters", secret=True)

    stack.run_pulumi("up", "--yes")
    report = hypervisor.get_guest_report(stack.get_outputs()["ip"])
    assert yaml.safe_load(report["cidata"]["meta-data"])["local-hostname"] == "web"
    stack.assert_clean()

    created_states = get_resource_states(stack).values()
    tokens = {state["type"].rpartition(":")[2]: state["type"] for state in created_states}
    other_stack = Stack(tmp_path / "other", hypervisor.uri)
    listing = [
        {"type": tokens[kind], "name": f"r{index}", "id": import_id}
        for index, (kind, import_id) in enumerate(imports)
    ]
    import_from_file(other_stack, {"resources": listing})
    imported_states = get_resource_states(other_stack).values()
    assert {state["type"] for state in imported_states} == set(tokens.values())
    assert {state["id"] for state in imported_states} <= {state["id"] for state in created_states}

    stack.run_destroy()
    assert hypervisor.list_objects() == initial_objects


@pytest.mark.parametrize(
    ("path_template", "expected_code", "other_language_code"),
    [
        ("nodejs/bin/{lower}.d.ts", "new libvirt.{kind}(", "libvirt.New"),
        ("python/pulumi_libvirt_native/{snake}.py", " = libvirt.{kind}(", "new libvirt."),
        ("go/libvirt/{lower}.go", "libvirt.New{kind}(ctx", "new libvirt."),
    ],
    ids=["typescript", "python", "go"],
)
def test_sdk_docs_contain_example_in_own_language_and_import_command(
    path_template, expected_code, other_language_code
):
    for kind in SNIPPETS:
        camel_name = kind[0].lower() + kind[1:]
        snake_name = re.sub("[A-Z]", r"_\g<0>", camel_name).lower()
        text = require_artifact(
            f"sdk/{path_template.format(lower=camel_name, snake=snake_name)}", "sdk"
        ).read_text()
        assert expected_code.format(kind=kind) in text
        assert f"pulumi import libvirt:index/{camel_name}:{kind} example " in text
        assert other_language_code not in text
        assert "{{%" not in text
