title: A NAT network with its own DNS domain
importIds: [lab]
---
resources:
  lab:
    type: libvirt:Network
    properties:
      name: lab
      addresses: [10.17.0.0/24]
      domain: lab.internal
      dhcp:
        ranges:
          - start: 10.17.0.100
            end: 10.17.0.199
      dns:
        localOnly: true
        hosts:
          - ip: 10.17.0.1
            hostnames: [gateway]
