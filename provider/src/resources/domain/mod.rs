mod addresses;
mod attachments;
mod consoles;
mod cpu;
mod definition;
mod disks;
mod display;
mod filesystems;
mod firmware;
mod first_boot;
mod guest_os;
mod host_devices;
mod host_support;
mod interfaces;
mod live;
mod machine;
pub mod migration;
mod pending_changes;
mod platform;
mod power;
mod preview;
mod reservations;
mod size;
pub mod snapshots;
mod start_checks;
mod update;
mod update_checks;
mod updater;

use anyhow::Result;
use consoles::DomainConsole;
use cpu::{DomainCpu, DomainMemoryBacking};
use disks::DomainDisk;
use disks::writers::Phase;
use display::{DomainGraphics, DomainVideo};
use filesystems::DomainFilesystem;
use firmware::{DomainBootDevice, DomainFirmware, DomainNvram, DomainTpm};
use guest_os::DomainGuestOs;
use host_devices::DomainHostDevice;
use interfaces::DomainNetworkInterface;
use machine::{DomainType, MachineType};
use migration::departure::Departure;
use migration::settings::DomainMigration;
use pending_changes::PendingChanges;
use platform::{DomainSmbios, DomainWatchdog};
use property_schema::{Int, PartialInputs, PropertyType, ValidationErrors};
use pulumi_provider::{Map, Value};
use reservations::Reservations;

use crate::framework::driver::Operation;
use crate::framework::executor::PlannedUpdate;
use crate::framework::lifecycle::DefinedObject;
use crate::framework::resource::{Resource, ResourceUpdate};
use crate::framework::restart::RestartPolicy;
use crate::framework::{extra_xml, lifecycle};
use crate::libvirt::migration::location::has_authoritative_copy;
use crate::libvirt::{DomainHandle, Host, LookupResult, ObjectHandle, parallel};
use crate::storage::moves::planned::list_moves_of_guest;
use crate::types::{DurationValue, HostPath, HostUri, Name, Size, XmlText};
use crate::xml::{Element, Fragment, Layer};

/// A virtual machine. Its UUID, MAC addresses and disks are preserved across updates.
///
/// With only `memory` and a disk it boots a stock cloud image: on x86 it is a q35 machine with ACPI, virtio devices, a
/// serial console, a random number generator, a guest agent channel and spare hot-plug ports.
#[derive(PropertyType)]
pub struct Domain {
    /// The hypervisor: a libvirt URI, or `[user@]name[:port]` for SSH. A different one migrates the guest: live if it
    /// runs, and offline if not. Its volumes and networks need the same `host`.
    #[property(migrate, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The domain's name on the hypervisor.
    #[property(restart, keep, observed, unset = "the resource's name with a random suffix")]
    name: Option<Name>,
    /// A one-line title, which `virsh list --title` and management tools show next to the name.
    #[property(live, xml = "title")]
    title: Option<String>,
    /// A free-text description, which may have several lines.
    #[property(live, xml = "description")]
    description: Option<XmlText>,
    #[property(restart, keep, xml = "@guestOs", default = "linux")]
    guest_os: Option<DomainGuestOs>,
    #[property(restart, keep, xml = "@type", unset = "`kvm` where the hypervisor offers it, and else `qemu`")]
    r#type: Option<DomainType>,
    /// The CPU architecture, such as `x86_64`.
    #[property(replace, keep, xml = "os/type/@arch", unset = "that of the hypervisor")]
    arch: Option<String>,
    /// The QEMU machine type, such as `q35`, `pc` or `pc-q35-7.2`. An unversioned type is pinned to the latest version
    /// at the time it is set.
    #[property(restart, keep, xml = "os/type/@machine", unset = "`q35` on x86, `virt` on ARM and RISC-V")]
    machine: Option<MachineType>,
    /// The number of vCPUs. vCPU hot-plug and hot-unplug work up to the `maxVcpu` that the guest booted with.
    #[property(live, keep, xml = "vcpu/@current", unset = "1, or all of `cpu.topology`")]
    vcpu: Option<Int<1, 4096>>,
    /// The maximum number of vCPUs, which limits vCPU hot-plug.
    #[property(restart, keep, xml = "vcpu", unset = "the same as `vcpu`")]
    max_vcpu: Option<Int<1, 4096>>,
    /// The memory size, such as `2GiB`. Ballooning resizes it live, up to the `maxMemory` that the guest booted with.
    #[property(live, keep, xml = "currentMemory", unset = "`1GiB`")]
    memory: Option<Size>,
    /// The maximum memory size, which limits a live resize. The guest's balloon driver withholds the amount above
    /// `memory`.
    #[property(restart, keep, xml = "memory", unset = "the same as `memory`")]
    max_memory: Option<Size>,
    /// The guest's CPU model and topology.
    #[property(restart, xml = ".", unset = "all features of the hypervisor's CPU")]
    cpu: Option<DomainCpu>,
    /// The memory backing, such as huge pages or shared memory.
    #[property(restart, xml = "memoryBacking", unset = "normal pages")]
    memory_backing: Option<DomainMemoryBacking>,

