"""Random sequences of snapshots, reverts and deletes, compared with a model of the disk's content.

`SEQUENCE_SEEDS=1-50` runs more seeds.
"""

import os
import random

import pytest

from lab.disk_io import declare_idle_domain, get_disk_sources, read_pattern, write_pattern
from lab.programs import MIB, deploy_program, set_properties
from lab.snapshots import assert_no_snapshot_remains, declare_snapshot, list_snapshots
from lab.volumes import declare_volume

FIRST_SEED, _, LAST_SEED = os.environ.get("SEQUENCE_SEEDS", "1-2").partition("-")
SEEDS = range(int(FIRST_SEED), int(LAST_SEED or FIRST_SEED) + 1)
STEP_COUNT = 14
# Each is in another qcow2 cluster, so that every layer has a different subset.
OFFSETS = range(0, MIB, MIB // 8)
ACTION_WEIGHTS = {"create": 5, "revert": 3, "delete": 3, "resize": 1}


class Sequence:
    def __init__(self, stack, hypervisor, image_format, generator):
        self.stack, self.hypervisor, self.generator = stack, hypervisor, generator
        self.program = {
            "data": declare_volume("data", size="1MiB", format=image_format),
            "vm": declare_idle_domain("vm", "${data.id}"),
        }
        self.size, self.content = MIB, dict.fromkeys(OFFSETS, 0)
        self.saved_contents, self.reverted_names = {}, set()
        deploy_program(stack, self.program)

    def apply_action(self, action, number):
        name = self.generator.choice([*self.saved_contents] or [None])
        if action == "resize":
            self.size += MIB
            set_properties(self.program["data"], size=f"{self.size // MIB}MiB")
        elif action == "create" or not name:
            name, self.saved_contents[f"s{number}"] = f"s{number}", dict(self.content)
            self.program[name] = declare_snapshot(name)
        elif action == "revert":
            self.content = dict(self.saved_contents[name])
            self.reverted_names.add(name)
            set_properties(self.program[name], revertTrigger=str(number))
        else:
            del self.program[name], self.saved_contents[name]
            self.reverted_names.discard(name)
        is_running = self.generator.random() < 0.7
        print(action, name, "running" if is_running else "stopped")
        set_properties(self.program["vm"], running=None)
        if not is_running:
            self.hypervisor.run_virsh("destroy", "vm")
        deploy_program(self.stack, self.program)
        if not is_running:
            self.hypervisor.run_virsh("start", "vm")

    def write_disk(self, value):
        for offset in self.generator.sample(OFFSETS, 2):
            # Zeros must hide the data of a lower layer too.
            self.content[offset] = self.generator.choice([value, value, 0])
            write_pattern(self.hypervisor, "vm", offset, self.content[offset])

    def assert_content(self):
        """The guest uses the chain in its definition, and other tools that in the headers."""
        offset = self.generator.choice(OFFSETS)
        assert read_pattern(self.hypervisor, "vm", offset) == self.content[offset]
        path = get_disk_sources(self.hypervisor, "vm")["vda"]
        self.hypervisor.run_command("qemu-img", "convert", "-U", path, "/run/content")
        content = self.hypervisor.get_path("/run/content").read_bytes()
        assert ({offset: content[offset] for offset in OFFSETS}, len(content)) == (
            self.content,
            self.size,
        )
        owners = [name.partition("-undo-")[0] for name in list_snapshots(self.hypervisor)]
        assert sorted(owners) == sorted([*self.saved_contents, *self.reverted_names])


@pytest.mark.slow
@pytest.mark.parametrize("image_format", ["qcow2", "raw"])
@pytest.mark.parametrize("seed", SEEDS)
def test_guest_sees_the_model_after_any_sequence(seed, image_format, stack, hypervisor):
    generator = random.Random(seed)
    sequence = Sequence(stack, hypervisor, image_format, generator)
    actions = generator.choices([*ACTION_WEIGHTS], [*ACTION_WEIGHTS.values()], k=STEP_COUNT)
    number = 0
    while actions or sequence.saved_contents:
        number += 1
        sequence.write_disk(number)
        sequence.apply_action(actions.pop() if actions else "delete", number)
        sequence.assert_content()
    assert_no_snapshot_remains(hypervisor, "data")
    stack.assert_clean()
