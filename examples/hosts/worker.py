"""A component: one VM, with its dependencies on its hypervisor."""

import pulumi
import pulumi_libvirt_native as libvirt


class Worker(pulumi.ComponentResource):
    def __init__(
        self,
        name: str,
        *,
        host: str,
        image_url: str,
        ssh_key: str,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("example:index:Worker", name, None, opts)
        child = pulumi.ResourceOptions(parent=self)

        # The hypervisor downloads the image, so it does not pass through the client.
        image = libvirt.Volume(
            f"{name}-image", child, host=host, source=image_url, download=libvirt.Download.HOST
        )
        root = libvirt.Volume(name, child, host=host, base_volume_id=image.id, size="20GiB")
        net = libvirt.Network(name, child, host=host, addresses=["10.19.0.0/24"])
        user_data = f"#cloud-config\nhostname: {name}\nssh_authorized_keys:\n  - {ssh_key}\n"
        seed = libvirt.CloudInitDisk(name, child, host=host, user_data=user_data)
        machine = libvirt.Domain(
            name,
            child,
            host=host,
            memory="1GiB",
            disks=[{"volume_id": root.id}],
            network_interfaces=[{"network_id": net.id, "wait_for_ip": True}],
            cloud_init_disk_id=seed.id,
        )

        self.ip = machine.ip_address
        self.register_outputs({"ip": self.ip})
