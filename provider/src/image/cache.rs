//! The client's download cache. Any file in it can be deleted or corrupted at any time, and a cache failure never fails
//! a download.
//!
//! An entry is one file: a fixed-length header, then the bytes as they were served. It is written as a locked partial
//! entry, and renamed when it is complete.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use pulumi_provider::RequestContext;
use serde_json::json;
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::Xxh3;

use super::http::FileVersion;

const HEADER_LENGTH: u64 = 4096;
const ENTRY_EXTENSION: &str = "image";
const PARTIAL_EXTENSION: &str = "draft";

#[derive(Clone)]
pub struct Cache {
    pub directory: PathBuf,
    /// The maximum total size of the entries, in bytes.
    pub limit: u64,
}

/// The path of the entry for one cache key.
#[derive(Clone)]
pub struct Slot {
    cache: Cache,
    path: PathBuf,
}

/// A reader of a cached download. It fails at the end of the file if the content does not match the stored hash.
pub struct Entry {
    file: File,
    pub slot: Slot,
    pub version: FileVersion,
    expected_hash: String,
    hasher: Box<Xxh3>,
}

impl Read for Entry {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        self.hasher.update(&buffer[..length]);
        match length == 0 && !buffer.is_empty() && self.hasher.digest128().to_string() != self.expected_hash {
            true => Err(io::Error::other("its copy in the cache is corrupt")),
            false => Ok(length),
        }
    }
}

/// A locked entry that is being written. Dropping it before it is committed deletes the file.
pub struct PartialEntry {
    cache: Cache,
    path: PathBuf,
    file: File,
    length: u64,
}

impl Cache {
    /// Only a hash of `key` is stored, since it can contain credentials.
    pub fn get_slot(&self, key: &[u8]) -> Slot {
        let path = self.directory.join(hex::encode(Sha256::digest(key))).with_extension(ENTRY_EXTENSION);
        Slot { cache: self.clone(), path }
    }

    /// Creates an anonymous file, which is deleted when it is closed. It is in the cache directory because the system's
    /// temporary directory is often a tmpfs.
    pub fn create_temp_file(&self) -> Option<File> {
        self.create_directory().and_then(|()| tempfile::tempfile_in(&self.directory)).ok()
    }

    fn create_directory(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)
    }

    /// Removes the partial entries of killed processes, then the least recently used entries until `required_bytes` fit
    /// within the limit.
    fn evict_entries(&self, required_bytes: u64) {
        let (mut entries, mut used_bytes) = (Vec::new(), required_bytes);
        for path in fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|file| file.path()) {
            // The directory may contain unrelated files.
            let is_cache_file = path.file_stem().is_some_and(|stem| stem.len() == 64);
            let Some(metadata) = path.metadata().ok().filter(|_| is_cache_file) else { continue };
            match path.extension().and_then(|extension| extension.to_str()) {
                Some(ENTRY_EXTENSION) => entries.push((metadata.modified().ok(), metadata.len(), path)),
                Some(PARTIAL_EXTENSION) if matches!(PartialEntry::try_lock(self, &path), Ok(Some(_))) => continue,
                Some(PARTIAL_EXTENSION) => {}
                _ => continue,
            }
            used_bytes += metadata.len();
        }
        entries.sort();
        for (_, length, path) in entries {
            if used_bytes > self.limit && fs::remove_file(path).is_ok() {
                used_bytes -= length;
            }
        }
    }
}

impl Slot {
    /// Locks the slot for writing. Waits while another process has the lock and makes progress, which saves a download.
    pub fn lock_for_writing(&self, context: &RequestContext) -> Result<Option<PartialEntry>> {
        const PROGRESS_CHECK_INTERVAL: Duration = Duration::from_secs(2);
        const MIN_PROGRESS_BYTES: u64 = 2 << 20;
        let path = self.path.with_extension(PARTIAL_EXTENSION);
        let get_length = || path.metadata().map_or(0, |metadata| metadata.len());
        let (mut last_check_time, mut last_length) = (Instant::now(), get_length());
        loop {
            match PartialEntry::try_lock(&self.cache, &path) {
                Ok(None) => context.report_status(|| "waiting for another download of the same image".into()),
                Ok(partial_entry) => return Ok(partial_entry),
                Err(error) => {
                    context.log_warning(&format!(
                        "cannot cache the image in {}: {error}; set `cacheDir`",
                        self.cache.directory.display()
                    ));
                    return Ok(None);
                }
            }
            if last_check_time.elapsed() >= PROGRESS_CHECK_INTERVAL {
                if get_length() < last_length + MIN_PROGRESS_BYTES {
                    return Ok(None);
                }
                (last_check_time, last_length) = (Instant::now(), get_length());
            }
            context.sleep_cancellable(Duration::from_millis(20))?;
        }
    }

    /// Removes the entry if it is corrupt. Returns `true` if it was removed or is already missing.
    pub fn remove_if_corrupt(&self, context: &RequestContext) -> bool {
        // Another reader may have removed it already.
        let (Some(mut entry), mut buffer) = (self.open_entry(), vec![0; 256 << 10]) else { return true };
        while context.check_cancellation().is_ok() {
            match entry.read(&mut buffer) {
                Ok(0) => break,
                Ok(_) => {}
                Err(_) => return fs::remove_file(&self.path).is_ok(),
            }
        }
        false
    }

