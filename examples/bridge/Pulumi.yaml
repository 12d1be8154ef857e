name: bridge
description: VMs on an existing host bridge
runtime:
  name: python
  options:
    virtualenv: venv
