//! The image files of a host: those in pools, in the directories of guests' disks, and in the backing chains of both.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;

use super::{DomainUsage, ScanAge, normalize_path};
use crate::libvirt::directory::ListingResult;
use crate::libvirt::{Host, IgnoreNotFound, PoolHandle, VolumeHandle, directory, parallel};
use crate::storage::record::VolumeRecord;
use crate::xml::Element;

/// libvirt reports neither links nor inodes. Two paths of one file have the same `mtime` and `ctime`, to the nanosecond.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Timestamps(String, String);

impl Timestamps {
    pub fn get_mtime(&self) -> &str {
        &self.0
    }
}

#[derive(Clone)]
pub struct BackingFile {
    pub path: String,
    pub format: Option<String>,
    pub timestamps: Option<Timestamps>,
}

#[derive(Clone)]
pub struct FileInfo {
    pub path: String,
    pub timestamps: Option<Timestamps>,
    pub physical_bytes: u64,
    pub allocated_bytes: u64,
    /// The virtual size in the image header.
    pub capacity_bytes: u64,
    /// The other fields that all paths of one file share: its mode and owner, and what libvirt reads from its header.
    pub fingerprint: [Option<String>; 5],
    /// From the header, which a guest may have written.
    pub backing_file: Option<BackingFile>,
}

impl FileInfo {
    pub fn from_definition(volume: &Element) -> Self {
        let read_timestamps = |parent: &str| {
            let [mtime, ctime] =
                ["mtime", "ctime"].map(|name| volume.get_value(&format!("{parent}/timestamps/{name}")));
            Some(Timestamps(mtime?.to_owned(), ctime?.to_owned()))
        };
        let read_size = |name| volume.get_value(name).and_then(|bytes| bytes.parse().ok()).unwrap_or_default();
        Self {
            path: normalize_path(volume.get_value("target/path").unwrap_or_default()),
            timestamps: read_timestamps("target"),
            physical_bytes: read_size("physical"),
            allocated_bytes: read_size("allocation"),
            capacity_bytes: read_size("capacity"),
            fingerprint: [
                volume.get_value("target/permissions/mode"),
                volume.get_value("target/permissions/owner"),
                volume.get_value("target/format/@type"),
                volume.get_value("capacity"),
                volume.get_value("backingStore/path").and_then(|path| path.rsplit('/').next()),
            ]
            .map(|field| field.map(str::to_owned)),
            backing_file: volume.get_value("backingStore/path").map(|path| BackingFile {
                path: normalize_path(path),
                format: volume.get_value("backingStore/format/@type").map(str::to_owned),
                timestamps: read_timestamps("backingStore"),
            }),
        }
    }
}

pub(super) fn get_parent_directory(path: &str) -> Option<&str> {
    Path::new(path).parent()?.to_str().filter(|parent| directory::is_listable(parent))
}

#[derive(Clone, Default)]
pub(super) struct FileIndex {
    /// The files of each directory, or the error of its listing.
    directories: BTreeMap<String, Result<Arc<Vec<FileInfo>>, String>>,
    pub pool_directories: BTreeSet<String>,
    /// The directories that can contain an overlay. Others are listed only to resolve links.
    required_directories: BTreeSet<String>,
    /// The volumes of running pools that are not file-based, and the overlays that this run has created.
    other_files: Vec<FileInfo>,
    /// The paths of the volumes with a record, by directory, until that directory has been listed.
    recorded_paths: BTreeMap<String, Vec<String>>,
    /// The path and backing path of each recorded overlay whose directory lists no recorded file, as when unmounted.
    unlisted_overlays: Vec<(String, String)>,
}

#[derive(Default)]
struct FileCache {
    /// Locked during a scan, so that concurrent requests share it.
    scan: Mutex<(FileIndex, ScanAge)>,
    created_overlays: Mutex<Vec<FileInfo>>,
}

/// Indexes an `overlay` that this process has created.
pub fn add_overlay(host: &Host, overlay: FileInfo) -> Result<()> {
    host.get_cache::<FileCache>()?.created_overlays.lock().push(overlay);
    Ok(())
}

/// Makes the next query scan again, after this process has changed backing chains.
pub fn expire_file_scan(host: &Host) -> Result<()> {
    host.get_cache::<FileCache>()?.scan.lock().1 = ScanAge::default();
    Ok(())
}

