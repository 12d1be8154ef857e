title: The password of an iSCSI target
importIds: [iscsi/san]
---
config:
  password:
    type: string
    secret: true
resources:
  chap:
    type: libvirt:Secret
    properties:
      usage:
        type: iscsi
        name: san
      value: ${password}
