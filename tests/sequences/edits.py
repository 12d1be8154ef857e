"""The valid edits. Each changes the program, and returns the name of the resource that it chose."""

from collections.abc import Callable
from typing import Any

from lab.programs import MIB, declare_stopped_domain, mark_secret
from lab.stack import Json

from .model import (
    MANAGEMENT_NETWORK,
    MARKER_BYTES,
    POOL_ROOT,
    Model,
    NotApplicableError,
    format_reference,
    get_network_name,
    parse_reference,
)

Edit = Callable[[Model], str]
EDITS: dict[Edit, int] = {}

FRAGMENTS = {
    "<domain><on_reboot>destroy</on_reboot></domain>": "on_reboot[.='destroy']",
    "<domain><devices><input type='tablet' bus='virtio'/></devices></domain>": (
        "devices/input[@type='tablet']"
    ),
    "<domain><features><pae/></features></domain>": "features/pae",
}
"""Values of a Domain's `extraXml`, each with an XPath that finds it."""
ENTRY_TYPES = ("DhcpReservation", "DnsRecord")


def register_edit(weight: int) -> Callable[[Edit], Edit]:
    def add_to_edits(edit: Edit) -> Edit:
        EDITS[edit] = weight
        return edit

    return add_to_edits


def set_inputs(inputs: Json, **values: Any) -> Json:
    """Sets `values` in `inputs` in place. None removes an input."""
    inputs.update(values)
    for name in [name for name, value in inputs.items() if value is None]:
        del inputs[name]
    return inputs


def change_random_input(model: Model, inputs: Json, **choices: list[Any]) -> None:
    """Sets one input of `choices` to a different one of its values, or removes it."""
    name = model.choose_item(choices)
    set_inputs(
        inputs,
        **{name: model.choose_item(v for v in [*choices[name], None] if v != inputs.get(name))},
    )


def insert_item(model: Model, inputs: Json, field: str, item: Json) -> None:
    items = inputs.setdefault(field, [])
    items.insert(model.random.randint(0, len(items)), item)


def remove_items(model: Model, inputs: Json, field: str, predicate: Callable[[Json], bool]) -> None:
    """Removes the items of `field` that match `predicate`. An emptied list may become unset."""
    items = inputs.get(field, [])
    if any(map(predicate, items)):
        set_inputs(
            inputs,
            **{field: [item for item in items if not predicate(item)] or model.choose_or_none([])},
        )


# Storage


@register_edit(1)
def add_pool(model: Model) -> str:
    name = model.add_resource("Pool", 2)
    set_inputs(model.get_inputs(name), path=f"{POOL_ROOT}/{name}")
    return name


@register_edit(1)
def change_pool(model: Model) -> str:
    name = model.choose_item(model.get_resources("Pool"))
    modes = [{"mode": "0711"}, {"mode": "0755"}]
    change_random_input(model, model.get_inputs(name), autostart=[True, False], permissions=modes)
    return name


@register_edit(1)
def remove_pool(model: Model) -> str:
    name = model.choose_item(model.get_resources("Pool"))
    for volume, inputs in (
        model.get_resources("Volume") | model.get_resources("CloudInitDisk")
    ).items():
        if parse_reference(inputs.get("pool", "")) == name:
            _remove_volume(model, volume)
    del model.resources[name]
    return name


def _choose_pool(model: Model) -> str | None:
    references = [
        reference
        for name in model.get_resources("Pool")
        for reference in (format_reference(name), f"${{{name}.name}}")
    ]
    return model.choose_item([None, *references])


@register_edit(4)
def add_volume(model: Model) -> str:
    name = model.add_resource("Volume", 10, pool=_choose_pool(model))
    model.markers[name] = {}
    if model.choose_or_none(True):
        set_inputs(
            model.get_inputs(name), size="1MiB", format=model.choose_item([None, "raw", "qcow2"])
        )
        return name
    # The image contains a marker block, because a guest may open the volume immediately.
    model.markers[name] = {MARKER_BYTES: (byte := model.random.randint(1, 255))}
    image = model.directory / f"{name}.raw"
    image.write_bytes((bytes(MARKER_BYTES) + bytes([byte]) * MARKER_BYTES).ljust(MIB, b"\0"))
    set_inputs(model.get_inputs(name), source=str(image), size=model.choose_or_none("2MiB"))
    return name


@register_edit(2)
def add_overlay(model: Model) -> str:
    attached = model.get_attachments(model.previous_resources) | model.get_attachments(
        model.resources
    )
    base = model.choose_item(name for name in model.get_resources("Volume") if name not in attached)
    size = model.choose_or_none(f"{model.get_volume_size(base) // MIB + 1}MiB")
    name = model.add_resource(
        "Volume", 12, pool=_choose_pool(model), baseVolumeId=format_reference(base), size=size
    )
    model.markers[name] = dict(model.markers[base])
    return name


