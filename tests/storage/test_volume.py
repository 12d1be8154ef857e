"""The lifecycle of a Volume."""

import bz2
import gzip
import hashlib
import json
import lzma
import re

from lab import PlannedStep, Stack, run_command
from lab.programs import (
    DEFAULT_POOL_PATH,
    GIB,
    MIB,
    declare_resource,
    define_domain,
    deploy_program,
    format_file_disk_xml,
    format_urn,
    get_import_error,
    get_resource_states,
    import_resources,
    run_suggested_import,
    set_properties,
)
from lab.volumes import declare_volume, get_format_and_size

# Has one hole in the middle and one at the end.
RAW_IMAGE = b"start" + bytes(MIB) + b"middle".ljust(MIB - 5, b"\0")


def write_pattern(hypervisor, name):
    hypervisor.run_command(
        "qemu-io", "-fqcow2", "-c", "write -P 7 0 64k", f"{DEFAULT_POOL_PATH}/{name}"
    )


def has_pattern(hypervisor, name):
    dump = hypervisor.run_command(
        "qemu-io", "-r", "-fqcow2", "-c", "read -v 0 4", f"{DEFAULT_POOL_PATH}/{name}"
    )
    return "07 07 07 07" in dump


def test_create_supports_every_content_source(stack, hypervisor, server, guest):
    (stack.project / "local.raw").write_bytes(RAW_IMAGE)
    compressed_images = {
        "gz": gzip.compress(RAW_IMAGE),
        "xz": lzma.compress(RAW_IMAGE),
        "bz2": bz2.compress(RAW_IMAGE),
    }
    digest = f"sha256:{hashlib.sha256(RAW_IMAGE).hexdigest()}"
    program = {
        "empty": declare_volume("empty", size="4 TiB"),
        "raw": declare_volume("raw", size="1.5m", format="raw"),
        "decimal": declare_volume("decimal", size="20 GB"),
        "local": declare_volume("local", source="local.raw", checksum=digest, size="3MiB"),
        "image": declare_volume(
            "image", source=server.image_url, checksum=server.checksum_file_url
        ),
        "larger": declare_volume("larger", source=server.image_url, size="40GiB"),
        "overlay": declare_volume("overlay", baseVolumeId="${image.id}"),
        "overRaw": declare_volume("overRaw", baseVolumeId="${local.id}", size="1GiB"),
    } | {
        extension: declare_volume(extension, source=server.add_file(f"disk.{extension}", content))
        for extension, content in compressed_images.items()
    }
    deploy_program(stack, program)

    outputs_by_name = {name: state["outputs"] for name, state in get_resource_states(stack).items()}
    image_size = json.loads(run_command("qemu-img", "info", "--output=json", guest.image))[
        "virtual-size"
    ]
    expected = {
        "empty": ("qcow2", 4096 * GIB),
        "raw": ("raw", 1.5 * MIB),
        "decimal": ("qcow2", 20 * 10**9),
        "local": ("raw", 3 * MIB),
        "image": ("qcow2", image_size),
        "larger": ("qcow2", 40 * GIB),
        "overlay": ("qcow2", image_size),
        "overRaw": ("qcow2", GIB),
    } | dict.fromkeys(compressed_images, ("raw", len(RAW_IMAGE)))
    assert {name: get_format_and_size(hypervisor, name) for name in program} == expected
    assert {
        name: (outputs["format"], outputs["capacityBytes"])
        for name, outputs in outputs_by_name.items()
    } == expected
    assert outputs_by_name["raw"]["path"] == f"{DEFAULT_POOL_PATH}/raw"
    for name in compressed_images:
        assert hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}").read_bytes() == RAW_IMAGE
    for name, original in [("larger", guest.image), ("overlay", guest.image), ("overRaw", "gz")]:
        hypervisor.run_command(
            "env", "-C", DEFAULT_POOL_PATH, "qemu-img", "compare", name, original
        )

    request_count = len(server.requests)
    (stack.project / "local.raw").unlink()
    stack.assert_clean()
    assert len(server.requests) == request_count
    stack.run_destroy()
    assert hypervisor.list_objects() == {"pool": ["default"]}


