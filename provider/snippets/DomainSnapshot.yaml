title: A snapshot before an upgrade
importIds: [db/before-upgrade]
---
resources:
  data:
    type: libvirt:Volume
    properties:
      size: 20GiB
  db:
    type: libvirt:Domain
    properties:
      name: db
      running: false
      disks:
        - volumeId: ${data.id}
  beforeUpgrade:
    type: libvirt:DomainSnapshot
    properties:
      domainId: ${db.id}
      name: before-upgrade
      description: PostgreSQL 17, before the upgrade to 18
