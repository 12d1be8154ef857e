//! libvirt's calls for a live migration. The client drives it, so the hosts need no credentials for each other.

pub mod location;

use std::ffi::{CStr, CString, c_int};
use std::time::Duration;

use anyhow::{Context, Result};
use virt::connect::Connect;
use virt::domain::Domain;
use virt::sys;

use super::call::call_libvirt;
use super::error::check_return_code;
use super::object::read_xml;
use super::typed_parameters::TypedParameters;
use super::versions::MIGRATION_KEEPS_HOLES;
use super::{CopyDepth, DomainHandle, Host, OBJECT_NOT_FOUND, ObjectHandle, block_copy, parallel, readable_files};
use crate::xml::Element;

pub struct MigrationRequest {
    /// The definitions for the destination.
    pub live: Element,
    pub persistent: Element,
    /// The targets of the disks to copy, into existing volumes.
    pub copied_disks: Vec<String>,
    /// Those of them whose destination is a new raw file, which needs no zeros.
    pub sparse_disks: Vec<String>,
    pub depth: CopyDepth,
    pub uses_tls: bool,
    /// The destination as the source reaches it. By default the destination reports its host name.
    pub uri: Option<String>,
    pub mebibytes_per_second: Option<u64>,
}

/// The disk and memory bytes of a migration in progress.
pub struct MigrationProgress {
    pub processed_bytes: u64,
    pub remaining_bytes: u64,
    /// The memory follows the disks, and is not in `remaining_bytes` until then.
    pub is_copying_disks: bool,
}

/// Whether a live migration between the hosts can keep the holes of a raw file.
pub fn can_keep_holes(source: &Host, destination: &Host) -> Result<bool> {
    Ok([source.get_daemon_version()?, destination.get_daemon_version()?]
        .into_iter()
        .all(|version| MIGRATION_KEEPS_HOLES.contains(version)))
}

#[allow(unsafe_code, reason = "`virt` lacks the parameter for zero detection")]
fn call_migrate(domain: &Domain, destination: &Connect, request: &MigrationRequest, flags: u32) -> Result<()> {
    let (mut parameters, persistent) =
        (TypedParameters::new(), readable_files::encode_placeholder(&request.persistent));
    parameters.add_string(sys::VIR_MIGRATE_PARAM_DEST_XML, &request.live.to_string())?;
    parameters.add_string(sys::VIR_MIGRATE_PARAM_PERSIST_XML, &persistent.to_string())?;
    for (name, values) in [
        (sys::VIR_MIGRATE_PARAM_URI, request.uri.as_slice()),
        (sys::VIR_MIGRATE_PARAM_MIGRATE_DISKS, &request.copied_disks),
        (sys::VIR_MIGRATE_PARAM_MIGRATE_DISKS_DETECT_ZEROES, &request.sparse_disks),
    ] {
        values.iter().try_for_each(|value| parameters.add_string(name, value))?;
    }
    if let Some(rate) = request.mebibytes_per_second {
        parameters.add_u64(sys::VIR_MIGRATE_PARAM_BANDWIDTH, rate)?;
    }
    let (list, count) = (parameters.pointer, parameters.count.unsigned_abs());
    // SAFETY: the pointers outlive the call, and the caller owns the domain that it returns.
    let migrate = || unsafe {
        let arrived = sys::virDomainMigrate3(domain.as_ptr(), destination.as_ptr(), list, count, flags);
        if arrived.is_null() { -1 } else { sys::virDomainFree(arrived) }
    };
    call_libvirt("migrate the domain", || check_return_code(migrate())).map(drop)
}

impl DomainHandle {
    /// Migrates the guest from `source` to `destination`, where it stays paused, and undefines it on `source`.
    ///
    /// If the destination's last reply is lost, libvirt resumes the guest on the source. A guest that started by itself
    /// on the destination would then run twice.
    pub fn migrate_paused(&self, source: &Host, destination: &Host, request: &MigrationRequest) -> Result<()> {
        let disk_flag = match request.depth {
            _ if request.copied_disks.is_empty() => 0,
            CopyDepth::WholeChain => sys::VIR_MIGRATE_NON_SHARED_DISK,
            CopyDepth::TopLayer => sys::VIR_MIGRATE_NON_SHARED_INC,
        };
        let flags = sys::VIR_MIGRATE_LIVE
            | sys::VIR_MIGRATE_PAUSED
            | sys::VIR_MIGRATE_PERSIST_DEST
            | sys::VIR_MIGRATE_UNDEFINE_SOURCE
            | sys::VIR_MIGRATE_AUTO_CONVERGE
            | sys::VIR_MIGRATE_ABORT_ON_ERROR
            | disk_flag
            | if request.uses_tls { sys::VIR_MIGRATE_TLS } else { 0 };
        let (source_connect, destination_connect) =
            parallel::join(source, || source.get_copy_connection(), || destination.get_copy_connection())?;
        let _permit = block_copy::acquire_permit(source)?;
        let uuid = self.get_uuid()?;
        let domain = call_libvirt("look up the domain", || source_connect.lookup_domain_by_uuid(uuid))?;
        call_migrate(&domain, &destination_connect, request, flags)
    }