def test_failed_create_rolls_back_and_reports_cause(stack, hypervisor, server):
    def send_truncated_response(request):
        request.send_response(200)
        request.send_header("Content-Length", str(2 * len(RAW_IMAGE)))
        request.end_headers()
        request.wfile.write(RAW_IMAGE)

    image_with_backing_file = stack.project / "linked.qcow2"
    run_command(
        "qemu-img",
        "create",
        "-fqcow2",
        "-Fraw",
        "-u",
        "-b",
        "elsewhere",
        image_with_backing_file,
        "1M",
    )
    raw_url = server.add_file("disk.raw", RAW_IMAGE)
    failures = {
        "404 Not Found": {"source": server.get_url("absent")},
        "stopped after": {"source": server.add_handler("short", send_truncated_response)},
        "0" * 64: {"source": raw_url, "checksum": f"sha256:{'0' * 64}"},
        "cannot open absent.raw": {"source": "absent.raw"},
        "refers to another file": {"source": image_with_backing_file.name},
        "set it to 2MiB or more": {"source": raw_url, "size": "1MiB"},
        "pass a volume's `id`": {"baseVolumeId": f"{DEFAULT_POOL_PATH}/absent"},
        "has no pool `absent`": {"pool": "absent", "size": "1MiB"},
    }
    program = {
        f"v{index}": declare_volume(f"v{index}", **inputs)
        for index, inputs in enumerate(failures.values())
    }
    output = deploy_program(stack, program, "--continue-on-error", fails=True)
    assert [expected_error for expected_error in failures if expected_error not in output] == [], (
        output
    )
    assert hypervisor.list_objects() == {"pool": ["default"]}
    assert get_resource_states(stack) == {}

    deploy_program(stack, {"v1": declare_volume("v1", source=server.add_file("short", RAW_IMAGE))})
    assert hypervisor.get_path(f"{DEFAULT_POOL_PATH}/v1").read_bytes() == RAW_IMAGE


def test_missing_default_pool_can_be_declared(hypervisors, tmp_path):
    hypervisor = hypervisors(has_default_pool=False)
    stack = Stack(tmp_path, hypervisor.uri)
    program = {"disk": declare_volume("disk", size="1MiB")}
    assert 'declare a `Pool` with `name: "default"`' in deploy_program(stack, program, fails=True)

    program["pool"] = declare_resource("Pool", name="default", path=DEFAULT_POOL_PATH)
    set_properties(program["disk"], pool="${pool.name}")
    deploy_program(stack, program)
    assert hypervisor.list_objects()["volume"] == ["default/disk"]
    set_properties(program["disk"], pool="${pool.id}")
    stack.write_program(program)
    stack.assert_clean()


def test_resize_succeeds_and_destructive_changes_are_rejected(stack, hypervisor, server):
    hypervisor.run_virsh("pool-create-as other dir --target /var/lib/libvirt/other --build")
    deploy_program(stack, {"data": declare_volume("data", size="1GiB")})
    write_pattern(hypervisor, "data")

    stack.write_program({"data": declare_volume("data", size="2GiB")})
    assert stack.get_planned_steps() == {"data": PlannedStep("update", {"size": "update"})}
    stack.run_up()
    assert get_format_and_size(hypervisor, "data") == ("qcow2", 2 * GIB)

    replacing_inputs = {"pool": "other", "format": "raw", "source": server.image_url}
    stack.write_program(
        {
            "data": declare_volume(
                "new", size="1GiB", checksum=server.checksum_file_url, **replacing_inputs
            )
        }
    )
    error_output = stack.run_preview(fails=True)
    assert "cannot shrink without losing data, and this one has 2GiB" in error_output
    for name in ("name", "checksum", *replacing_inputs):
        assert re.search(rf"property {name} .*would recreate the volume", error_output), (
            error_output
        )
    assert f"pulumi up --replace {format_urn('Volume', 'data')}" in error_output

    # In a preview, an unknown input is treated as changed.
    base = declare_volume("base", size="1MiB")
    stack.write_program(
        {"base": base, "data": declare_volume("data", size="2GiB", baseVolumeId="${base.id}")}
    )
    assert "would recreate the volume" in stack.run_preview(fails=True)

    options = {"ignoreChanges": ["source"]}
    stack.write_program(
        {"data": declare_volume("data", options, size="2048MiB", source=server.image_url)}
    )
    stack.assert_clean()
    assert has_pattern(hypervisor, "data")