/// Removes the entry of `path`, after this process has deleted that volume.
pub fn remove_file(host: &Host, path: &str) -> Result<()> {
    let (cache, path) = (host.get_cache::<FileCache>()?, normalize_path(path));
    cache.created_overlays.lock().retain(|file| file.path != path);
    let (index, _) = &mut *cache.scan.lock();
    index.other_files.retain(|file| file.path != path);
    index.unlisted_overlays.retain(|(overlay, _)| *overlay != path);
    let timestamps = index.get_file(&path).and_then(|file| file.timestamps.clone());
    let is_deleted = |file: &FileInfo| file.path == path;
    for files in index.directories.values_mut().flatten().filter(|files| files.iter().any(is_deleted)) {
        Arc::make_mut(files).retain(|file| !is_deleted(file));
    }
    // Another path with these timestamps may have been a link to it.
    index.directories.retain(|_, files| {
        let is_link = |file: &FileInfo| file.backing_file.is_some() && file.timestamps == timestamps;
        !files.as_ref().is_ok_and(|files| files.iter().any(is_link))
    });
    Ok(())
}

/// Lists the files in the directory `path`, bypassing the cache.
pub(super) fn list_directory(host: &Host, path: &str) -> Result<Vec<FileInfo>> {
    match directory::list_files(host, path, FileInfo::from_definition)? {
        ListingResult::Found(files) => Ok(files),
        ListingResult::NotFound => Ok(Vec::new()),
        ListingResult::AccessDenied => PoolHandle::find_by_file_path(host, &format!("{path}/"))?
            .as_ref()
            .map_or(Ok(Vec::new()), |pool| read_volumes(host, pool)),
    }
}

/// Reads the file at `path`, bypassing the cache. The file need not be in a pool.
pub fn read_file_info(host: &Host, path: &str) -> Result<Option<FileInfo>> {
    let path = normalize_path(path);
    let files = get_parent_directory(&path).map(|parent| list_directory(host, parent)).transpose()?;
    Ok(files.into_iter().flatten().find(|file| file.path == path))
}

fn read_volumes(host: &Host, pool: &PoolHandle) -> Result<Vec<FileInfo>> {
    let read_volume = |volume: &VolumeHandle| {
        Ok(volume.get_xml().ignore_inactive()?.flatten().as_ref().map(FileInfo::from_definition))
    };
    Ok(parallel::map(host, &pool.list_volumes()?, read_volume)?.into_iter().flatten().collect())
}

/// The backing files of the qcow2 file at `path`, from top to bottom, by their current headers. `None` if its
/// directory is empty, and so may be unmounted.
pub fn list_backing_files(host: &Host, path: &str) -> Result<Option<Vec<BackingFile>>> {
    let (mut chain, mut path) = (Vec::<BackingFile>::new(), normalize_path(path));
    let mut index = FileIndex::default();
    while let Some(parent) = get_parent_directory(&path) {
        if !index.directories.contains_key(parent) {
            index.directories.insert(parent.to_owned(), Ok(Arc::new(list_directory(host, parent)?)));
        }
        if chain.is_empty() && index.get_directory_files(parent).is_empty() {
            return Ok(None);
        }
        let backing_file = index.get_file(&path).and_then(|file| file.backing_file.clone());
        let Some(next) = backing_file.filter(|next| chain.iter().all(|visited| visited.path != next.path)) else {
            break;
        };
        path.clone_from(&next.path);
        chain.push(next);
        if chain.last().is_some_and(|file| file.format.as_deref() == Some("raw")) {
            break;
        }
    }
    Ok(Some(chain))
}

impl FileIndex {
    /// An index of only the overlays that this run has created. It scans nothing.
    pub fn load_created_overlays(host: &Host) -> Result<Self> {
        Ok(Self { other_files: host.get_cache::<FileCache>()?.created_overlays.lock().clone(), ..Self::default() })
    }

    /// The directories of `extra_paths` are listed too.
    pub fn load_index(host: &Host, domains: &[Arc<DomainUsage>], extra_paths: &[&str]) -> Result<Self> {
        let cache = host.get_cache::<FileCache>()?;
        let (index, age) = &mut *cache.scan.lock();
        if age.reset_if_expired() {
            *index = age.measure_scan(|| Self::read_pools(host))?;
        }
        index.list_directories(host, domains, extra_paths, age)?;
        age.measure_scan(|| index.read_unlisted_overlays(host))?;
        let mut index = index.clone();
        index.other_files.extend(cache.created_overlays.lock().iter().cloned());
        Ok(index)
    }

