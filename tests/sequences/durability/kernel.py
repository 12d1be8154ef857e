"""A minimal kernel that handles ACPI shutdown requests and PCI hot-unplug requests.

Without a guest, QEMU completes neither, and Linux takes seconds to boot under emulation. The code
runs in real mode on the machine type `pc`, and polls the ACPI registers at each timer interrupt.
"""

from lab import Hypervisor, wait_until

KERNEL_PATH = "/var/lib/libvirt/acpi-kernel"

_CODE = [
    "ba0206 b80001 ef",  # out 0x602, 0x100: enable the power button event
    "fb f4",  # poll: sti; hlt
    "66b901000000",  # mov ecx, 1: the number of PCI buses
    "49 ba10ae 6689c8 66ef",  # bus: out 0xae10, --ecx: select the bus
    "b204 66ed",  # in eax, 0xae04: the slots with an unplug request
    "b208 66ef",  # out 0xae08, eax: eject the first one
    "85c9 75eb",  # loop to bus
    "ba0006 ed f6c401 74da",  # jump to poll unless port 0x600 has the power button event
    "b204 b80020 ef ebd2",  # out 0x604, 0x2000: power off
]


def install_kernel(hypervisor: Hypervisor) -> None:
    """QEMU loads a file with no Linux header by the oldest boot protocol, and enters at 512."""
    image = bytes(512) + bytes.fromhex(" ".join(_CODE))
    hypervisor.get_path(KERNEL_PATH).write_bytes(image.ljust(4096, b"\0"))


def wait_until_booted(hypervisor: Hypervisor, domain_name: str) -> None:
    """QEMU discards a shutdown request until the kernel has enabled the power button event."""
    command = ("qemu-monitor-command", domain_name, "--hmp", "i /h 0x602")
    wait_until(f"{domain_name} to boot", lambda: hypervisor.run_virsh(*command).endswith("0x0100"))