    /// The live definition without what is specific to this host, and with the CPU that the guest sees.
    pub fn get_migratable_xml(&self) -> Result<Element> {
        let flags = sys::VIR_DOMAIN_XML_SECURE | sys::VIR_DOMAIN_XML_MIGRATABLE;
        read_xml("read the migratable XML of the domain", || self.0.xml_desc(flags))?.context(OBJECT_NOT_FOUND)
    }

    pub fn set_max_downtime(&self, downtime: Duration) -> Result<()> {
        let milliseconds = downtime.as_millis().max(1).try_into()?;
        call_libvirt("set the migration's downtime", || self.0.migrate_set_max_downtime(milliseconds, 0))
    }

    /// `None` if the domain has no job.
    pub fn get_migration_progress(&self) -> Result<Option<MigrationProgress>> {
        let job = call_libvirt("read the migration's progress", || self.0.job_info())?;
        Ok((job.r#type != sys::VIR_DOMAIN_JOB_NONE as c_int).then(|| MigrationProgress {
            processed_bytes: job.data_processed.unwrap_or_default(),
            remaining_bytes: job.data_remaining.unwrap_or_default(),
            is_copying_disks: job.mem_total.unwrap_or_default() == 0,
        }))
    }

    #[allow(unsafe_code, reason = "`virt` does not wrap this call")]
    pub fn abort_migration(&self) -> Result<()> {
        // SAFETY: the domain outlives the call.
        let abort = || unsafe { sys::virDomainAbortJob(self.0.as_ptr()) };
        call_libvirt("abort the migration", || check_return_code(abort())).map(drop)
    }

    /// How long the guest ran during its completed migration. `None` if libvirt no longer has the statistics.
    #[allow(unsafe_code, reason = "`virt` builds a `Vec` from the null pointer of an empty result")]
    pub fn get_migration_running_time(&self) -> Result<Option<Duration>> {
        let (mut job_type, mut statistics, flags) = (0, TypedParameters::new(), sys::VIR_DOMAIN_JOB_STATS_COMPLETED);
        let (list, count) = (&mut statistics.pointer, &mut statistics.count);
        // SAFETY: libvirt allocates the list and sets `count`.
        let mut query = || unsafe { sys::virDomainGetJobStats(self.0.as_ptr(), &mut job_type, list, count, flags) };
        call_libvirt("read the migration's statistics", || check_return_code(query()))?;
        let durations = statistics.get_u64(c"time_elapsed").zip(statistics.get_u64(c"downtime"));
        Ok(durations.map(|(elapsed, downtime)| Duration::from_millis(elapsed.saturating_sub(downtime))))
    }

    pub fn resume_domain(&self) -> Result<()> {
        call_libvirt("resume the domain", || self.0.resume())
    }
}

#[allow(unsafe_code, reason = "`virt` does not wrap these calls")]
impl Host<'_> {
    /// Whether this host can provide `cpu` to a guest with the architecture, machine and type of `domain`.
    pub fn is_cpu_compatible(&self, domain: &Element, cpu: &Element) -> Result<bool> {
        let [arch, machine, virt_type] = ["os/type/@arch", "os/type/@machine", "@type"]
            .map(|xpath| CString::new(domain.get_value(xpath).unwrap_or_default()));
        let (arch, machine, virt_type, cpu) = (arch?, machine?, virt_type?, CString::new(cpu.to_string())?);
        let result = self.call_libvirt("compare the CPUs", |connect| {
            let [arch, machine, virt_type, cpu] = [&arch, &machine, &virt_type, &cpu].map(|text| text.as_ptr());
            // SAFETY: the connection and the strings outlive the call.
            check_return_code(unsafe {
                sys::virConnectCompareHypervisorCPU(
                    connect.as_ptr(),
                    std::ptr::null(),
                    arch,
                    machine,
                    virt_type,
                    cpu,
                    0,
                )
            })
        })?;
        Ok(result != sys::VIR_CPU_COMPARE_INCOMPATIBLE as usize)
    }

    /// The free memory in bytes, including the page cache.
    pub fn get_available_memory(&self) -> Result<u64> {
        const FIELD_COUNT: usize = 4;
        let mut fields = [sys::virNodeMemoryStats { field: [0; 80], value: 0 }; FIELD_COUNT];
        let mut count = FIELD_COUNT as c_int;
        self.call_libvirt("read the host's free memory", |connect| {
            let all_cells = sys::VIR_NODE_MEMORY_STATS_ALL_CELLS;
            // SAFETY: `fields` has `count` items, and both outlive the call.
            check_return_code(unsafe {
                sys::virNodeGetMemoryStats(connect.as_ptr(), all_cells, fields.as_mut_ptr(), &mut count, 0)
            })
        })?;
        // SAFETY: libvirt terminates each name, and an unused one is all zeros.
        let is_available =
            |field: &&sys::virNodeMemoryStats| unsafe { CStr::from_ptr(field.field.as_ptr()) != c"total" };
        Ok(fields.iter().filter(is_available).map(|field| field.value * 1024).sum())
    }
}
