"""Generates the programs of a sequence: the initial one, and each successor."""

from contextlib import suppress

from lab.programs import declare_booting_domain, declare_resource

from .edits import (
    EDITS,
    add_domain,
    add_entry,
    add_network,
    add_nic,
    add_overlay,
    add_pool,
    add_secret,
    add_seed,
    add_volume,
    attach_disk,
    set_inputs,
)
from .model import (
    MANAGEMENT_NETWORK,
    Model,
    NotApplicableError,
    filter_by_kind,
    format_reference,
    get_volume_names,
)


def build_initial_program(model: Model, guest_count: int) -> None:
    """Declares `guest_count` booting domains, and resources of every other type."""
    subnets = ["10.17.0.0/16"]
    model.resources[MANAGEMENT_NETWORK] = declare_resource(
        "Network", name=MANAGEMENT_NETWORK, mode="isolated", addresses=subnets
    )
    for _ in range(guest_count):
        nic = {
            "networkId": format_reference(MANAGEMENT_NETWORK),
            "addresses": [model.generate_address(MANAGEMENT_NETWORK)],
        }
        nics, machine = [nic | {"waitForIp": True}], model.choose_or_none("pc", 0.3)
        guest = declare_booting_domain(vcpu=1, machine=machine, networkInterfaces=nics)
        model.add_resource("Domain", guest_count, **guest["properties"])
    for edit in (2 - guest_count) * [add_domain] + 2 * [add_network]:
        edit(model)
    for edit in (add_pool, add_seed, add_secret, add_entry):
        edit(model)
    for edit in 4 * [add_volume] + [add_overlay] + 2 * [attach_disk, add_nic]:
        edit(model)


def apply_random_edits(model: Model, edit_count: int) -> list[str]:
    """Applies `edit_count` random edits, and returns their descriptions."""
    for resource in model.resources.values():
        resource["options"] = {}
    descriptions: list[str] = []
    while len(descriptions) < edit_count:
        (edit,) = model.random.choices(list(EDITS), list(EDITS.values()))
        with suppress(NotApplicableError):
            descriptions.append(f"{edit.__name__} {edit(model)}")
    for name, inputs in model.get_resources("Domain").items():
        policy = model.choose_or_none("defer", 0.3) if _can_defer_restart(model, name) else None
        set_inputs(inputs, restartPolicy=policy)
    return descriptions


def _can_defer_restart(model: Model, name: str) -> bool:
    """Whether the run can succeed while the domain `name` keeps its live configuration."""
    old, new = model.previous_resources.get(name, {}).get("properties"), model.get_inputs(name)
    return (
        old is not None
        and old["name"] == new["name"]
        and set(get_volume_names(old)) <= set(get_volume_names(new))
        and filter_by_kind(model.previous_resources, "Network").keys() <= model.resources.keys()
    )