    pub fn open_entry(&self) -> Option<Entry> {
        let (mut file, mut header) = (File::open(&self.path).ok()?, [0; HEADER_LENGTH as usize]);
        file.read_exact(&mut header).ok()?;
        let (hash, url_hash, validator) = serde_json::from_slice(&header).ok()?;
        let length = file.metadata().ok()?.len().checked_sub(HEADER_LENGTH);
        let _ = file.set_modified(SystemTime::now());
        let version = FileVersion { url_hash, validator, length };
        Some(Entry { file, slot: self.clone(), version, expected_hash: hash, hasher: Box::default() })
    }
}

impl PartialEntry {
    /// `None` if another writer has the lock. The lock is released when its process exits.
    fn try_lock(cache: &Cache, path: &Path) -> io::Result<Option<Self>> {
        cache.create_directory()?;
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        let partial_entry = Self { cache: cache.clone(), path: path.to_owned(), file, length: 0 };
        // The previous lock holder may have committed the file since it was opened.
        if !partial_entry.is_linked_at_path() {
            return Ok(None);
        }
        partial_entry.file.set_len(0)?;
        Ok(Some(partial_entry))
    }

    fn is_linked_at_path(&self) -> bool {
        let [open_inode, path_inode] =
            [self.file.metadata(), self.path.metadata()].map(|result| Some(result.ok()?.ino()));
        open_inode.is_some() && open_inode == path_inode
    }

    /// Evicts entries to free `length` bytes. `None` if `length` exceeds the cache limit.
    pub fn reserve_space(self, length: u64) -> Option<Self> {
        let required_bytes = length.checked_add(HEADER_LENGTH).filter(|bytes| *bytes <= self.cache.limit)?;
        self.cache.evict_entries(required_bytes);
        Some(self)
    }

    /// Returns whether `bytes` were written and fit within the cache limit.
    pub fn append_bytes(&mut self, bytes: &[u8]) -> bool {
        let offset = HEADER_LENGTH + self.length;
        self.length += bytes.len() as u64;
        HEADER_LENGTH + self.length <= self.cache.limit && self.file.write_all_at(bytes, offset).is_ok()
    }

    /// Renames the file to a complete entry. `hash` is the XXH3 of the appended bytes.
    pub fn commit_entry(self, version: &FileVersion, hash: u128) {
        let header = json!([hash.to_string(), version.url_hash, version.validator]).to_string();
        let header = format!("{header:0$}", HEADER_LENGTH as usize);
        if header.len() as u64 == HEADER_LENGTH
            && self.file.write_all_at(header.as_bytes(), 0).is_ok()
            && self.is_linked_at_path()
        {
            let _ = fs::rename(&self.path, self.path.with_extension(ENTRY_EXTENSION));
            self.cache.evict_entries(0);
        }
    }
}

impl Drop for PartialEntry {
    fn drop(&mut self) {
        if self.is_linked_at_path() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: u64 = 10_000;

    fn lock_partial_entry(cache: &Cache, key: &str) -> Option<PartialEntry> {
        PartialEntry::try_lock(cache, &cache.get_slot(key.as_bytes()).path.with_extension(PARTIAL_EXTENSION)).unwrap()
    }

    fn store_entry(cache: &Cache, key: &str) {
        let mut partial_entry = lock_partial_entry(cache, key).unwrap().reserve_space(SIZE).unwrap();
        assert!(partial_entry.append_bytes(&[1; SIZE as usize]));
        partial_entry.commit_entry(&FileVersion { url_hash: key.into(), validator: None, length: None }, 0);
    }

    fn create_two_entry_cache() -> (tempfile::TempDir, Cache) {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache { directory: directory.path().join("cache"), limit: 2 * (SIZE + HEADER_LENGTH) };
        (directory, cache)
    }

    #[test]
    fn eviction_removes_least_recently_used_entry_and_keeps_unrelated_files() {
        let (_directory, cache) = create_two_entry_cache();
        let open_entry = |key: &str| cache.get_slot(key.as_bytes()).open_entry();
        store_entry(&cache, "a");
        store_entry(&cache, "b");
        open_entry("b").unwrap().file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let (unrelated, abandoned) =
            (cache.directory.join("own.image"), cache.get_slot(b"x").path.with_extension(PARTIAL_EXTENSION));
        for path in [&unrelated, &abandoned] {
            fs::write(path, [0; SIZE as usize]).unwrap();
        }
        store_entry(&cache, "c");
        assert_eq!(["a", "b", "c"].map(|key| open_entry(key).is_some()), [true, false, true]);
        assert_eq!([unrelated.exists(), abandoned.exists()], [true, false]);
    }

    #[test]
    fn entry_larger_than_limit_is_not_stored() {
        let (_directory, cache) = create_two_entry_cache();
        assert!(lock_partial_entry(&cache, "a").unwrap().reserve_space(cache.limit).is_none());
        assert!(!lock_partial_entry(&cache, "a").unwrap().append_bytes(&vec![0; cache.limit as usize]));
        assert_eq!(fs::read_dir(&cache.directory).unwrap().count(), 0);
    }

    #[test]
    fn partial_entry_has_one_writer_even_if_cache_directory_is_deleted() {
        let (_directory, cache) = create_two_entry_cache();
        let first = lock_partial_entry(&cache, "a").unwrap();
        assert!(lock_partial_entry(&cache, "a").is_none());
        fs::remove_dir_all(&cache.directory).unwrap();
        let second = lock_partial_entry(&cache, "a").unwrap();
        first.commit_entry(&FileVersion { url_hash: String::new(), validator: None, length: None }, 0);
        assert!(second.is_linked_at_path() && !cache.get_slot(b"a").path.exists());
    }
}
