name: web-yaml
description: A Debian VM that authorizes your SSH key
runtime: yaml

packages:
  libvirt:
    source: libvirt
    version: 1.0.0
    pluginDownloadURL: unpublished:install-the-plugin-by-hand

config:
  sshKey:
    type: string
  memory:
    default: 2GiB
  imageUrl:
    default: https://cloud.debian.org/images/cloud/trixie/latest/debian-13-genericcloud-amd64.qcow2
  sumsUrl:
    default: https://cloud.debian.org/images/cloud/trixie/latest/SHA512SUMS

resources:
  debian:
    type: libvirt:Volume
    properties:
      source: ${imageUrl}
      checksum: ${sumsUrl}
  root:
    type: libvirt:Volume
    properties:
      baseVolumeId: ${debian.id}
      size: 20GiB
  lab:
    type: libvirt:Network
    properties:
      addresses: [10.17.0.0/24]
  seed:
    type: libvirt:CloudInitDisk
    properties:
      userData: |
        #cloud-config
        hostname: web
        ssh_authorized_keys:
          - ${sshKey}
  web:
    type: libvirt:Domain
    properties:
      vcpu: 2
      memory: ${memory}
      maxMemory: 4GiB # The limit for live changes of memory.
      disks:
        - volumeId: ${root.id}
      networkInterfaces:
        - networkId: ${lab.id}
          waitForIp: true
      cloudInitDiskId: ${seed.id}

outputs:
  ip: ${web.ipAddress}
