title: A fixed address in the network `default`
importIds: ["default/52:54:00:12:34:56", default/192.168.122.50]
---
resources:
  printer:
    type: libvirt:DhcpReservation
    properties:
      networkName: default
      mac: "52:54:00:12:34:56"
      ip: 192.168.122.50
      hostname: printer