@register_edit(4)
def resize_volume(model: Model) -> str:
    name = model.choose_item(
        name for name in model.get_resources("Volume") if name not in model.get_backing_volumes()
    )
    set_inputs(
        model.get_inputs(name),
        size=f"{model.get_volume_size(name) // MIB + model.random.randint(1, 3)}MiB",
    )
    return name


@register_edit(1)
def unset_volume_input(model: Model) -> str:
    name = model.choose_item(
        name for name in model.get_resources("Volume") if name in model.previous_resources
    )
    unchanged = (
        model.get_inputs(name).items() & model.previous_resources[name]["properties"].items()
    )
    del model.get_inputs(name)[
        model.choose_item(sorted({"size", "format"} & dict(unchanged).keys()))
    ]
    return name


def _remove_volume(model: Model, name: str) -> None:
    for overlay, inputs in model.get_resources("Volume").items():
        if inputs.get("baseVolumeId") == format_reference(name):
            _remove_volume(model, overlay)
    for domain in model.get_resources("Domain").values():
        remove_items(
            model, domain, "disks", lambda disk: disk["volumeId"] == format_reference(name)
        )
        if domain.get("cloudInitDiskId") == format_reference(name):
            del domain["cloudInitDiskId"]
    model.resources.pop(name, None)


@register_edit(2)
def remove_volume_or_seed(model: Model) -> str:
    name = model.choose_item(model.get_resources("Volume") | model.get_resources("CloudInitDisk"))
    _remove_volume(model, name)
    return name


def _generate_user_data(model: Model) -> str:
    return f"#cloud-config\n# {model.generate_number()}\n" + "# more\n" * model.choose_item(
        [0, 10, 2000]
    )


@register_edit(1)
def add_seed(model: Model) -> str:
    return model.add_resource(
        "CloudInitDisk", 3, pool=_choose_pool(model), userData=_generate_user_data(model)
    )


@register_edit(1)
def change_seed(model: Model) -> str:
    name = model.choose_item(model.get_resources("CloudInitDisk"))
    change_random_input(
        model,
        model.get_inputs(name),
        userData=[_generate_user_data(model)],
        vendorData=[_generate_user_data(model)],
    )
    return name


def _generate_usage(model: Model) -> Json:
    return {"type": model.choose_item(["iscsi", "tls"]), "name": f"use{model.generate_number()}"}


@register_edit(1)
def add_secret(model: Model) -> str:
    return model.add_resource(
        "Secret",
        2,
        usage=_generate_usage(model),
        value=mark_secret(f"hush{model.generate_number()}"),
    )


@register_edit(1)
def change_secret(model: Model) -> str:
    name = model.choose_item(model.get_resources("Secret"))
    change = model.choose_item(
        [
            {"usage": _generate_usage(model)},
            {"value": mark_secret(f"hush{model.generate_number()}")},
        ]
    )
    set_inputs(model.get_inputs(name), **change)
    return name


# Networks


@register_edit(1)
def add_network(model: Model) -> str:
    all_resources = [*model.previous_resources.values(), *model.resources.values()]
    used = [resource["properties"].get("addresses", [""])[0] for resource in all_resources]
    subnet = model.choose_item(s for n in range(20, 40) if (s := f"10.{n}.0.0/16") not in used)
    return model.add_resource("Network", 4, mode="isolated", addresses=[subnet])


@register_edit(2)
def change_network(model: Model) -> str:
    name = model.choose_item(model.get_resources("Network"))
    inputs = model.get_inputs(name)
    if model.choose_or_none(True, 0.2):
        first, *others = inputs["addresses"]
        inputs["addresses"] = [first] if others else [first, f"fd00:{first.split('.')[1]}::/64"]
    else:
        change_random_input(
            model, inputs, domain=["a.test", "b.test"], autostart=[True, False], mtu=[1400]
        )
    return name


@register_edit(3)
def change_inline_entries(model: Model) -> str:
    name = model.choose_item(model.get_resources("Network"))
    label, ip = f"own{model.generate_number()}", model.generate_address(name)
    choices: list[tuple[str, str, Json]] = [
        ("dhcp", "hosts", {"mac": model.generate_mac(), "ip": ip, "hostname": label}),
        ("dns", "hosts", {"ip": ip, "hostnames": [label]}),
        ("dns", "txts", {"name": label, "value": f"text of {label}"}),
    ]
    section, field, item = model.choose_item(choices)
    inputs = model.get_inputs(name).setdefault(section, {})
    if inputs.get(field) and model.choose_or_none(True):
        old = model.choose_item(inputs[field])
        remove_items(model, inputs, field, lambda candidate: candidate is old)
    else:
        insert_item(model, inputs, field, item)
    set_inputs(model.get_inputs(name), **{section: inputs or None})
    return name