def test_data_is_discarded_only_on_request(stack, hypervisor):
    program = {name: declare_volume(name, size="2MiB") for name in ("named", "scratch")}
    program["unnamed"] = declare_volume(None, size="2MiB")
    deploy_program(stack, program)
    generated_name = get_resource_states(stack)["unnamed"]["outputs"]["name"]
    for name in ("named", "scratch"):
        write_pattern(hypervisor, name)

    replace_flags = ("--replace", format_urn("Volume", "named"))
    assert "set the `deleteBeforeReplace` option" in stack.run_up(*replace_flags, fails=True)
    assert has_pattern(hypervisor, "named")

    program["named"]["options"] = {"deleteBeforeReplace": True}
    set_properties(program["scratch"], disposable=True)
    for resource in program.values():
        set_properties(resource, size="1MiB")
    deploy_program(stack, program, *replace_flags, "--replace", format_urn("Volume", "unnamed"))
    names = [state["outputs"]["name"] for state in get_resource_states(stack).values()]
    assert generated_name not in names
    assert hypervisor.list_objects()["volume"] == sorted(f"default/{name}" for name in names)
    for name in names:
        assert get_format_and_size(hypervisor, name) == ("qcow2", MIB)
        assert not has_pattern(hypervisor, name)
    stack.assert_clean()


def test_delete_is_rejected_while_volume_is_in_use(stack, hypervisor):
    program = {name: declare_volume(name, size="1MiB", format="raw") for name in ("disk", "base")}
    program["scratch"] = declare_volume("scratch", size="2MiB", format="raw", disposable=True)
    deploy_program(stack, program)
    # libvirt has not listed this overlay, and both it and the domain use non-canonical paths.
    other_directory = "/var/lib/libvirt/other"
    hypervisor.run_virsh("pool-create-as", "other", "dir", "--target", other_directory, "--build")
    hypervisor.run_command(
        "qemu-img", "create", "-fqcow2", "-Fraw", "-b../images/base", f"{other_directory}/overlay"
    )
    define_domain(hypervisor, "idle", format_file_disk_xml(f"{DEFAULT_POOL_PATH}/./disk"))
    define_domain(hypervisor, "busy", format_file_disk_xml(f"{DEFAULT_POOL_PATH}/scratch"))
    hypervisor.run_virsh("start", "busy")

    set_properties(program["scratch"], size="1MiB")
    assert "the guest `busy` has it open" in deploy_program(stack, program, fails=True)
    error_output = stack.run_destroy("--continue-on-error", fails=True)
    for user in ("guest `idle`", "guest `busy`", f"overlay `{other_directory}/overlay`"):
        assert f"in use by the {user}" in error_output
    assert all(hypervisor.get_path(f"{DEFAULT_POOL_PATH}/{name}").exists() for name in program)

    hypervisor.run_virsh("destroy busy; undefine idle")
    reformatted = declare_volume("scratch", size="1MiB", format="qcow2", disposable=True)
    error_output = deploy_program(stack, program | {"scratch": reformatted}, fails=True)
    assert "the guest `busy` will read it as raw. Set `format` to `raw`" in error_output
    program["base"]["options"] = {"retainOnDelete": True}
    deploy_program(stack, program)
    assert get_format_and_size(hypervisor, "scratch") == ("raw", MIB)
    stack.assert_clean()
    stack.run_destroy()
    assert hypervisor.list_objects()["volume"] == ["default/base", "other/overlay"]


def test_backing_image_change_requires_second_volume(stack, hypervisor, server):
    program = {
        "image": declare_volume("image", source=server.add_file("v1", RAW_IMAGE)),
        "root": declare_volume("root", baseVolumeId="${image.id}"),
    }
    deploy_program(stack, program)
    write_pattern(hypervisor, "root")
    second_url = server.add_file("v2", b"second" + RAW_IMAGE[6:])
    changed_program = program | {"image": declare_volume("image", source=second_url)}
    assert "declare a second Volume" in deploy_program(stack, changed_program, fails=True)
    # The overlay is not disposable, so it would be left with a different or missing backing file.
    set_properties(changed_program["image"], disposable=True)
    assert f"the overlay `{DEFAULT_POOL_PATH}/root`" in deploy_program(
        stack, changed_program, fails=True
    )
    assert hypervisor.get_path(f"{DEFAULT_POOL_PATH}/image").read_bytes() == RAW_IMAGE
    assert has_pattern(hypervisor, "root")

    program["next"] = declare_volume("next", source=second_url)
    set_properties(program["root"], baseVolumeId="${next.id}", disposable=True)
    del program["image"]
    deploy_program(stack, program)
    assert hypervisor.list_objects()["volume"] == ["default/next", "default/root"]
    assert (
        hypervisor.get_xml("volume", "default/root").findtext("backingStore/path").endswith("/next")
    )
    stack.assert_clean()


