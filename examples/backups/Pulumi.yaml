name: backups
description: A VM with nightly backups on a second hypervisor, and a snapshot before an upgrade
runtime: nodejs
