name: storage
description: A VM with an iSCSI disk and a block device
runtime:
  name: python
  options:
    virtualenv: venv