    #[property(
        restart,
        keep,
        xml = "@firmware",
        unset = "`efi` with `secureBoot` or `nvram` and on aarch64, else `bios`"
    )]
    firmware: Option<DomainFirmware>,
    /// Whether UEFI Secure Boot is enabled, with the standard keys enrolled. Keys are enrolled only in a new NVRAM, so
    /// it cannot be enabled on a domain that already uses UEFI.
    #[property(restart, keep, xml = "@secureBoot", unset = "false")]
    secure_boot: Option<bool>,
    /// The NVRAM, which stores the UEFI variables.
    #[property(restart, xml = "os/nvram", unset = "one that matches the firmware")]
    nvram: Option<DomainNvram>,
    /// The TPM. `{}` adds an emulated TPM 2.0.
    #[property(restart, anchor, xml = "devices/tpm")]
    tpm: Option<DomainTpm>,
    /// The device types to boot from, in order.
    #[property(restart, keep, xml = "os/boot/@dev", unset = "`hd`, then `cdrom`")]
    boot_order: Option<Vec<DomainBootDevice>>,
    /// The path on the hypervisor of a kernel for direct kernel boot, which bypasses the disk's boot loader.
    #[property(restart, xml = "os/kernel")]
    kernel: Option<HostPath>,
    /// The path on the hypervisor of the initial RAM disk for `kernel`.
    #[property(restart, xml = "os/initrd")]
    initrd: Option<HostPath>,
    /// The command line for `kernel`.
    #[property(restart, xml = "os/cmdline")]
    cmdline: Option<String>,

    /// The disks and CD-ROM drives. SATA and IDE do not support hot-plug, so adding or removing a disk there requires a
    /// restart. Neither removing a disk nor deleting the domain deletes a volume or a file.
    #[property(live, xml = "devices/disk")]
    disks: Option<Vec<DomainDisk>>,
    /// The network interfaces.
    #[property(live, xml = "devices/interface")]
    network_interfaces: Option<Vec<DomainNetworkInterface>>,
    /// The text consoles. `virsh console` opens the first.
    #[property(restart, xml = "devices/terminal", default = r#"[{"type": "serial"}]"#, unset = "one serial console")]
    consoles: Option<Vec<DomainConsole>>,
    /// Shared directories of the hypervisor that the guest can mount.
    #[property(restart, xml = "devices/filesystem")]
    filesystems: Option<Vec<DomainFilesystem>>,
    /// The graphical console (VNC or SPICE). `{}` adds VNC on the hypervisor's loopback address.
    #[property(restart, anchor, xml = "devices/graphics")]
    graphics: Option<DomainGraphics>,
    /// The video adapter.
    #[property(restart, xml = "devices/video", unset = "VGA on x86")]
    video: Option<DomainVideo>,
    /// Devices of the hypervisor that are passed through to the guest.
    #[property(restart, xml = "devices/hostdev")]
    host_devices: Option<Vec<DomainHostDevice>>,
    /// The watchdog device. `{}` adds one that resets the guest.
    #[property(restart, anchor, xml = "devices/watchdog")]
    watchdog: Option<DomainWatchdog>,
    /// The SMBIOS (DMI) system information that the guest reads.
    #[property(restart, anchor, xml = "sysinfo[@type=smbios]", resets = "os/smbios", sets = "os/smbios/@mode=sysinfo")]
    smbios: Option<DomainSmbios>,
    /// The id of a CloudInitDisk, which is attached in a dedicated CD-ROM drive. Adding the drive requires a restart.
    #[property(live, anchor, xml = "devices/seed/@volumeId")]
    cloud_init_disk_id: Option<String>,
    /// The id of an Ignition. The guest reads it from QEMU's fw_cfg device, or on s390x and POWER from a dedicated
    /// disk.
    #[property(restart, anchor, xml = "firstBoot/ignition/@volumeId")]
    ignition_id: Option<String>,
    /// The id of a Combustion. The guest reads it from QEMU's fw_cfg device, which s390x and POWER lack.
    #[property(restart, anchor, xml = "firstBoot/combustion/@volumeId")]
    combustion_id: Option<String>,
    #[property(restart, observed)]
    extra_xml: Option<Fragment>,

    /// Whether the domain is running. A stop is a graceful shutdown, followed by a force off: see `shutdownTimeout`.
    #[property(live, keep, observed, default = "true", unset = "started when it is created, and then unmanaged")]
    running: Option<bool>,
    /// Whether the domain starts when the hypervisor boots.
    #[property(live, keep, observed, default = "false")]
    autostart: Option<bool>,
    #[property(free, default = "restart")]
    restart_policy: RestartPolicy,
    /// The timeout for a graceful shutdown, a hot-unplug or a memory resize. When it expires, a delete or `running:
    /// false` forces the domain off with a warning. A restart never does: the update fails, and the next one retries.
    #[property(free, default = "60s")]
    shutdown_timeout: DurationValue,
    /// The timeout for the IP addresses of interfaces with `waitForIp`. When it expires, the operation fails and the
    /// domain is kept.
    #[property(free, default = "5m")]
    ip_timeout: DurationValue,
    /// How a change of `host` moves the guest. Changing these settings alone does nothing.
    #[property(free, unset = "live, and encrypted with TLS")]
    migration: Option<DomainMigration>,

    /// The address of the first interface with `waitForIp`, or else of the first that has one. Empty if none is known.
    #[property(output)]
    ip_address: String,
    /// Whether the persistent definition has a change that takes effect at the domain's next start.
    #[property(output)]
    restart_pending: bool,
    /// The TCP port of `graphics`, while the domain is running.
    #[property(output)]
    graphics_port: Option<Int<0, 65535>>,
    #[property(private, secret, stored_as = "__layer")]
    layer: Option<Layer>,
}

