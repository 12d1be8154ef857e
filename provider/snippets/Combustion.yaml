title: A script that turns SSH on
importIds: [default/setup.sh]
---
resources:
  script:
    type: libvirt:Combustion
    properties:
      name: setup.sh
      content: |
        #!/bin/bash
        echo micro >/etc/hostname
        systemctl enable sshd
