name: ignition
description: Fedora CoreOS, configured by Ignition, with a shared host directory
runtime: nodejs
