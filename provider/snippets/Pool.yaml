title: A directory, and a volume in it
importIds: [vms]
---
resources:
  vms:
    type: libvirt:Pool
    properties:
      name: vms
      path: /var/lib/libvirt/vms
  scratch:
    type: libvirt:Volume
    properties:
      pool: ${vms.name}
      size: 10GiB