impl Domain {
    fn list_disks(&self) -> &[DomainDisk] {
        self.disks.as_deref().unwrap_or_default()
    }

    /// Also removes its reservations, if `domain` no longer exists.
    fn delete_domain(&self, host: &Host, domain: Option<DomainHandle>) -> Result<()> {
        let live = domain.as_ref().map(ObjectHandle::get_live_xml).transpose()?.flatten();
        if let Some(live) = &live {
            disks::records::record_first_use(host, &[live])?;
            disks::records::record_detached_layers(host, self.list_disks(), live, &Element::default())?;
        }
        if let Some(domain) = domain.as_ref().filter(|domain| domain.was_running_at_lookup()) {
            power::stop_domain(host, domain, self.shutdown_timeout)?;
        }
        let abandoned_moves = live.map_or(Ok(Vec::new()), |live| migration::record_final_disks(host, &live))?;
        let reservations = Reservations::from_state(host, self)?;
        reservations.remove_old_entries()?;
        domain
            .map_or(Ok(()), |domain| self.undefine_domain(host, &domain))
            .inspect_err(|_| reservations.restore_old_entries())?;
        migration::complete_abandoned_moves(host, &abandoned_moves)
    }

    fn undefine_domain(&self, host: &Host, domain: &DomainHandle) -> Result<()> {
        let Some(definition) = domain.get_persistent_xml()? else { return Ok(()) };
        snapshots::domain_hooks::prepare_for_undefine(host, &definition)?;
        firmware::undefine_domain_and_nvram(host, domain, &definition, self)
    }

    fn has_extra_xml(&self, xpath: &str) -> bool {
        self.extra_xml.as_ref().is_some_and(|fragment| fragment.0.has_path(xpath))
    }

    fn list_interfaces(&self) -> &[DomainNetworkInterface] {
        self.network_interfaces.as_deref().unwrap_or_default()
    }
}