def test_refresh_detects_drift_and_deletion_only_in_active_pool(stack, hypervisor):
    program = {
        name: declare_volume(name, size="2MiB", format="raw") for name in ("gone", "cut", "forged")
    }
    program["grown"] = declare_volume("grown", size="2MiB")
    deploy_program(stack, program)

    hypervisor.run_virsh("pool-destroy", "default")
    assert "its pool `default` is stopped" in stack.run_refresh("--expect-no-changes")
    assert "virsh pool-start" in stack.run_destroy(fails=True)
    hypervisor.run_virsh("pool-start", "default")

    # A guest can write a qcow2 header into its raw disk.
    hypervisor.run_command("qemu-img", "create", "-fqcow2", f"{DEFAULT_POOL_PATH}/forged", "1G")
    hypervisor.run_command("truncate", "--size=2M", f"{DEFAULT_POOL_PATH}/forged")
    hypervisor.run_virsh("pool-refresh default; vol-resize grown 3M default")
    hypervisor.run_command("truncate", "--size=1M", f"{DEFAULT_POOL_PATH}/cut")
    hypervisor.get_path(f"{DEFAULT_POOL_PATH}/gone").unlink()
    stack.run_refresh()
    assert "this one has 3MiB; set it to that" in stack.run_preview(fails=True)

    set_properties(program["grown"], size="3MiB")
    stack.write_program(program)
    assert stack.get_planned_steps() == {
        "gone": PlannedStep("create", {}),
        "cut": PlannedStep("update", {"size": "update"}),
    }
    stack.run_up()
    assert (
        get_format_and_size(hypervisor, "gone")
        == get_format_and_size(hypervisor, "cut")
        == ("raw", 2 * MIB)
    )
    assert get_resource_states(stack)["forged"]["outputs"]["format"] == "raw"
    stack.assert_clean()

    hypervisor.get_path(f"{DEFAULT_POOL_PATH}/gone").unlink()
    stack.run_destroy()
    assert hypervisor.list_objects() == {"pool": ["default"]}


def test_import_accepts_every_id_format(stack, hypervisor, server):
    for name in "abcdef":
        hypervisor.run_virsh("vol-create-as", "default", name, "1M", "--format=raw")
    hypervisor.run_command(
        "qemu-img", "create", "-fqcow2", "-Fraw", "-b./a", f"{DEFAULT_POOL_PATH}/overlay"
    )
    assert "its key or path, `pool/name`" in get_import_error(stack, "Volume", "default/absent")

    ids = {
        "a": f"{DEFAULT_POOL_PATH}/a",
        "b": "default/b",
        "c": "c",
        "d": f"{hypervisor.uri}#default/d",
    }
    program = import_resources(stack, "Volume", ids | {"overlay": "overlay"})
    assert program["b"]["properties"] == {"name": "b", "size": "1MiB", "format": "raw"}
    assert program["overlay"]["properties"]["baseVolumeId"] == "${a.id}"
    assert stack.get_planned_steps() == {}

    program["e"] = declare_volume("e", size="1MiB")
    error_output = deploy_program(stack, program, fails=True)
    assert "a volume named `e` already exists" in error_output
    run_suggested_import(stack, error_output)

    program["f"] = declare_volume("f", {"import": "default/f"}, size="2MiB")
    set_properties(program["b"], source=server.image_url, checksum=server.checksum_file_url)
    deploy_program(stack, program)
    assert {name: state["id"] for name, state in get_resource_states(stack).items()} == {
        name: f"{DEFAULT_POOL_PATH}/{name}" for name in program
    }
    assert [get_format_and_size(hypervisor, name) for name in "bf"] == [
        ("raw", MIB),
        ("raw", 2 * MIB),
    ]
    assert server.requests == []
    stack.assert_clean()
