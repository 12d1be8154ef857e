//! Determines a volume's format without trusting a header that a guest could have written.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::lookup::ResolvedVolume;
use super::record::VolumeRecord;
use super::usage;
use super::usage::normalize_path;
use crate::image;
use crate::image::DiskFormat;
use crate::libvirt::Host;

/// The probed formats, other than qcow2, whose headers cannot reference another file.
const SELF_CONTAINED_FORMATS: [&str; 4] = ["raw", "vdi", "vpc", "vhdx"];

/// Enough for a qcow2 header with its extensions and the name of its backing file.
pub const HEADER_BYTES: u64 = 4096;

impl ResolvedVolume {
    /// Whether the qcow2 `header` references only the recorded backing file. Without a record, any single one matches.
    fn has_recorded_backing(&self, header: &[u8]) -> bool {
        let Some(name) = image::read_sole_backing_name(header) else { return false };
        let path = Path::new(self.get_path()).with_file_name(name);
        self.record.as_ref().is_none_or(|record| {
            record.backing_path.as_deref().is_some_and(|recorded| {
                recorded == name || Some(recorded) == path.to_str().map(normalize_path).as_deref()
            })
        })
    }

    /// Whether the file's format differs from its record, or it has become an overlay, by a change that no guest can make.
    pub fn detect_replacement(&self, host: &Host) -> Result<bool> {
        // An interrupted copy can leave anything in a placeholder.
        let is_placeholder = self.get_move_origin().is_some_and(|origin| origin.placeholder.is_some());
        let Some(record) = self.record.as_ref().filter(|_| self.is_file() && !is_placeholder) else { return Ok(false) };
        Ok(match record.format {
            DiskFormat::Raw => self.get_probed_format() != "raw" && self.get_capacity("raw") < record.raw_bytes,
            DiskFormat::Qcow2 if record.backing_path.is_none() && self.definition.has_path("backingStore/path") => true,
            // libvirt's probe dates from the pool's last refresh.
            DiskFormat::Qcow2 => {
                self.get_probed_format() != "qcow2"
                    && !image::is_qcow2(&self.handle.download_header(host, image::HEADER_LENGTH)?)
            }
        })
    }

    /// The format in the record, or else in this stack's state.
    fn get_stored_format(&self, host: &Host) -> Option<DiskFormat> {
        let format = host.get_managed_volume(self.get_key()).and_then(|managed| managed.trusted_format);
        let is_outdated = |record: &&VolumeRecord| {
            self.is_replaced && record.format == DiskFormat::Qcow2 && format == Some(DiskFormat::Raw)
        };
        let Some(record) = self.record.as_ref().filter(|record| !is_outdated(record)) else {
            return format.filter(|format| *format == DiskFormat::Raw || self.get_probed_format() == "qcow2");
        };
        let backing_path = self.definition.get_value("backingStore/path").map(normalize_path);
        let has_recorded_backing = backing_path.is_none() || backing_path == record.backing_path;
        Some(record.format).filter(|format| !self.is_replaced && (*format == DiskFormat::Raw || has_recorded_backing))
    }

    /// The format that the host's domains declare for this volume. A writable raw disk takes precedence.
    pub fn find_declared_format(&self, host: &Host) -> Result<Option<String>> {
        let (domains, locations) = (usage::load_domains(host)?, self.list_locations()?);
        let guests = domains.iter().filter(|domain| !domain.handle.is_copy_domain());
        let disks = guests.flat_map(|domain| &domain.references).filter(|disk| locations.contains(&disk.location));
        let formats: Vec<_> = disks.filter_map(|disk| Some((disk.format.as_deref()?, disk.is_writable))).collect();
        if formats.contains(&("raw", true)) {
            return Ok(Some("raw".to_owned()));
        }
        Ok(formats.iter().find(|(format, _)| *format == self.get_probed_format()).map(|(format, _)| format.to_string()))
    }

    /// The format for sizes and outputs. It may be a probed format, so it must not be passed to QEMU.
    pub fn get_format(&self, host: &Host) -> Result<String> {
        let known_format = match self.get_stored_format(host) {
            Some(format) => Some(format.to_string()),
            None if self.get_probed_format() == "raw" => None,
            None => self.find_declared_format(host)?,
        };
        Ok(known_format.unwrap_or_else(|| self.get_probed_format().to_owned()))
    }

    /// Accepts a disk's `declared` format, unless the host shows that a guest could have written the volume's header.
    pub fn verify_declared_format(&self, host: &Host, declared: &str) -> Result<()> {
        if declared == "raw" || !self.is_file() || self.is_created_in_this_run(host) {
            return Ok(());
        }
        let (path, is_recorded) =
            (self.get_path(), self.record.as_ref().is_some_and(|record| record.format == DiskFormat::Qcow2));
        ensure!(
            self.find_declared_format(host)?.as_deref() != Some("raw"),
            "a guest has `{path}` as a writable raw disk, and so can have written its {declared} header. Detach it there first"
        );
        if is_recorded {
            self.get_verified_format(host).map_err(|error| {
                let command = VolumeRecord::format_removal_command(host, path);
                error
                    .context(format!("`{path}` no longer matches its record; if you changed it, run `{command}` first"))
            })?;
        }
        Ok(())
    }

    /// The format to pass to QEMU. A probed format is accepted only if the header references no other file.
    pub fn get_verified_format(&self, host: &Host) -> Result<String> {
        let stored = self.get_stored_format(host);
        // A guest can have written the header of an existing qcow2 volume too, if that was ever attached as raw.
        if stored == Some(DiskFormat::Raw) || !self.is_file() || (stored.is_some() && self.is_created_in_this_run(host))
        {
            return Ok(stored.unwrap_or(DiskFormat::Raw).to_string());
        }
        if let Some(format) = self.find_declared_format(host)? {
            return Ok(format);
        }
        let (header, path) = (self.handle.download_header(host, HEADER_BYTES)?, self.get_path());
        if image::is_qcow2(&header) {
            ensure!(
                !image::has_external_file(&header) || (stored.is_some() && self.has_recorded_backing(&header)),
                "the header of `{path}` refers to another file, and nothing records that it should, so a guest may \
                 have written that header. If it is a real overlay, set `format` to `qcow2` on the disk or on an \
                 imported Volume. If it is a raw disk, set `format` to `raw` there, and remove `baseVolumeId`"
            );
            return Ok("qcow2".to_owned());
        }
        match self.get_probed_format() {
            "qcow2" => Ok("raw".to_owned()),
            format if SELF_CONTAINED_FORMATS.contains(&format) => Ok(format.to_owned()),
            format => bail!(
                "`{path}` has a {format} header, which refers to another file or may do so, and a guest may have written \
                 it. If it is a raw disk, set the disk's `format` to `raw`. Otherwise convert it with `qemu-img convert \
                 -O qcow2`, or attach it in `extraXml`"
            ),
        }
    }
}
