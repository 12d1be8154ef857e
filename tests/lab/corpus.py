"""`make corpus CORPUS=DIRECTORY`: tests import against third-party XML definitions.

DIRECTORY has `domain/`, `network/` and `pool/`, with one definition per file. Each must import,
preview clean from the generated code before and after a refresh, and after one edit differ only in
that edit.
"""

import difflib
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal
from xml.etree import ElementTree

from .hypervisor import Hypervisor
from .process import CommandError
from .programs import deploy_program, import_resources, set_properties
from .stack import Json, Stack

Kind = Literal["domain", "network", "pool"]

_POOL_MODE_XML = "<pool><target><permissions><mode>0710</mode></permissions></target></pool>"
# For each kind, the inputs to set, and the text that every changed XML line must contain.
EDITS: dict[Kind, tuple[Json, str]] = {
    "domain": ({"title": "edited"}, "<title>"),
    "network": ({"portGroups": [{"name": "edited"}]}, "<portgroup name='edited'>"),
    "pool": ({"extraXml": _POOL_MODE_XML}, "<mode>"),
}
ENCLOSING_TAGS = ("</portgroup>", "<permissions>", "</permissions>")
DUMP_COMMANDS = {
    "domain": "dumpxml --security-info",
    "network": "net-dumpxml",
    "pool": "pool-dumpxml",
}


def load_portable_xml(file: Path, name: str) -> str:
    """The XML of `file`, renamed to `name` and adapted to a host without KVM."""
    root = ElementTree.parse(file).getroot()
    for parent in root.iter():
        parent[:] = [child for child in parent if child.tag != "emulator"]
    for identity in root.findall("uuid") + root.findall("name"):
        if not root.findall("sysinfo"):
            root.remove(identity)
    name_element = root.find("name")
    (ElementTree.SubElement(root, "name") if name_element is None else name_element).text = name
    if root.tag == "domain":
        root.set("type", "qemu")
    return ElementTree.tostring(root, encoding="unicode")


def dump_persistent_xml(hypervisor: Hypervisor, kind: Kind, name: str) -> str:
    return hypervisor.run_virsh(*DUMP_COMMANDS[kind].split(), name, "--inactive")


def define_in_batches(kind: Kind, files: list[Path]) -> Iterator[tuple[Hypervisor, list[str]]]:
    """Yields hypervisors with `files` defined. A conflicting definition moves to the next batch."""
    while files:
        with Hypervisor(has_default_pool=False) as hypervisor:
            defined, deferred = [], []
            for file in files:
                try:
                    hypervisor.define_object(kind, load_portable_xml(file, file.stem))
                    # libvirt reorders some devices the first time that its own output is redefined.
                    hypervisor.define_object(kind, dump_persistent_xml(hypervisor, kind, file.stem))
                    defined.append(file.stem)
                except CommandError:
                    if not defined:
                        raise
                    deferred.append(file)
            yield hypervisor, defined
        files = deferred


def find_round_trip_errors(kind: Kind, hypervisor: Hypervisor, names: list[str]) -> Iterator[str]:
    def dump_definitions() -> dict[str, list[str]]:
        return {name: dump_persistent_xml(hypervisor, kind, name).splitlines() for name in names}

    change, expected_text = EDITS[kind]
    with TemporaryDirectory() as directory:
        stack, before = Stack(Path(directory), hypervisor.uri, is_tuned=True), dump_definitions()
        # Resource names differ from object names, so that Pulumi generates no references.
        program = import_resources(
            stack, kind.title(), {f"r{index}": name for index, name in enumerate(names)}
        )
        stack.assert_clean()
        for resource in program.values():
            port_groups = resource["properties"].get("portGroups", [])
            set_properties(
                resource,
                **{
                    key: port_groups + value if key == "portGroups" else value
                    for key, value in change.items()
                },
            )
        deploy_program(stack, program)
        stack.assert_clean()
        for name, lines in dump_definitions().items():
            changed = [line for line in difflib.ndiff(before[name], lines) if line[0] in "+-"]
            if not any(expected_text in line for line in changed):
                yield f"{kind}/{name}: the edit is missing"
            for line in changed:
                if expected_text not in line and line[1:].strip() not in ENCLOSING_TAGS:
                    yield f"{kind}/{name}: {line}"


def main(directory: Path) -> int:
    errors: list[str] = []
    definition_count = 0
    for kind in EDITS:
        for hypervisor, names in define_in_batches(kind, sorted((directory / kind).glob("*.xml"))):
            errors += find_round_trip_errors(kind, hypervisor, names)
            definition_count += len(names)
    print(
        "\n".join(errors)
        or f"{definition_count} definitions import clean, and an edit changes no other element"
    )
    return 1 if errors or not definition_count else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