@register_edit(1)
def remove_network(model: Model) -> str:
    name = model.choose_item(
        name for name in model.get_resources("Network") if name != MANAGEMENT_NETWORK
    )
    for domain in model.get_resources("Domain").values():
        remove_items(model, domain, "networkInterfaces", lambda nic: get_network_name(nic) == name)
    for kind in ENTRY_TYPES:
        for entry in [
            entry
            for entry, candidate in model.get_resources(kind).items()
            if get_network_name(candidate) == name
        ]:
            del model.resources[entry]
    del model.resources[name]
    return name


@register_edit(3)
def add_entry(model: Model) -> str:
    network = model.choose_item(model.get_resources("Network"))
    label, ip = f"entry{model.generate_number()}", model.generate_address(network)
    choices: list[tuple[str, Json]] = [
        (
            "DhcpReservation",
            {"mac": model.generate_mac(), "ip": ip, "hostname": model.choose_or_none(label)},
        ),
        ("DnsRecord", {"ip": ip, "hostnames": [label]}),
        ("DnsRecord", {"name": label, "value": f"text of {label}"}),
    ]
    kind, inputs = model.choose_item(choices)
    return model.add_resource(kind, 5, **model.choose_network_reference(network), **inputs)


@register_edit(2)
def change_entry(model: Model) -> str:
    name = model.choose_item(name for kind in ENTRY_TYPES for name in model.get_resources(kind))
    inputs, label = model.get_inputs(name), f"entry{model.generate_number()}"
    network = model.choose_or_none(
        model.choose_item(model.get_resources("Network")), 0.3
    ) or get_network_name(inputs)
    set_inputs(
        inputs, **{"networkId": None, "networkName": None} | model.choose_network_reference(network)
    )
    if "value" in inputs:
        inputs["value"] = f"text of {label}"
        return name
    set_inputs(inputs, ip=model.generate_address(network))
    if "mac" in inputs:
        set_inputs(inputs, hostname=model.choose_or_none(label))
    else:
        inputs["hostnames"] = [*inputs["hostnames"][: model.choose_item([0, 1])], label]
    return name


@register_edit(2)
def remove_entry_or_secret(model: Model) -> str:
    name = model.choose_item(
        name for kind in (*ENTRY_TYPES, "Secret") for name in model.get_resources(kind)
    )
    del model.resources[name]
    return name


# Domains


def _choose_domain(model: Model) -> tuple[str, Json]:
    """Prefers a domain that boots, because its updates have more code paths."""
    domains = model.get_resources("Domain")
    name = model.choose_item(
        n for n, candidate in domains.items() for _ in range(3 if "kernel" in candidate else 1)
    )
    return name, domains[name]


@register_edit(1)
def add_domain(model: Model) -> str:
    return model.add_resource(
        "Domain",
        4,
        **declare_stopped_domain(vcpu=1, machine=model.choose_or_none("pc"))["properties"],
    )


@register_edit(1)
def remove_domain(model: Model) -> str:
    name = model.choose_item(
        name
        for name, candidate in model.get_resources("Domain").items()
        if "kernel" not in candidate
    )
    del model.resources[name]
    return name


@register_edit(5)
def resize_domain(model: Model) -> str:
    name, inputs = _choose_domain(model)
    memory = ["256MiB", "320MiB", "384MiB"]
    if name not in model.previous_resources:
        raise NotApplicableError
    change_random_input(
        model, inputs, memory=memory, maxMemory=["384MiB"], vcpu=[1, 2], maxVcpu=[2, 3]
    )
    return name


@register_edit(4)
def change_domain(model: Model) -> str:
    name, inputs = _choose_domain(model)
    text = [f"text {model.generate_number()}"]
    change_random_input(
        model, inputs, title=text, description=text, autostart=[True, False], extraXml=[*FRAGMENTS]
    )
    return name


@register_edit(1)
def change_machine_type(model: Model) -> str:
    name, inputs = _choose_domain(model)
    change_random_input(model, inputs, machine=["pc", "q35"])
    return name


@register_edit(1)
def rename_domain(model: Model) -> str:
    name, inputs = _choose_domain(model)
    inputs["name"] = f"{name}-{model.generate_number()}"
    return name


@register_edit(1)
def toggle_running(model: Model) -> str:
    name = model.choose_item(
        name for name, candidate in model.get_resources("Domain").items() if "kernel" in candidate
    )
    inputs = model.get_inputs(name)
    inputs["running"] = not model.is_running(name)
    _get_management_nic(inputs)["waitForIp"] = inputs["running"]
    return name


@register_edit(2)
def change_seed_drive(model: Model) -> str:
    name, inputs = _choose_domain(model)
    change_random_input(
        model,
        inputs,
        cloudInitDiskId=[format_reference(seed) for seed in model.get_resources("CloudInitDisk")],
    )
    return name


