title: An image, an overlay of it, and an empty disk
importIds: [default/data.qcow2, /var/lib/libvirt/images/data.qcow2]
---
resources:
  image:
    type: libvirt:Volume
    properties:
      source: https://cloud.debian.org/images/cloud/trixie/latest/debian-13-genericcloud-amd64.qcow2
      checksum: https://cloud.debian.org/images/cloud/trixie/latest/SHA512SUMS
  overlay:
    type: libvirt:Volume
    properties:
      baseVolumeId: ${image.id}
      size: 20GiB
  data:
    type: libvirt:Volume
    properties:
      name: data.qcow2
      size: 100GiB
