"""Random sequences of valid edits, several per `pulumi up`, and of out-of-band operations.

`SEQUENCE_SEEDS=100-119 SEQUENCE_RUNS=30` runs more, and a failure prints how to reproduce it.
`-rP` prints how often each operation, edit, command and refusal occurred in a seed.
"""

import json
import os
import re

import pytest

from lab import CommandError
from lab.messages import DISK_UNPLUG, LIVE_CHANGE_REJECTED
from lab.networks import get_network_entries
from lab.programs import (
    DEFAULT_POOL_PATH,
    declare_isolated_network,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    get_resource_states,
    set_properties,
)
from lab.volumes import declare_volumes
from sequences.checker import ModelChecker
from sequences.durability import model as durability_model
from sequences.durability.edits import add_empty_volume, add_guest
from sequences.durability.host import prepare_host
from sequences.durability.runner import Runner
from sequences.durability.sequence import SAMPLE_SIZE, Sequence
from sequences.model import Model
from sequences.runs import apply_random_edits, build_initial_program

RUN_COUNT = int(os.environ.get("SEQUENCE_RUNS", "6"))
OUT_OF_BAND_RUN_COUNT = int(os.environ.get("SEQUENCE_RUNS", "2"))


def get_seeds(default):
    first, _, last = os.environ.get("SEQUENCE_SEEDS", default).partition("-")
    return range(int(first), int(last or first) + 1)


def parse_announced_restarts(output):
    """Returns the domains for which the preview in `output` announces a non-deferred restart."""
    diagnostics = re.findall(r"libvirt:index:Domain \((\w+)\):\n((?: +\S.*\n)+)", output)
    return {
        name for name, text in diagnostics if re.search(r"needs a restart(?!.*deferred by)", text)
    }


def apply_program(stack, hypervisor, model):
    """A run that removes one Volume and adds another may be refused as a rename."""
    try:
        return stack.run_pulumi("up", "--yes")
    except CommandError as error:
        output = str(error)
        refusals = set(re.findall(r"`(\w+)` was added by a run.*vol-delete ([^`]+)`", output))
        added_names = model.resources.keys() - model.previous_resources.keys()
        if not refusals or any(name not in added_names for name, _ in refusals):
            raise
    for _, path in refusals:
        hypervisor.run_virsh("vol-delete", path)
    return output + apply_program(stack, hypervisor, model)


@pytest.mark.parametrize("seed", get_seeds("1"))
@pytest.mark.slow
def test_random_edits_converge_without_data_loss(stack, hypervisor, tmp_path, seed):
    model = Model(seed, tmp_path)
    checker, history, output = ModelChecker(model, hypervisor), [], ""
    # `seed` also determines the number of booting guests and the number of edits per run.
    build_initial_program(model, guest_count=seed % 3)
    try:
        for run_index in range(RUN_COUNT + 1):
            history.append(
                apply_random_edits(model, 12 if seed % 5 else 4)
                if run_index
                else ["the first program"]
            )
            stack.write_program(model.resources)
            output = apply_program(stack, hypervisor, model)
            assert LIVE_CHANGE_REJECTED not in output
            checker.check_host(parse_announced_restarts(output))
            model.record_applied()
            stack.run_preview("--expect-no-changes", "--diff", *["--refresh"] * (run_index % 2))
        stack.assert_clean()
        stack.run_destroy()
        assert (hypervisor.list_objects(), hypervisor.run_virsh("secret-list")) == (
            {"pool": ["default"]},
            "",
        )
    except Exception as error:
        error.add_note(f"Reproduce with SEQUENCE_SEEDS={seed} SEQUENCE_RUNS={len(history) - 1}.")
        for run_index, edits in enumerate(history):
            error.add_note(f"Run {run_index}: {', '.join(edits)}")
        for name in model.previous_resources | model.resources:
            old_inputs, new_inputs = (
                resources.get(name, {}).get("properties")
                for resources in (model.previous_resources, model.resources)
            )
            if old_inputs != new_inputs:
                error.add_note(
                    f"{name} changed from {json.dumps(old_inputs):.2000}\n"
                    f"  to {json.dumps(new_inputs):.2000}"
                )
        error.add_note(f"The output of the last successful `up`:\n{output}")
        raise


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.slow] * (seed != 2))
        for seed in get_seeds(f"1-{SAMPLE_SIZE}")
    ],
)
def test_guest_data_survives_out_of_band_operations(hypervisor, tmp_path, seed):
    prepare_host(hypervisor)
    runner = Runner(durability_model.Model(), hypervisor, tmp_path, seed)
    try:
        Sequence(runner, seed).run_sequence(OUT_OF_BAND_RUN_COUNT)
    except Exception as error:
        error.add_note(
            f"Reproduce with SEQUENCE_SEEDS={seed} SEQUENCE_RUNS={OUT_OF_BAND_RUN_COUNT}."
        )
        error.add_note("\n".join(runner.history))
        error.add_note(f"The last program: {json.dumps(runner.last_program)}")
        error.add_note(f"The output of the last command:\n{runner.last_output}")
        raise
    for name, count in sorted(runner.counts.items()):
        print("count", name, count)


