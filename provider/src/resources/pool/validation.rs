//! Which inputs each type of pool requires and allows.

use PoolType::{Dir, Disk, Fs, Iscsi, IscsiDirect, Logical, Netfs, Rbd, Scsi, Zfs};
use property_schema::{PartialInputs, PropertyObject, ValidationErrors};
use pulumi_provider::{Path, Value};

use super::{Pool, PoolSource};
use crate::storage::pool_type::PoolType;

/// An input that only some pool types support.
struct InputRule {
    /// The keys of the input's path.
    keys: &'static [&'static str],
    required_for: &'static [PoolType],
    optional_for: &'static [PoolType],
    /// Completes "give …" in the error for a missing input.
    example: &'static str,
}

const fn define_rule(
    keys: &'static [&'static str],
    required_for: &'static [PoolType],
    optional_for: &'static [PoolType],
    example: &'static str,
) -> InputRule {
    InputRule { keys, required_for, optional_for, example }
}

impl InputRule {
    fn to_path(&self) -> Path {
        self.keys.iter().fold(Path::default(), |path, key| path.with_field(key))
    }
}

const SOURCE_KEY: &str = Pool::KEYS.source;

fn build_source_path(key: &str) -> Path {
    Path::from(SOURCE_KEY).with_field(key)
}

const INPUT_RULES: [InputRule; 11] = [
    define_rule(
        &[Pool::KEYS.path],
        &[Dir, Fs, Netfs],
        &[Disk, Iscsi, Scsi],
        "a directory on the hypervisor, such as `/var/lib/libvirt/images`",
    ),
    define_rule(&[Pool::KEYS.permissions], &[], &[Dir], ""),
    define_rule(&[Pool::KEYS.initialize], &[], &[Fs, Logical, Disk, Zfs], ""),
    define_rule(
        &[SOURCE_KEY, PoolSource::KEYS.hosts],
        &[Netfs, Iscsi, IscsiDirect, Rbd],
        &[],
        "the server, as in `[{name: \"nas.example\"}]`",
    ),
    define_rule(
        &[SOURCE_KEY, PoolSource::KEYS.devices],
        &[Fs, Disk, Iscsi, IscsiDirect],
        &[Logical, Zfs],
        "a device's path, or a target's IQN",
    ),
    define_rule(&[SOURCE_KEY, PoolSource::KEYS.dir], &[Netfs], &[], "the directory that the server exports"),
    define_rule(&[SOURCE_KEY, PoolSource::KEYS.name], &[Rbd], &[Logical, Zfs], "the name of the Ceph pool"),
    define_rule(
        &[SOURCE_KEY, PoolSource::KEYS.format],
        &[Disk],
        &[Fs, Netfs, Logical],
        "the kind of partition table, such as `gpt`",
    ),
    define_rule(
        &[SOURCE_KEY, PoolSource::KEYS.initiator],
        &[IscsiDirect],
        &[Iscsi],
        "the IQN by which the hypervisor logs in",
    ),
    define_rule(&[SOURCE_KEY, PoolSource::KEYS.adapter], &[Scsi], &[], "the adapter's name, such as `host0`"),
    define_rule(&[SOURCE_KEY, PoolSource::KEYS.auth], &[], &[Iscsi, IscsiDirect, Rbd], ""),
];

impl PoolType {
    pub fn allows_input(self, path: impl Into<Path>) -> bool {
        let path = path.into();
        let rule = INPUT_RULES.iter().find(|rule| rule.to_path() == path);
        rule.is_none_or(|rule| rule.required_for.contains(&self) || rule.optional_for.contains(&self))
    }

    fn list_source_formats(self) -> &'static [&'static str] {
        match self {
            Fs => &[
                "auto", "ext2", "ext3", "ext4", "xfs", "vfat", "gfs", "gfs2", "ocfs2", "ufs", "iso9660", "udf", "hfs+",
                "vmfs",
            ],
            Netfs => &["auto", "nfs", "cifs", "glusterfs"],
            Disk => &["gpt", "dos", "dvh", "mac", "bsd", "pc98", "sun"],
            Logical => &["lvm2"],
            _ => &[],
        }
    }

    /// Rejects the inputs that libvirt would ignore or reject for this pool type.
    pub fn validate_inputs(self, pool: &Pool, errors: &mut ValidationErrors) {
        for path in INPUT_RULES
            .iter()
            .map(InputRule::to_path)
            .filter(|path| !self.allows_input(path.clone()) && is_input_set(pool, path))
        {
            errors.add_error(path, format!("does nothing in a pool of type `{self}`; remove it, or change `type`"));
        }
        let Some(source) = &pool.source else { return };
        let devices = source.devices.as_deref().unwrap_or_default();
        let counts = [
            (build_source_path(PoolSource::KEYS.hosts), source.hosts.as_ref().map_or(0, Vec::len), self == Rbd),
            (build_source_path(PoolSource::KEYS.devices), devices.len(), matches!(self, Logical | Zfs)),
        ];
        for (path, item_count, allows_multiple) in counts {
            if item_count > 1 && !allows_multiple && self.allows_input(path.clone()) {
                errors.add_error(path, format!("can have only one item in a pool of type `{self}`; remove the others"));
            }
        }
        for (index, device) in devices.iter().enumerate() {
            let path = build_source_path(PoolSource::KEYS.devices).with_index(index);
            if self == IscsiDirect && device.contains('/') {
                errors.add_error(
                    path,
                    "must be the target's IQN, such as `iqn.2021-10.com.example:store`, without a LUN",
                );
            } else if !self.has_fixed_luns() && !device.starts_with('/') {
                errors.add_error(path, "must be the path of a block device on the hypervisor, starting with `/`");
            }
        }
        let format_path = build_source_path(PoolSource::KEYS.format);
        if source.format.as_deref().is_some_and(|format| !self.list_source_formats().contains(&format))
            && self.allows_input(format_path.clone())
        {
            let formats = self.list_source_formats().join("`, `");
            errors.add_error(format_path, format!("must be one of `{formats}` in a pool of type `{self}`"));
        }
    }

    pub fn validate_create_inputs(self, pool: &PartialInputs<Pool>, errors: &mut ValidationErrors) {
        let is_missing = |path: &Path| !is_input_set(pool, path) && !pool.is_unresolved(path.clone());
        for rule in INPUT_RULES.iter().filter(|rule| rule.required_for.contains(&self) && is_missing(&rule.to_path())) {
            errors.add_error(rule.to_path(), format!("is required in a pool of type `{self}`; give {}", rule.example));
        }
        if !pool.initialize {
            return;
        }
        if matches!(self, Logical | Zfs) && is_missing(&build_source_path(PoolSource::KEYS.devices)) {
            errors.add_error(Pool::KEYS.initialize, "has no device to format; set `source.devices`, or remove it");
        }
        let format = pool.source.as_ref().and_then(|source| source.format.as_deref());
        let format_path = build_source_path(PoolSource::KEYS.format);
        if self == Fs && (is_missing(&format_path) || format == Some("auto")) {
            errors.add_error(
                format_path,
                "is required with `initialize`; give the file system to create, such as `ext4`",
            );
        }
    }
}

fn is_input_set(pool: &Pool, path: &Path) -> bool {
    path.get_value(&pool.to_map()).is_some_and(|value| !value.is_empty_list() && *value != Value::Bool(false))
}
