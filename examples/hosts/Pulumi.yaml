name: hosts
description: One component on several hypervisors, each of which fetches the image itself
runtime:
  name: python
  options:
    virtualenv: venv