impl Resource for Domain {
    const KIND: &'static str = "domain";
    const IS_MIGRATABLE: bool = true;
    const NOT_FOUND_WARNING: Option<&'static str> = Some(
        "the domain no longer exists on this host, and the next `pulumi up` creates it again. If it has migrated, that \
         starts a second copy of the guest; set its `host` to the new hypervisor instead, before any refresh is saved, or \
         import it from there",
    );

    fn validate_inputs(domain: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        if domain.kernel.is_none() && !domain.is_unresolved(Self::KEYS.kernel) {
            for (input, is_set) in
                [(Self::KEYS.initrd, domain.initrd.is_some()), (Self::KEYS.cmdline, domain.cmdline.is_some())]
            {
                if is_set {
                    errors.add_error(input, "does nothing without `kernel`; set that, or remove it");
                }
            }
        }
        extra_xml::validate_fragment(domain.extra_xml.as_ref(), "domain", &[], errors);
        for validate in [
            size::validate_inputs,
            cpu::validate_inputs,
            firmware::validate_inputs,
            display::validate_inputs,
            filesystems::validate_inputs,
            host_devices::validate_inputs,
        ] {
            validate(domain, errors);
        }
        disks::validate_inputs(domain, errors);
        first_boot::validate_inputs(domain, errors);
        interfaces::validate_inputs(domain, errors);
        definition::validate_extra_xml(domain, errors);
    }

    fn classify_changes(update: &mut ResourceUpdate<Self>) {
        update_checks::classify_changes(update);
    }

    fn validate_update(host: &Host, update: &mut ResourceUpdate<Self>, errors: &mut ValidationErrors) -> Result<()> {
        update_checks::validate_update(host, update, errors)
    }

    fn preview_create(host: &Host, domain: &PartialInputs<Self>) -> Result<()> {
        preview::preview_create(host, domain)
    }

    fn preview_update(host: &Host, update: &ResourceUpdate<Self>) -> Result<()> {
        preview::preview_update(host, update)
    }

    fn create_object(&self, operation: &Operation) -> Result<()> {
        let (name, power) = (self.name.as_deref().unwrap_or_default(), [self.running, self.autostart]);
        // A domain left by a killed run also uses the disks and addresses, so a name conflict is reported first.
        let validate_disks = |definition: extra_xml::Definition| {
            Ok((
                disks::writers::validate_new_disks(operation.host, &Element::default(), &definition.xml, Phase::Apply)?,
                definition,
            ))
        };
        let (volume_lock, definition) =
            definition::build_definition(operation.host, self).and_then(validate_disks).map_err(|error| {
                lifecycle::find_name_conflict::<DomainHandle>(operation.host, name, power).unwrap_or(error)
            })?;
        disks::records::record_first_use(operation.host, &[&definition.xml])?;
        interfaces::validate_new_vlans(operation.host, &definition.xml)?;
        let mut address_waiter = addresses::AddressWaiter::from_interfaces(operation.host, self, &definition.xml)?;
        let reservations = Reservations::new().with_desired(operation.host, self, &definition.xml, |_, _| None)?;
        let finish_create = |domain: &DomainHandle, running| {
            let add_error_context = |error| interfaces::add_start_error_context(operation.host, domain, error);
            let mut start = || match running {
                true => {
                    address_waiter.record_stale_leases().and_then(|()| domain.start_object().map_err(add_error_context))
                }
                false => Ok(()),
            };
            // The generic rollback keeps the NVRAM file that a failed start may have created.
            reservations
                .add_new_entries()
                .and_then(|()| start().inspect_err(|_| reservations.remove_new_entries()))
                .inspect_err(|_| {
                    drop(domain.force_stop_object().and_then(|()| self.undefine_domain(operation.host, domain)))
                })
        };
        let domain = lifecycle::create_object(operation, definition, power, finish_create)?;
        drop(volume_lock);
        address_waiter.wait_for_addresses(&domain)
    }

    fn read_object(host: &Host, id: &str, previous: &Self) -> Result<LookupResult<(String, Self)>> {
        let found = DefinedObject::<DomainHandle>::find_with_power_settings(host, id)?;
        if let LookupResult::NotFound = found
            && let Some((destination, _)) = migration::find_destination(host, id)?
        {
            let reason = format!("it has migrated to {}; run `pulumi up` with that as its `host`", destination.uri);
            return Ok(LookupResult::Unavailable(reason));
        }
        found.try_map(|(domain, power)| {
            let (base, extra_xml) = extra_xml::split_definition(&domain.persistent_xml, previous.layer.as_ref());
            let mut view = definition::normalize_xml(&base);
            platform::remove_implicit_watchdog(&mut view, &domain.persistent_xml, previous);
            disks::annotate_volume_ids(host, &mut view, previous)?;
            firmware::normalize_declared_template(&mut view, previous);
            first_boot::annotate_volume_ids(host, &mut view, previous)?;
            let networks = interfaces::annotate_network_ids(host, &mut view, previous)?;
            let (id, mut actual): (_, Self) = domain.read_properties(&view, power)?;
            actual.name = domain.persistent_xml.get_value("name").map(|name| Name(name.to_owned()));
            (actual.extra_xml, actual.layer) = (extra_xml, previous.layer.clone());
            reservations::read_reservations(&networks, &mut actual, previous)?;
            if actual.running == Some(true) {
                let has_graphics = actual.graphics.is_some();
                let read_runtime_state = || {
                    Ok((
                        PendingChanges::from_domain(&domain.handle)?,
                        if has_graphics { domain.handle.get_live_xml()? } else { None },
                    ))
                };
                let read_addresses = || addresses::read_ip_addresses(&domain.handle, &networks, &mut actual, previous);
                let ((), (pending, live)) = parallel::join(host, read_addresses, read_runtime_state)?;
                (actual.restart_pending, actual.graphics_port) =
                    (pending.has_changes(), live.as_ref().and_then(display::get_graphics_port));
            }
            Ok((id, actual))
        })
    }

    fn plan_update<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Self>) -> Result<PlannedUpdate<'a>> {
        update::plan_update(operation, update)
    }

    fn plan_move<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Self>) -> Result<PlannedUpdate<'a>> {
        migration::plan_move(operation, update)
    }

    fn finish_move(host: &Host, update: &ResourceUpdate<Self>) {
        migration::delete_departure_records(host, update);
    }

    fn has_left_host(&self, previous_host: &Host, host: &Host, id: &str) -> Result<bool> {
        has_authoritative_copy(host, previous_host, id)
    }

    fn list_move_origins(host: &Host, id: &str) -> Vec<HostUri> {
        list_moves_of_guest(host, id).into_iter().map(|planned| planned.origin).collect()
    }

    fn migrate_outputs(inputs: &Map, outputs: &mut Map) {
        platform::remove_implicit_watchdog_output(inputs, outputs);
    }

    fn register_with_run(host: &Host, update: &ResourceUpdate<Self>) {
        attachments::add_stored_attachments(host, &update.id, &update.current);
        snapshots::domain_hooks::register_domain_update(host, update);
    }

    fn describe_drift(stored: &Self, actual: &Self) -> Map {
        disks::drift::describe_drift(stored, actual)
    }

    fn delete_object(&self, host: &Host, id: &str) -> Result<()> {
        let find_domain = || DomainHandle::find_by_uuid_or_name(host, id);
        let (mut domain, departure) = host.join_if_high_latency(find_domain, || Departure::read_record(host, id))?;
        if departure.is_some() {
            let destination = migration::settle_before_delete(host, id)?;
            if let Some(destination) = &destination {
                self.delete_domain(destination, DomainHandle::find_by_uuid_or_name(destination, id)?)?;
            }
            Departure::delete_record(host, id)?;
            domain = find_domain()?;
        }
        self.delete_domain(host, domain)
    }

    fn exists_on_host(&self, host: &Host, id: &str) -> Result<bool> {
        Ok(DomainHandle::find_by_uuid_or_name(host, id)?.is_some())
    }

    fn remove_default_inputs(&mut self) {
        // Order matters: earlier functions read values that later ones remove.
        for remove_defaults in [
            cpu::remove_default_inputs,
            size::remove_default_inputs,
            machine::remove_default_inputs,
            firmware::remove_default_inputs,
            display::remove_default_inputs,
            filesystems::remove_default_inputs,
            host_devices::remove_default_inputs,
        ] {
            remove_defaults(self);
        }
        // A list with a device that no input describes is left unmanaged.
        self.disks.take_if(|disks| !disks.iter_mut().all(DomainDisk::remove_default_inputs));
        self.network_interfaces
            .take_if(|interfaces| !interfaces.iter_mut().all(DomainNetworkInterface::remove_default_inputs));
    }

    fn add_non_default_inputs(&self, host: &Host, inputs: &mut Map) -> Result<()> {
        let Some(Value::List(interface_inputs)) = inputs.get_mut(Self::KEYS.network_interfaces) else { return Ok(()) };
        for (interface, fields) in self.list_interfaces().iter().zip(interface_inputs) {
            if let (Some(mac), Value::Object(fields)) = (interface.mac, fields)
                && (!mac.has_qemu_oui() || interface.has_mac_reservation(host)?)
            {
                fields.insert(DomainNetworkInterface::KEYS.mac.to_owned(), mac.to_value());
            }
        }
        Ok(())
    }
}
