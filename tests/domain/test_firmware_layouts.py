"""UEFI templates, Secure Boot and TPMs with the firmware layouts of different distributions."""

import json
import re
import shutil
from pathlib import Path

import pytest

from lab import Stack, wait_until
from lab.libvirt_versions import DEBIAN_13_VERSION, SYSTEM_VERSION
from lab.programs import (
    DEFAULT_POOL_PATH,
    declare_resource,
    declare_stopped_domain,
    deploy_program,
    set_properties,
)
from lab.version_proxy import VersionProxy

pytestmark = pytest.mark.version_dependent

OVMF_DIRECTORY = Path("/usr/share/OVMF")
DESCRIPTOR_DIRECTORY = "/usr/share/qemu/firmware"


def declare_uefi_domain(name, **properties):
    """Declares a running domain with no boot device, whose firmware writes to a console log."""
    consoles = [{"type": "serial", "logFile": f"/var/log/libvirt/{name}.log"}]
    defaults = {"name": name, "memory": "128MiB", "shutdownTimeout": "0s", "consoles": consoles}
    return declare_resource("Domain", **defaults | properties)


def get_loader_name(hypervisor, name):
    return Path(hypervisor.get_xml("domain", name, inactive=False).findtext("os/loader")).name


def assert_firmware_writes_variables(hypervisor, name):
    """With the wrong loader the firmware crashes, or keeps its variables in memory."""
    log = hypervisor.get_path(f"/var/log/libvirt/{name}.log")
    wait_until(f"the boot manager of {name}", lambda: b"BdsDxe" in log.read_bytes(), 240)
    nvram = hypervisor.get_xml("domain", name, inactive=False).find("os/nvram")
    content = hypervisor.get_path(nvram.text).read_bytes()
    has_changed = content != hypervisor.get_path(nvram.get("template")).read_bytes()
    has_boot_order = "BootOrder".encode("utf-16-le") in content
    assert (has_changed, has_boot_order) == (True, True)


def is_secure_boot_enforced(hypervisor, name):
    """With no boot device, the firmware tries to start the UEFI shell, which is unsigned."""
    log = hypervisor.get_path(f"/var/log/libvirt/{name}.log")
    pattern = rb"Security Violation|UEFI Interactive Shell"
    match = wait_until(f"the shell of {name}", lambda: re.search(pattern, log.read_bytes()), 240)
    return match[0] == b"Security Violation"


def remove_descriptors(hypervisor, pattern):
    """Removes the firmware descriptors that match `pattern`, on `hypervisor` only."""
    hypervisor.run_command("cp", "-a", DESCRIPTOR_DIRECTORY, "/run/descriptors")
    hypervisor.run_command("mount", "--bind", "/run/descriptors", DESCRIPTOR_DIRECTORY)
    for path in hypervisor.get_path("/run/descriptors").glob(pattern):
        path.unlink()


@pytest.mark.slow
def test_2_mib_templates_select_2_mib_loader(hypervisors, tmp_path):
    hypervisor = hypervisors(libvirt_version=SYSTEM_VERSION)
    stack = Stack(tmp_path / "stack", hypervisor.uri)
    hypervisor.run_command("cp", OVMF_DIRECTORY / "OVMF_VARS.ms.fd", f"{DEFAULT_POOL_PATH}/copy")
    resources = {
        "plain": declare_uefi_domain("plain", nvram={"template": f"{OVMF_DIRECTORY}/OVMF_VARS.fd"}),
        "keys": declare_uefi_domain(
            "keys", nvram={"template": f"{DEFAULT_POOL_PATH}/copy"}, secureBoot=True
        ),
    }
    deploy_program(stack, resources)
    for name, expected in {"plain": "OVMF_CODE.fd", "keys": "OVMF_CODE.ms.fd"}.items():
        assert get_loader_name(hypervisor, name) == expected
        assert_firmware_writes_variables(hypervisor, name)
    assert is_secure_boot_enforced(hypervisor, "keys")
    stack.assert_clean()


@pytest.mark.slow
def test_templates_select_matching_loader_in_fedora_layout(hypervisors, tmp_path):
    """Fedora prefers a 4 MiB build in qcow2 to its raw 2 MiB build."""
    hypervisor = hypervisors(libvirt_version=DEBIAN_13_VERSION)
    stack = Stack(tmp_path / "stack", hypervisor.uri)
    descriptor = json.loads(
        hypervisor.get_path(f"{DESCRIPTOR_DIRECTORY}/60-edk2-x86_64.json").read_text()
    )
    remove_descriptors(hypervisor, "*")
    hypervisor.get_path("/run/ovmf").mkdir()
    for priority, (suffix, image_format) in enumerate([("_4M.qcow2", "qcow2"), (".fd", "raw")]):
        for role, part in {"executable": "CODE", "nvram-template": "VARS"}.items():
            path = f"/run/ovmf/OVMF_{part}{suffix}"
            original = OVMF_DIRECTORY / Path(path).with_suffix(".fd").name
            shutil.copy(original, hypervisor.get_path("/run/original"))
            hypervisor.run_command(
                "qemu-img", "convert", "-fraw", f"-O{image_format}", "/run/original", path
            )
            descriptor["mapping"][role] = {"filename": path, "format": image_format}
        hypervisor.get_path(f"{DESCRIPTOR_DIRECTORY}/5{priority}.json").write_text(
            json.dumps(descriptor)
        )
    hypervisor.run_command("cp", "/run/ovmf/OVMF_VARS_4M.qcow2", f"{DEFAULT_POOL_PATH}/copy")
    templates = {"raw": "/run/ovmf/OVMF_VARS.fd", "qcow2": f"{DEFAULT_POOL_PATH}/copy"}
    deploy_program(
        stack, {n: declare_uefi_domain(n, nvram={"template": t}) for n, t in templates.items()}
    )
    for name, expected in {"raw": "OVMF_CODE.fd", "qcow2": "OVMF_CODE_4M.qcow2"}.items():
        assert get_loader_name(hypervisor, name) == expected
        assert_firmware_writes_variables(hypervisor, name)
    stack.assert_clean()


