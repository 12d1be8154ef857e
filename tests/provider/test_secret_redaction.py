"""Secret inputs never leak into state, diffs, logs, errors, files or child processes."""

import json
import re
from pathlib import Path

from lab import samples
from lab.messages import REQUEST_SPAN
from lab.plugin import Plugin, RequestRejectedError
from lab.programs import (
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_resource_states,
    import_resources,
    mark_secret,
    set_properties,
)
from lab.samples import SECRET_MARKER, iterate_leaves, map_leaves
from lab.stack import strip_ciphertext

APPLY_FLAGS = ("--yes", "--skip-preview")
VERBOSE_FLAGS = ("--diff", "--debug", "--logflow", "-v=9")
# Pulumi never encrypts ids, so the samples use `hush-id` in names that become part of an id.
# The samples' MAC addresses are outside `52:54:00`, so that no generated one can match.
LEAK_PATTERN = re.compile(
    rf"{SECRET_MARKER}(?!-id)|10\.77\.\d+\.\d|02:00:00:77:00|0000:77:10", re.IGNORECASE
)


def assert_hidden(text):
    assert not [
        line[:500] for line in strip_ciphertext(text).splitlines() if LEAK_PATTERN.search(line)
    ]


def assert_hidden_in_log(output):
    assert REQUEST_SPAN in output
    assert_hidden(output)


def assert_hidden_in_command(stack, *arguments):
    """With `--diff`, Pulumi prints the log to standard error."""
    assert_hidden_in_log(stack.start_command(*arguments).wait_for_output(include_stderr=True))


def extract_words(text):
    """Returns the words of `text`. A hyphenated name, an IP address or a MAC is one word."""
    return set(re.findall(r"\w+(?:[.:-]\w+)*", text))


def assert_hidden_in_state(stack):
    resources = stack.export_state()["resources"]
    assert_hidden(json.dumps(resources, indent=1))
    for resource in resources:
        for leaf_path, value in iterate_leaves(
            {section: resource.get(section) for section in ("inputs", "outputs")}
        ):
            assert SECRET_MARKER not in strip_ciphertext(str(value)), (resource["urn"], leaf_path)


def declare_secret_samples(hypervisor, server):
    """Declares every sample, with each leaf value marked as secret individually."""
    return {
        f"{kind}{index}": declare_resource(
            kind, **map_leaves(inputs, lambda _, value: mark_secret(value))
        )
        for kind, kind_samples in samples.create_sample_inputs(hypervisor, server).items()
        for index, inputs in enumerate(kind_samples)
    }


def test_leak_pattern_matches_marked_samples_and_no_random_value(hypervisor, server):
    values = [
        str(value) for _, value in iterate_leaves(samples.create_sample_inputs(hypervisor, server))
    ]
    is_marked = re.compile(rf"{SECRET_MARKER}(?!-id)|^10\.77\.|:77:").search
    marked = [value for value in values if is_marked(value)]
    assert {"02:00:00:77:00:03", "0000:77:10.0", "10.77.1.4", "hush-title"} <= set(marked)
    assert [value for value in marked if not LEAK_PATTERN.search(value)] == []
    assert_hidden('52:54:00:77:00:03 after 10.77.\n"ciphertext": "v1:AAHushAA:AAhushA="')


def test_secret_inputs_are_redacted_throughout_lifecycle(stack, hypervisor, server):
    log_directory = stack.project.parent / "logs"
    log_directory.mkdir()
    stack.env["TMPDIR"] = str(log_directory)
    program = declare_secret_samples(hypervisor, server)
    stack.write_program(program)
    assert_hidden_in_command(stack, "preview", *VERBOSE_FLAGS)
    assert_hidden_in_command(stack, "up", *APPLY_FLAGS, *VERBOSE_FLAGS)
    assert_hidden_in_state(stack)

    domain_xml = hypervisor.run_virsh("dumpxml", "hush-machine", "--security-info")
    # Drift of a disk's file is not reverted, so `hush-file` is left unchanged.
    hypervisor.define_object("domain", re.sub("hush-(?!machine|file)", "hush-drifted-", domain_xml))
    assert_hidden_in_command(stack, "refresh", *APPLY_FLAGS, "--diff", "--debug")
    assert_hidden_in_state(stack)
    assert_hidden_in_command(stack, "up", *APPLY_FLAGS, *VERBOSE_FLAGS)
    assert hypervisor.get_xml("domain", "hush-machine").findtext("title") == "hush-title"
    stack.assert_clean()
    assert_hidden_in_state(stack)
    assert_hidden_in_command(stack, "destroy", *APPLY_FLAGS, "--diff", "--debug")

    # The content of Pulumi's log files is outside the provider's control. The provider has no file.
    log_writers = {
        file.name.partition(".")[0] for file in log_directory.iterdir() if file.is_file()
    }
    assert "pulumi-language-yaml" in log_writers
    assert not any("libvirt" in log_writer for log_writer in log_writers)


