name: cluster
description: Three nodes with static IP addresses and DNS names
runtime: nodejs
