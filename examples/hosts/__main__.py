"""One component on several hypervisors, each of which fetches the image itself."""

import pulumi

from worker import Worker

# A pinned version, since the download sets no `checksum`.
DEBIAN = (
    "https://cloud.debian.org/images/cloud/trixie/20251117-2299"
    "/debian-13-genericcloud-amd64-20251117-2299.qcow2"
)
config = pulumi.Config()
hosts: dict[str, str] = config.require_object("hosts")
image_url = config.get("imageUrl") or DEBIAN
ssh_key = config.require("sshKey")

for name, host in hosts.items():
    worker = Worker(name, host=host, image_url=image_url, ssh_key=ssh_key)
    pulumi.export(name, worker.ip)
