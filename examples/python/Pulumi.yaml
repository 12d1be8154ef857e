name: web-python
description: A Debian VM that authorizes your SSH key
runtime:
  name: python
  options:
    virtualenv: venv