    fn read_pools(host: &Host) -> Result<Self> {
        let read_pool = |pool: &PoolHandle| match pool.get_directory(host)? {
            Some(path) => Ok((Some(normalize_path(&path)), Vec::new())),
            None => Ok((None, read_volumes(host, pool)?)),
        };
        let mut index = Self::default();
        let (pools, recorded_paths) = parallel::join(
            host,
            || parallel::map(host, &PoolHandle::list_pools(host)?, read_pool),
            || VolumeRecord::list_paths(host),
        )?;
        for path in recorded_paths {
            if let Some(parent) = get_parent_directory(&path) {
                index.recorded_paths.entry(parent.to_owned()).or_default().push(path);
            }
        }
        for (path, volumes) in pools {
            index.pool_directories.extend(path.filter(|path| directory::is_listable(path)));
            index.other_files.extend(volumes);
        }
        Ok(index)
    }

    fn list_directories(
        &mut self,
        host: &Host,
        domains: &[Arc<DomainUsage>],
        extra_paths: &[&str],
        age: &mut ScanAge,
    ) -> Result<()> {
        let list_disks = || domains.iter().flat_map(|domain| &domain.references).filter(|disk| disk.target.is_some());
        let (raw_disks, layered_disks): (Vec<_>, Vec<_>) =
            list_disks().partition(|disk| disk.format.as_deref() == Some("raw"));
        let guest_written: HashSet<_> =
            raw_disks.iter().filter(|disk| disk.is_writable).map(|disk| &disk.location).collect();
        let optional: BTreeSet<_> = raw_disks.iter().filter_map(|disk| get_parent_directory(&disk.location)).collect();
        loop {
            let headers = self.list_files().filter(|file| !guest_written.contains(&file.path));
            let backing_paths = headers.filter_map(|file| Some(file.backing_file.as_ref()?.path.as_str()));
            let paths = layered_disks.iter().map(|disk| disk.location.as_str()).chain(extra_paths.iter().copied());
            let required = paths.chain(backing_paths).filter_map(get_parent_directory).map(str::to_owned);
            self.required_directories = required.chain(self.pool_directories.iter().cloned()).collect();

            let mut unlisted = optional.clone();
            unlisted.extend(self.recorded_paths.keys().map(String::as_str));
            unlisted.extend(self.required_directories.iter().map(String::as_str));
            unlisted.retain(|path| !self.directories.contains_key(*path));
            if unlisted.is_empty() {
                return Ok(());
            }
            let read_listing = |path: &&str| match list_directory(host, path) {
                Err(error) if host.was_connection_lost() || host.context.check_cancellation().is_err() => Err(error),
                files => Ok((path.to_string(), files.map(Arc::new).map_err(|error| format!("{error:#}")))),
            };
            let listings = age.measure_scan(|| parallel::map(host, &Vec::from_iter(unlisted), read_listing))?;
            self.directories.extend(listings);
        }
    }

    fn read_unlisted_overlays(&mut self, host: &Host) -> Result<()> {
        let mut directories = std::mem::take(&mut self.recorded_paths);
        directories.retain(|directory, paths| {
            let recorded: HashSet<_> = paths.iter().collect();
            self.get_directory_files(directory).iter().all(|file| !recorded.contains(&file.path))
        });
        let read_base =
            |path: &String| Ok(VolumeRecord::read_record(host, path)?.and_then(|record| record.backing_path));
        let paths: Vec<_> = directories.into_values().flatten().collect();
        let bases = parallel::map(host, &paths, read_base)?;
        self.unlisted_overlays.extend(paths.into_iter().zip(bases).filter_map(|(path, base)| Some((path, base?))));
        Ok(())
    }

    /// Omits an overlay whose backing file is missing too, since both may have been deleted.
    pub fn list_unlisted_overlays(&self) -> impl Iterator<Item = &(String, String)> {
        self.unlisted_overlays.iter().filter(|(_, base)| self.get_file(base).is_some())
    }

    /// A directory that can contain an overlay and could not be listed, with the error.
    pub fn find_failed_directory(&self) -> Option<(&str, &str)> {
        let get_error = |path: &String| self.directories.get(path)?.as_ref().err();
        self.required_directories.iter().find_map(|path| Some((path.as_str(), get_error(path)?.as_str())))
    }

    pub fn list_files(&self) -> impl Iterator<Item = &FileInfo> {
        self.directories.values().flatten().flat_map(|files| files.iter()).chain(&self.other_files)
    }

    pub fn get_directory_files(&self, path: &str) -> &[FileInfo] {
        self.directories.get(path).and_then(|files| files.as_ref().ok()).map_or(&[], |files| files)
    }

    pub fn get_file(&self, path: &str) -> Option<&FileInfo> {
        let siblings = get_parent_directory(path).map_or(&[][..], |parent| self.get_directory_files(parent));
        siblings.iter().chain(&self.other_files).find(|file| file.path == path)
    }
}
