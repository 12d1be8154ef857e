"""Fault injection at each libvirt call: a seeded sample by default, all with FAULTS=all."""

import os
import random

import pytest

from faults.scenarios import SCENARIOS
from faults.sweep import OPERATIONS, Sweep, select_points

SCENARIO_GROUPS = {
    "volumes": ["pool", "empty volume", "image", "unnamed image", "overlay", "clone"],
    "seeds": ["cloud-init", "ignition", "combustion", "secret"],
    "networks": ["network, live", "network, restart", "reservation", "record"],
    "domains": ["stopped domain", "domain, live", "domain, restart"],
    "snapshots": ["internal snapshot", "external snapshot"],
}
IS_FULL_SWEEP = os.environ.get("FAULTS") == "all"
BATCH_SIZE = 60


def test_every_scenario_is_in_a_group():
    assert sorted(name for names in SCENARIO_GROUPS.values() for name in names) == sorted(SCENARIOS)


@pytest.mark.parametrize(
    "names",
    [[name] for name in SCENARIOS] if IS_FULL_SWEEP else SCENARIO_GROUPS.values(),
    ids=", ".join,
)
@pytest.mark.slow
def test_retry_converges_after_fault_at_any_call(names, stack, hypervisor):
    sweep, generator = Sweep(hypervisor, stack), random.Random(8)
    baselines = sweep.record_baselines([SCENARIOS[name] for name in names])
    trials = [
        (scenario, points)
        for scenario in baselines
        for points in select_points(baselines[scenario], generator, is_exhaustive=IS_FULL_SWEEP)
    ]
    for start in range(0, len(trials), BATCH_SIZE):
        sweep.run_batch(trials[start : start + BATCH_SIZE], baselines)

    # A call of the shared storage scan, or an extra poll of a copy job, may not recur.
    planned_count = sum(len(points) for _, points in trials)
    injected_count = sweep.injected_counts.total()
    print(f"\n{', '.join(names)}: {injected_count} of {planned_count} faults injected")
    for description in sweep.missed_points:
        print(f"not injected: {description}")
    assert injected_count > planned_count / 2
    assert {scenario for scenario, _ in sweep.injected_counts} == set(baselines)
    assert {operation for _, operation in sweep.injected_counts} == set(OPERATIONS)