def test_operation_errors_redact_secrets(stack, hypervisor, server):
    program = declare_secret_samples(hypervisor, server)
    # None of these can start, since the objects that they reference do not exist.
    failing_names = ["Domain0", "Domain1", "Network2", "Pool1", "Pool2", "Pool3", "Pool4"]
    program = {name: program[name] for name in failing_names}
    for resource in program.values():
        set_properties(resource, running=True)
    hypervisor.run_virsh("vol-create-as", "default", "it's hush", "1M")
    missing_url = server.get_url("hush/Hush é?hush-key")
    program |= {
        "taken": declare_resource("Volume", name=mark_secret("it's hush"), size="1MiB"),
        "url": declare_resource("Volume", source=mark_secret(missing_url)),
        "sums": declare_resource(
            "Volume", source=mark_secret(missing_url), checksum=server.checksum_file_url
        ),
        "on-host": declare_resource("Volume", source=mark_secret(missing_url), download="host"),
        "file": declare_resource("Volume", source=mark_secret(" ./hush ")),
        "clone": declare_resource("Volume", cloneFrom=mark_secret("default/hush")),
        "fragment": declare_stopped_domain(
            extraXml=mark_secret("<domain><on_crash>hush</on_crash></domain>")
        ),
        "started": declare_stopped_domain(
            running=True, extraXml=mark_secret("<domain><os><kernel>/hush</kernel></os></domain>")
        ),
        "path": declare_stopped_domain(running=True, kernel=mark_secret("/boot//hush&,/")),
        "socket": declare_stopped_domain(host=mark_secret(hypervisor.uri + "-hush")),
        "login": declare_stopped_domain(
            host=hypervisor.uri.replace("///", "//me:hush@localhost/") + "-absent"
        ),
    }
    errors = deploy_program(stack, program, "--continue-on-error", "--debug", fails=True)
    for name in program:
        assert re.search(rf"\({name}\):\n(.+\n)*?\s+error: ", errors), (name, errors)
    assert_hidden_in_log(errors)
    assert_hidden_in_state(stack)


def test_validation_errors_redact_secrets(hypervisor, server, tmp_path):
    rejections = []
    with Plugin(tmp_path, hypervisor.uri) as plugin:
        for kind, kind_samples in samples.create_sample_inputs(hypervisor, server).items():
            for inputs in kind_samples:
                for template in "{}\n\0", "<hush>{}", "hush {}", "10.77.9.9", "10.77.1.9/24":
                    for leaf_path, value in iterate_leaves(inputs):
                        secret_text = template.format(value)
                        changes = {leaf_path: Plugin.wrap_secret(secret_text)}
                        try:
                            plugin.check_inputs(kind, map_leaves(inputs, changes.get))
                        except RequestRejectedError as error:
                            rejections.append((leaf_path[0], secret_text, error))
    assert len(rejections) > 500
    for input_name, secret_text, error in rejections:
        # An error may quote non-secret sample values, so only words of `secret_text` are checked.
        assert_hidden("\n".join(extract_words(secret_text) & extract_words(str(error))))
        assert not re.search(r"<hush|hush |10\.77\.[19]\.9", str(error))
        assert input_name not in error.failed_properties


def test_credentials_are_implicitly_secret(stack, hypervisor, server):
    def add_credentials(url):
        return url.replace("//", "//me:hush-word@", 1)

    stack.write_program(
        {
            "image": declare_resource(
                "Volume",
                source=add_credentials(server.add_ranged_file("image", b"data" * 128))
                + "?key=hush-key",
                checksum=add_credentials(server.checksum_file_url),
                headers={"X-Token": "hush-token"},
            ),
            "vm": declare_stopped_domain(
                kernel="/kernel",
                cmdline=f"inst.ks={add_credentials(server.get_url('answers'))}",
                extraXml="<domain><devices><graphics type='vnc' passwd='hush'/></devices></domain>",
            ),
        }
    )
    assert_hidden_in_command(stack, "up", *APPLY_FLAGS, "--diff", "--debug")
    assert_hidden_in_state(stack)
    cached_files = [file for file in Path(stack.env["XDG_CACHE_HOME"]).rglob("*") if file.is_file()]
    assert cached_files
    assert_hidden("\n".join(f"{file.name} {file.read_bytes()}" for file in cached_files))
    stack.assert_clean()

    for source in "ftp://me:hush@localhost/image", "http://me:hush/word@localhost/image":
        assert_hidden(
            deploy_program(stack, {"bad": declare_resource("Volume", source=source)}, fails=True)
        )
    assert_hidden(
        deploy_program(
            stack, {"bad": declare_stopped_domain(host="me:hush#word@localhost")}, fails=True
        )
    )


