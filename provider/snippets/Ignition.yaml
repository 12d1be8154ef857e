title: A config that adds a user
importIds: [default/node.ign]
---
resources:
  setup:
    type: libvirt:Ignition
    properties:
      name: node.ign
      content: |
        {
          "ignition": {"version": "3.3.0"},
          "passwd": {"users": [{"name": "ops", "groups": ["sudo"]}]}
        }
