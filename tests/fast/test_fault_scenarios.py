"""The fault sweep has a scenario for every resource type in the schema."""

from faults.scenarios import SCENARIOS
from lab.samples import load_schema


def test_scenarios_cover_every_resource_type():
    resource_types = {token.rpartition(":")[2] for token in load_schema()["resources"]}
    assert {scenario.kind for scenario in SCENARIOS.values()} == resource_types