def test_ssh_receives_no_secret_in_arguments_or_environment(client, tmp_path):
    stack, mock_ssh = client.stack, tmp_path / "bin/ssh"
    mock_ssh.parent.mkdir()
    mock_ssh.write_text(f'#!/bin/sh\n{{ echo "$@"; env; }} >>{tmp_path}/seen\nexit 1\n')
    mock_ssh.chmod(0o755)
    stack.env |= {
        "PATH": f"{mock_ssh.parent}:{stack.env['PATH']}",
        "PULUMI_ACCESS_TOKEN": "hush-token",
    }
    stack.set_config("libvirt:cacheDir", "/hush-directory", secret=True)
    stack.set_config("libvirt:uri", "ops:hush-word@kvm")
    seed = declare_resource("CloudInitDisk", userData="hush-data")
    assert_hidden_in_log(deploy_program(stack, {"seed": seed}, "--diff", "--debug", fails=True))
    ssh_invocation = (tmp_path / "seen").read_text()
    assert "-l ops" in ssh_invocation
    assert "PASSPHRASE" not in ssh_invocation
    assert "VAULT_SERVER_TOKEN" not in ssh_invocation
    assert_hidden(ssh_invocation)
    assert_hidden_in_state(stack)


def test_network_outputs_keep_foreign_entries_secret(stack):
    network_reference = {"networkId": "${net.id}"}
    address = {"addresses": [mark_secret("10.99.0.72")], "hostname": mark_secret("hush-guest")}
    program = {
        "net": declare_resource("Network", name="net", mode="isolated", addresses=["10.99.0.0/24"]),
        "fixed": declare_resource(
            "DhcpReservation",
            **network_reference,
            mac="52:54:00:00:00:01",
            ip=mark_secret("10.99.0.71"),
        ),
        "name": declare_resource(
            "DnsRecord", **network_reference, ip=mark_secret("10.99.0.73"), hostnames=["a"]
        ),
        "service": declare_resource(
            "DnsRecord",
            **network_reference,
            service="b",
            protocol="tcp",
            target=mark_secret(SECRET_MARKER),
        ),
        "vm": declare_stopped_domain(networkInterfaces=[network_reference | address]),
    }
    deploy_program(stack, program)
    conflicting_reservation = declare_resource(
        "DhcpReservation", **network_reference, mac="52:54:00:00:00:02", ip="10.99.0.9"
    )
    set_properties(conflicting_reservation, hostname=mark_secret("hush-guest"))
    output = stack.run_refresh("--diff") + deploy_program(
        stack, program | {"rival": conflicting_reservation}, fails=True
    )
    assert "has another owner" in output
    set_properties(program["net"], autostart=False)
    output += deploy_program(stack, program, "--diff")
    stack.assert_clean()
    assert not re.search(rf"{SECRET_MARKER}|10\.99\.0\.7", output + stack.export_plaintext())
    assert "10.99.0.71" in json.dumps(
        get_resource_states(stack, "--show-secrets")["net"]["outputs"]["dhcp"]
    )


def test_import_omits_secrets_from_code_and_keeps_them_in_objects(stack, hypervisor, tmp_path):
    config = '{"ignition": {"version": "3.3.0"}, "a": "hush"}'
    inputs_by_kind = {
        "CloudInitDisk": {"userData": "# hush", "networkConfig": "# hush"},
        "Ignition": {"content": config},
        "Combustion": {"content": "# hush"},
        "Domain": {"graphics": {"password": "hush"}, "running": False}
        | {"kernel": "/kernel", "cmdline": "ks=http://me:hush@localhost/"},
    }
    program = {}
    with Plugin(tmp_path, hypervisor.uri) as plugin:
        for kind, inputs in inputs_by_kind.items():
            created_state = plugin.create_resource(kind, inputs | {"name": kind})
            program |= import_resources(stack, kind, {kind.lower(): created_state["id"]})
    assert_hidden(json.dumps(program))
    assert_hidden_in_state(stack)

    set_properties(program["cloudinitdisk"], metaData="instance-id: new")
    set_properties(program["domain"], title="new")
    deploy_program(stack, program)
    decrypted_states = get_resource_states(stack, "--show-secrets")
    assert {
        name: json.dumps(state["outputs"]).count(SECRET_MARKER)
        for name, state in decrypted_states.items()
    } == {
        "cloudinitdisk": 2,
        "ignition": 1,
        "combustion": 1,
        "domain": 2,
    }
    stack.assert_clean()
