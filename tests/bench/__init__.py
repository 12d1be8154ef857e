"""`make bench`: times whole commands for this provider, other providers and the floor.

The floor is the lower bound: Pulumi with a no-op provider, plus direct libvirt calls. See
docs/speed.md.
"""
