//! Internal snapshots, which are stored in the disks' own qcow2 files.

use anyhow::{Context, Result};

use super::disks::{Chain, Disk, build_layer};
use super::tree::SnapshotTree;
use crate::libvirt::{CopyDomain, DomainHandle, OpenImage, parallel};
use crate::resources::domain::firmware;
use crate::xml::Element;

/// The end of the path of the flash device with the UEFI variables, in QEMU's object tree.
const NVRAM_DEVICE: &str = "flash1";

/// Images that are open for writing: in the guest's QEMU where that has them, and else each in a copy domain.
pub struct ImageSet<'a> {
    groups: Vec<(DomainHandle, Vec<OpenImage>)>,
    /// Their image locks keep a stopped guest from starting.
    _copiers: Vec<CopyDomain<'a>>,
}

/// The NVRAM of `definition` as a disk, if it is a qcow2 file. libvirt then expects internal snapshots in it too.
pub fn find_qcow2_nvram(definition: &Element) -> Option<Disk> {
    let path = firmware::get_nvram_path(definition).filter(|_| definition.has_path("os/nvram[@format=qcow2]"))?;
    let element = Chain(vec![build_layer(path, "qcow2", None)]).to_disk();
    Some(Disk { target: NVRAM_DEVICE.to_owned(), path: path.to_owned(), element })
}

impl<'a> ImageSet<'a> {
    pub fn open_disks(tree: &SnapshotTree<'a>, disks: &[Disk]) -> Result<Self> {
        let mut live_disks = tree.list_live_disks()?;
        live_disks.extend(tree.live.as_ref().and_then(find_qcow2_nvram));
        let find_live_disk = |disk: &Disk| live_disks.iter().find(|live| live.path == disk.path);
        let (attached, detached): (Vec<_>, Vec<_>) = disks.iter().partition(|disk| find_live_disk(disk).is_some());

        let (host, mut groups) = (tree.host, Vec::new());
        if !attached.is_empty() {
            tree.require_writable_images()?;
            let mut images = tree.domain.list_open_images()?;
            let take_image = |disk: &Disk| {
                let alias = disk.element.get_value("alias/@name").unwrap_or(NVRAM_DEVICE);
                let is_device = |image: &OpenImage| image.device_path.split(['/', '.']).any(|part| part == alias);
                let index = images.iter().position(is_device);
                Ok(images.swap_remove(index.with_context(|| format!("QEMU does not list the disk `{}`", disk.target))?))
            };
            let selected = attached.into_iter().filter_map(find_live_disk).map(take_image).collect::<Result<_>>()?;
            groups.push((tree.domain.clone(), selected));
        }
        let open_disk = |disk: &&Disk| CopyDomain::open_writable_disk(host, disk.build_standalone_disk(host)?);
        let copiers = parallel::map(host, &detached, open_disk)?;
        for copier in &copiers {
            groups.push((copier.to_handle(), copier.to_handle().list_open_images()?));
        }
        Ok(Self { groups, _copiers: copiers })
    }

    /// For each image, whether it has a snapshot called `name`.
    pub fn iter_snapshot_presence(&self, name: &str) -> impl Iterator<Item = bool> {
        let images = self.groups.iter().flat_map(|(_, images)| images);
        images.map(move |image| image.snapshot_names.iter().any(|other| other == name))
    }

    pub fn create_snapshot(&self, name: &str) -> Result<()> {
        self.groups.iter().try_for_each(|(domain, images)| domain.create_image_snapshots(images, name))
    }

    pub fn delete_snapshot(&self, name: &str) -> Result<()> {
        for (domain, images) in &self.groups {
            for image in images.iter().filter(|image| image.snapshot_names.iter().any(|other| other == name)) {
                domain.delete_image_snapshot(image, name)?;
            }
        }
        Ok(())
    }
}
