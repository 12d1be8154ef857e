title: One record of each type in the network `default`
importIds: [default/host/wiki, default/srv/_http._tcp, default/txt/wiki.internal]
---
resources:
  wiki:
    type: libvirt:DnsRecord
    properties:
      networkName: default
      ip: 192.168.122.60
      hostnames: [wiki, docs]
  http:
    type: libvirt:DnsRecord
    properties:
      networkName: default
      service: http
      protocol: tcp
      target: wiki
      port: 8080
  note:
    type: libvirt:DnsRecord
    properties:
      networkName: default
      name: wiki.internal
      value: owner=ops
