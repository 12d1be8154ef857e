name: drain
description: Running VMs that move to another hypervisor when one setting changes
runtime: nodejs
