title: A host name, a package and a static address
importIds: [default/web-seed.iso]
---
resources:
  seed:
    type: libvirt:CloudInitDisk
    properties:
      name: web-seed.iso
      userData: |
        #cloud-config
        hostname: web
        packages: [nginx]
      networkConfig: |
        version: 2
        ethernets:
          lan:
            match: {name: "en*"}
            addresses: [192.168.1.20/24]