@pytest.mark.parametrize("is_running", [True, False])
def test_model_checker_detects_lost_write(hypervisor, tmp_path, is_running):
    prepare_host(hypervisor)
    model = durability_model.Model()
    runner = Runner(model, hypervisor, tmp_path, seed=0)
    volume = add_empty_volume(model, "raw")
    model.attach_volume(add_guest(model, volume.stack, is_running), volume)
    runner.run_up(volume.stack)

    hypervisor.get_path(volume.image.path).write_bytes(bytes(volume.image.size))
    with pytest.raises(AssertionError, match="Pattern verification failed"):
        runner.checker.check_invariant(volume.stack)


def test_new_disk_is_not_matched_to_live_disk_with_same_target(stack, hypervisor):
    """Until the restart, `vda` is a different disk in the persistent and the live definition."""
    old_disk, new_disk = {"volumeId": "${old.id}"}, {"volumeId": "${new.id}"}
    domain = declare_resource(
        "Domain", name="web", memory="64MiB", disks=[old_disk], shutdownTimeout="1s"
    )
    program = declare_volumes(old={"size": "1MiB"}, new={"size": "1MiB"}) | {"web": domain}
    deploy_program(stack, program)

    old_disk["bus"] = "scsi"
    set_properties(domain, disks=[old_disk, new_disk], restartPolicy="defer")
    deploy_program(stack, program)
    disks = get_resource_states(stack)["web"]["outputs"]["disks"]
    assert [(disk["file"], disk["target"]) for disk in disks] == [
        (f"{DEFAULT_POOL_PATH}/old", "sda"),
        (f"{DEFAULT_POOL_PATH}/new", "vda"),
    ]

    new_disk["ioTune"] = {"totalIopsSec": 100}
    deploy_program(stack, program)
    assert hypervisor.get_xml("domain", "web", inactive=False).find(".//iotune") is None
    set_properties(domain, disks=[old_disk])
    stack.write_program(program)
    assert "the running guest's disks differ from its persistent definition" in stack.run_preview()
    assert f"{DISK_UNPLUG} vda" not in stack.run_up()
    stack.assert_clean()


def test_interfaces_on_same_network_keep_their_macs(stack, hypervisor):
    by_id, by_name = {"networkId": "${net.id}"}, {"networkName": "${net.name}"}
    static_nic = by_id | {"addresses": ["10.17.0.10"]}
    program = {
        "net": declare_isolated_network(),
        "twins": declare_stopped_domain(name="twins", networkInterfaces=[by_name, by_id]),
        "web": declare_stopped_domain(name="web", networkInterfaces=[static_nic]),
    }

    def get_macs():
        return [mac.get("address") for mac in hypervisor.get_xml("domain", "web").iter("mac")]

    deploy_program(stack, program)
    original_macs = get_macs()
    set_properties(program["web"], networkInterfaces=[by_id, static_nic])
    deploy_program(stack, program)
    assert get_macs()[1:] == original_macs
    assert [
        host["mac"] for host in get_network_entries(hypervisor, "net", "ip/dhcp/host")
    ] == original_macs
    stack.assert_clean()
