"""The floor's XML: the minimum that defines the same objects as the provider does."""

from string import ascii_lowercase

from .resources import (
    MEMORY_MIB,
    Domain,
    Entry,
    Network,
    Pool,
    Secret,
    Seed,
    Volume,
    get_volume_path,
)

_SPARE_PORTS = 8


def format_pool_xml(pool: Pool) -> str:
    target = f"<target><path>{pool.path}</path></target>"
    return f"<pool type='dir'><name>{pool.name}</name>{target}</pool>"


def format_volume_xml(
    name: str, format: str = "raw", size: int = 0, base: Volume | None = None
) -> str:
    backing = base and f"<path>{get_volume_path(base)}</path><format type='{base.format}'/>"
    return f"""
        <volume>
          <name>{name}</name><capacity>{size}</capacity><allocation>0</allocation>
          <target><format type='{format}'/></target>
          {f"<backingStore>{backing}</backingStore>" if backing else ""}
        </volume>"""


def format_network_xml(network: Network) -> str:
    # libvirt would assign the same bridge name to two networks that are defined concurrently.
    return f"""
        <network>
          <name>{network.name}</name><bridge name='floor{network.number}' stp='off'/>
          <ip address='{network.get_ip(1)}' prefix='24'>
            <dhcp><range start='{network.get_ip(2)}' end='{network.get_ip(254)}'/></dhcp>
          </ip>
        </network>"""


def format_dns_host_xml(ip: str, name: str) -> str:
    return f"<host ip='{ip}'><hostname>{name}</hostname></host>"


def format_entry_xml(entry: Entry) -> str:
    if entry.kind == "DnsRecord":
        return format_dns_host_xml(entry.ip, entry.hostname)
    return f"<host mac='{entry.mac}' name='{entry.hostname}' ip='{entry.ip}'/>"


def format_secret_xml(secret: Secret) -> str:
    usage = f"<usage type='iscsi'><target>{secret.name}</target></usage>"
    return f"<secret private='yes'>{usage}</secret>"


def format_disk_target(index: int) -> str:
    return f"vd{ascii_lowercase[index]}"


def format_disk_xml(volume: Volume, index: int) -> str:
    return f"""
        <disk type='file'>
          <driver type='{volume.format}'/><source file='{get_volume_path(volume)}'/>
          <target dev='{format_disk_target(index)}' bus='virtio'/>
        </disk>"""


def format_domain_xml(domain: Domain) -> str:
    devices = [format_disk_xml(volume, index) for index, volume in enumerate(domain.disks)]
    if domain.seed:
        devices.append(_format_cdrom_xml(domain.seed))
    if domain.network:
        source = f"<source network='{domain.network.name}'/>"
        devices.append(f"<interface type='network'>{source}<model type='virtio'/></interface>")
    # One more port for each of the USB and serial controllers, the balloon and the RNG.
    ports = "<controller type='pci' model='pcie-root-port'/>" * (len(devices) + 4 + _SPARE_PORTS)
    boot = "".join(f"<{name}>{value}</{name}>" for name, value in domain.boot_inputs.items())
    return f"""
        <domain type='qemu'>
          <name>{domain.name}</name><memory unit='MiB'>{MEMORY_MIB}</memory>
          <vcpu current='{domain.vcpu}'>{domain.max_vcpu or domain.vcpu}</vcpu>
          <os><type machine='q35'>hvm</type>{boot}</os>
          <features><acpi/><apic/></features><cpu mode='maximum'/>
          <devices>
            <controller type='pci' model='pcie-root'/>{ports}{"".join(devices)}
            <serial type='pty'/><video><model type='vga'/></video>
            <channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>
            <rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>
          </devices>
        </domain>"""


def _format_cdrom_xml(seed: Seed) -> str:
    return f"""
        <controller type='scsi' model='virtio-scsi'/>
        <disk type='file' device='cdrom'>
          <source file='{get_volume_path(seed)}'/><target dev='sdz' bus='scsi'/>
          <address type='drive' controller='0'/>
        </disk>"""
