name: web-go
description: A Debian VM that authorizes your SSH key
runtime: go