def test_template_without_matching_loader_fails_preview(stack, hypervisor):
    hypervisor.run_command("truncate", "--size=300K", f"{DEFAULT_POOL_PATH}/odd")
    web = declare_stopped_domain(name="web", nvram={"template": f"{DEFAULT_POOL_PATH}/odd"})
    stack.write_program({"web": web})
    assert "(raw, 300KiB) matches no UEFI firmware" in stack.run_preview(fails=True)

    set_properties(web, extraXml="<domain><os><loader>/srv/code.fd</loader></os></domain>")
    deploy_program(stack, {"web": web})
    assert get_loader_name(hypervisor, "web") == "code.fd"
    stack.assert_clean()


def test_secure_boot_without_enrolled_keys_fails_preview(stack, hypervisor):
    """Arch Linux has Secure Boot firmware, but no template with keys."""
    remove_descriptors(hypervisor, "*enrolled*")
    expected_error = "no UEFI firmware for `x86_64` with Secure Boot and enrolled keys"
    stack.write_program({"windows": declare_stopped_domain(guestOs="windows")})
    assert expected_error in stack.run_preview(fails=True)
    web = declare_stopped_domain(name="web")
    deploy_program(stack, {"web": web})
    set_properties(web, secureBoot=True)
    stack.write_program({"web": web})
    assert expected_error in stack.run_preview(fails=True)

    set_properties(web, nvram={"template": f"{OVMF_DIRECTORY}/OVMF_VARS_4M.ms.fd"})
    setup_mode = declare_stopped_domain(
        secureBoot=True, nvram={"template": f"{OVMF_DIRECTORY}/OVMF_VARS_4M.fd"}
    )
    deploy_program(stack, {"web": web, "setup-mode": setup_mode})
    assert get_loader_name(hypervisor, "web") == "OVMF_CODE_4M.secboot.fd"
    stack.assert_clean()


@pytest.mark.slow
def test_secure_boot_is_disabled_in_place(stack, hypervisor):
    web = declare_uefi_domain("web", secureBoot=True)
    deploy_program(stack, {"web": web})
    hypervisor.run_virsh("destroy", "web")
    consoles = declare_uefi_domain("edited")["properties"]["consoles"]
    set_properties(web, secureBoot=False, firmware="efi", consoles=consoles)
    command = re.search(
        r"`virsh [^`]*(start \S+ --reset-nvram)`", deploy_program(stack, {"web": web})
    )
    assert command
    # Only Debian 12's loader enforces the keys that remain in the NVRAM.
    hypervisor.run_virsh(
        command[1] if hypervisor.libvirt_version == SYSTEM_VERSION else "start web"
    )
    assert not is_secure_boot_enforced(hypervisor, "edited")
    stack.assert_clean()


def test_secure_boot_on_aarch64_selects_enrolled_firmware(stack, hypervisor):
    template = "/usr/share/AAVMF/AAVMF_VARS.ms.fd"
    inputs = {"arch": "aarch64", "secureBoot": True}
    resources = {
        "web": declare_uefi_domain("web", **inputs),
        "declared": declare_stopped_domain(name="declared", nvram={"template": template}, **inputs),
    }
    deploy_program(stack, resources)
    for name in resources:
        assert get_loader_name(hypervisor, name) == "AAVMF_CODE.ms.fd"
        nvram = hypervisor.get_xml("domain", name, inactive=False).find("os/nvram")
        assert nvram.get("template") == template
    stack.assert_clean()


@pytest.mark.parametrize(("version", "has_loader"), [("8.5", True), ("8.6", False)])
def test_old_libvirt_gets_an_explicit_secure_loader(hypervisors, tmp_path, version, has_loader):
    hypervisor = hypervisors(libvirt_version=SYSTEM_VERSION)
    with VersionProxy(hypervisor, tmp_path / "socket", version) as proxy:
        stack = Stack(tmp_path / "stack", proxy.uri)
        deploy_program(stack, {"web": declare_stopped_domain(name="web", secureBoot=True)})
        loader = hypervisor.get_xml("domain", "web").find("os/loader[@secure='yes']")
        assert (loader is not None) == has_loader
        stack.assert_clean()


def test_tpm_version_defaults_to_2_0_and_must_match_model(stack, hypervisor):
    tpms = {"tis": {"model": "tpm-tis"}, "old": {"version": "1.2"}}
    resources = {name: declare_stopped_domain(name=name, tpm=tpm) for name, tpm in tpms.items()}
    deploy_program(stack, resources)
    for name, expected in {"tis": "2.0", "old": "1.2"}.items():
        backend = hypervisor.get_xml("domain", name).find("devices/tpm[@model='tpm-tis']/backend")
        assert backend.get("version") == expected

    set_properties(resources["old"], tpm={"model": "tpm-crb", "version": "1.2"})
    stack.write_program(resources)
    assert "1.2 needs the `model` `tpm-tis`" in stack.run_preview(fails=True)
    stack.write_program({"arm": declare_stopped_domain(arch="aarch64", tpm={"model": "tpm-crb"})})
    assert "does not support the TPM model `tpm-crb`" in stack.run_preview(fails=True)
    set_properties(resources["old"], tpm={"model": "tpm-crb", "version": "2.0"})
    deploy_program(stack, resources)
    stack.assert_clean()
