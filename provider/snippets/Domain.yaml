title: A machine that can grow while it runs
importIds: [web]
---
resources:
  root:
    type: libvirt:Volume
    properties:
      source: https://cloud.debian.org/images/cloud/trixie/latest/debian-13-genericcloud-amd64.qcow2
      size: 20GiB
  firstBoot:
    type: libvirt:CloudInitDisk
    properties:
      metaData: "{instance-id: web, local-hostname: web}"
  web:
    type: libvirt:Domain
    properties:
      name: web
      vcpu: 2
      maxVcpu: 4
      memory: 1GiB
      maxMemory: 2GiB
      disks:
        - volumeId: ${root.id}
      networkInterfaces:
        - networkName: default
          waitForIp: true
      cloudInitDiskId: ${firstBoot.id}
outputs:
  ip: ${web.ipAddress}