def _attach_volume(model: Model, name: str, volume: str) -> None:
    previous_domain = model.get_attachments(model.previous_resources).get(volume, name)
    if previous_domain != name and model.was_running(previous_domain):
        # A running guest must release the disk first, and `dependsOn` can have no cycle.
        if previous_domain > name:
            raise NotApplicableError
        model.resources[name]["options"].setdefault("dependsOn", []).append(
            f"${{{previous_domain}}}"
        )
    for domain in model.get_resources("Domain").values():
        remove_items(
            model, domain, "disks", lambda disk: disk["volumeId"] == format_reference(volume)
        )
    bus = model.choose_item([None, None, "virtio", "scsi", "scsi", "sata"])
    insert_item(
        model,
        model.get_inputs(name),
        "disks",
        set_inputs({}, volumeId=format_reference(volume), serial=volume, bus=bus),
    )


@register_edit(7)
def attach_disk(model: Model) -> str:
    name, unavailable = (
        _choose_domain(model)[0],
        model.get_backing_volumes() | model.get_attachments(model.resources).keys(),
    )
    _attach_volume(
        model,
        name,
        model.choose_item(
            volume for volume in model.get_resources("Volume") if volume not in unavailable
        ),
    )
    return name


@register_edit(3)
def move_disk(model: Model) -> str:
    name, attachments = _choose_domain(model)[0], model.get_attachments(model.resources)
    _attach_volume(
        model,
        name,
        model.choose_item(volume for volume, candidate in attachments.items() if candidate != name),
    )
    return name


@register_edit(3)
def detach_disk(model: Model) -> str:
    name, inputs = _choose_domain(model)
    old = model.choose_item(inputs.get("disks", []))
    remove_items(model, inputs, "disks", lambda disk: disk is old)
    return name


@register_edit(3)
def change_disk(model: Model) -> str:
    name, inputs = _choose_domain(model)
    limits = [{"totalIopsSec": 500}, {"totalIopsSec": 900}]
    disk = model.choose_item(inputs.get("disks", []))
    change_random_input(
        model, disk, ioTune=limits, cache=["writethrough"], bus=["virtio", "scsi", "sata"]
    )
    return name


@register_edit(4)
def reorder_devices(model: Model) -> str:
    name, inputs = _choose_domain(model)
    lists = [inputs.get(field, []) for field in ("disks", "networkInterfaces")]
    items = model.choose_item(items for items in lists if len(items) > 1)
    items.insert(0, items.pop(model.random.randrange(1, len(items))))
    return name


def _get_management_nic(inputs: Json) -> Json:
    nic: Json = next(nic for nic in inputs["networkInterfaces"] if "waitForIp" in nic)
    return nic


def _choose_data_nic(model: Model, inputs: Json) -> Json:
    nics: list[Json] = inputs.get("networkInterfaces", [])
    return model.choose_item(nic for nic in nics if "waitForIp" not in nic)


def _connect_nic(model: Model, nic: Json, network: str | None = None) -> None:
    """Connects `nic` to `network`, with a new static address or none."""
    network = network or model.choose_item(
        name for name in model.get_resources("Network") if name != MANAGEMENT_NETWORK
    )
    addresses = model.choose_or_none([model.generate_address(network)])
    set_inputs(
        nic, **{"networkId": None, "networkName": None} | model.choose_network_reference(network)
    )
    set_inputs(
        nic,
        addresses=addresses,
        hostname=addresses and model.choose_or_none(f"nic{model.generate_number()}"),
    )


@register_edit(5)
def add_nic(model: Model) -> str:
    name, inputs = _choose_domain(model)
    if len(inputs.get("networkInterfaces", [])) > 3:
        raise NotApplicableError
    nic = set_inputs({}, mac=model.choose_or_none(model.generate_mac()))
    _connect_nic(model, nic)
    insert_item(model, inputs, "networkInterfaces", nic)
    return name


@register_edit(3)
def remove_nic(model: Model) -> str:
    name, inputs = _choose_domain(model)
    old = _choose_data_nic(model, inputs)
    remove_items(model, inputs, "networkInterfaces", lambda nic: nic is old)
    return name


@register_edit(4)
def reconnect_nic(model: Model) -> str:
    name, inputs = _choose_domain(model)
    nic = _choose_data_nic(model, inputs)
    _connect_nic(model, nic, model.choose_or_none(get_network_name(nic), 0.3))
    return name


@register_edit(3)
def change_nic(model: Model) -> str:
    name, inputs = _choose_domain(model)
    limits = [{"inbound": {"average": "1MiB"}}]
    nic = _choose_data_nic(model, inputs)
    change_random_input(
        model, nic, linkUp=[True, False], bandwidth=limits, mtu=[1300], mac=[model.generate_mac()]
    )
    return name
