"""Injects a fault at each libvirt call of each create, update and delete."""
