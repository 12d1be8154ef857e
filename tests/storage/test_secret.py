"""The lifecycle of a Secret, and storage authentication that uses one."""

import base64
import json
from uuid import uuid4

from lab import PlannedStep
from lab.programs import (
    declare_resource,
    define_domain,
    deploy_program,
    get_import_error,
    get_resource_states,
    import_resources,
    run_suggested_import,
    set_properties,
)
from lab.storage import LOOPBACK, serve_iscsi

TARGET_IQN = "iqn.2021-10.test.lab:store"


def declare_secret(usage_type, name, value):
    return declare_resource("Secret", usage={"type": usage_type, "name": name}, value=value)


def read_secret_value(hypervisor, uuid):
    """Returns the value of the secret `uuid` from libvirt's file."""
    return base64.b64decode(hypervisor.get_path(f"/etc/libvirt/secrets/{uuid}.base64").read_text())


def create_unmanaged_secret(hypervisor, tmp_path, usage):
    uuid = str(uuid4())
    (tmp_path / "secret.xml").write_text(f"<secret><uuid>{uuid}</uuid>{usage}</secret>")
    hypervisor.run_virsh("secret-define", tmp_path / "secret.xml")
    hypervisor.run_virsh("secret-set-value", uuid, base64.b64encode(b"hush-theirs").decode())
    return uuid


def test_secret_lifecycle_never_prints_value(stack, hypervisor):
    key = base64.b64encode(b"\xff\0hush-key").decode()
    program = {
        "chap": declare_secret("iscsi", "chap", "hush-one"),
        "ceph": declare_secret("ceph", "ceph", key),
        "any": declare_resource("Secret", value="hush-any"),
    }
    output = deploy_program(stack, program, "--diff")
    initial_ids = {name: state["id"] for name, state in get_resource_states(stack).items()}
    assert read_secret_value(hypervisor, initial_ids["ceph"]) == b"\xff\0hush-key"
    assert "is private" in hypervisor.run_virsh("secret-get-value", initial_ids["chap"], fails=True)

    error_output = deploy_program(
        stack, program | {"bad": declare_secret("ceph", "bad", "hush!")}, fails=True
    )
    assert "must be a Ceph key in base64" in error_output
    assert "is required" in deploy_program(
        stack, program | {"bad": declare_resource("Secret")}, fails=True
    )

    set_properties(program["chap"], value="hush-two")
    set_properties(program["ceph"], usage={"type": "ceph", "name": "other"})
    hypervisor.run_virsh("secret-undefine", initial_ids["any"])
    stack.write_program(program)
    output += stack.run_up("--refresh", "--diff") + stack.export_plaintext()
    current_ids = {name: state["id"] for name, state in get_resource_states(stack).items()}
    assert [name for name in initial_ids if initial_ids[name] == current_ids[name]] == ["chap"]
    assert [read_secret_value(hypervisor, current_ids[name]) for name in ("chap", "any")] == [
        b"hush-two",
        b"hush-any",
    ]
    assert "hush" not in output + error_output
    assert key not in output
    stack.assert_clean()

    auth_xml = "<auth username='lab'><secret type='iscsi' usage='chap'/></auth>"
    host_xml = f"<host name='{LOOPBACK}'/>"
    source = f"<source protocol='iscsi' name='{TARGET_IQN}/1'>{host_xml}{auth_xml}</source>"
    define_domain(hypervisor, "user", f"<disk type='network'>{source}<target dev='vda'/></disk>")
    assert "in use by the guest `user`" in stack.run_destroy(fails=True)
    hypervisor.run_virsh("undefine", "user")
    stack.run_destroy()
    assert hypervisor.run_virsh("secret-list") == ""


def test_import_omits_secret_value(stack, hypervisor, tmp_path):
    usage = "<usage type='iscsi'><target>{}</target></usage>"
    uuids = {
        name: create_unmanaged_secret(hypervisor, tmp_path, usage.format(name)) for name in "abc"
    }
    assert "its usage as `type/name`" in get_import_error(stack, "Secret", "iscsi/absent")
    program = import_resources(stack, "Secret", {"a": uuids["a"], "b": "iscsi/b"})
    assert program["b"]["properties"] == {"usage": {"type": "iscsi", "name": "b"}}
    assert "hush" not in json.dumps(stack.export_state("--show-secrets"))

    program["c"] = declare_secret("iscsi", "c", "hush-ours")
    run_suggested_import(stack, deploy_program(stack, program, fails=True))
    stack.run_up()
    assert [read_secret_value(hypervisor, uuids[name]) for name in "bc"] == [
        b"hush-theirs",
        b"hush-ours",
    ]

    # libvirt returns the value of a non-private secret, so a refresh detects its drift.
    hypervisor.run_virsh("secret-set-value", uuids["c"], base64.b64encode(b"hush-drift").decode())
    assert "hush" not in stack.run_up("--refresh", "--diff")
    assert read_secret_value(hypervisor, uuids["c"]) == b"hush-ours"
    stack.assert_clean()


def test_pool_credentials_are_updated_in_place(stack, hypervisor):
    hypervisor.run_command("truncate", "--size=1M", "/run/unit")
    serve_iscsi(hypervisor, TARGET_IQN, "/run/unit", chap={"one": "hush-one", "two": "hush-two"})
    auth = {"username": "one", "secretId": "${one.id}"}
    source = {
        "hosts": [{"name": LOOPBACK}],
        "devices": [TARGET_IQN],
        "initiator": f"{TARGET_IQN}-user",
    }
    program = {
        "one": declare_secret("iscsi", "one", "hush-one"),
        "two": declare_secret("iscsi", "two", "hush-two"),
        "san": declare_resource(
            "Pool", name="san", type="iscsi-direct", source=source | {"auth": auth}
        ),
    }
    deploy_program(stack, program)

    auth["username"] = "two"
    assert "runs with its earlier definition again" in deploy_program(stack, program, fails=True)
    assert "unit:0:0:1" in hypervisor.run_virsh("vol-list", "san")
    auth["secretId"] = "${two.id}"
    stack.write_program(program)
    changes = {"source.auth.username": "update", "source.auth.secretId": "update"}
    assert stack.get_planned_steps() == {"san": PlannedStep("update", changes)}
    stack.run_up()
    assert (
        hypervisor.get_xml("pool", "san", inactive=False).find("source/auth").get("username")
        == "two"
    )

    auth["secretId"] = get_resource_states(stack)["two"]["id"]
    remaining_resources = {name: program[name] for name in ("one", "san")}
    assert "in use by the pool `san`" in deploy_program(stack, remaining_resources, fails=True)
    stack.write_program(program)
    stack.assert_clean()
