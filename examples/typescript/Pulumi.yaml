name: web-typescript
description: A Debian VM that authorizes your SSH key
runtime: nodejs
