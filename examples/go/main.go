// A Debian VM that authorizes your SSH key.
package main

import (
	"cmp"

	"github.com/pulumi/pulumi/sdk/v3/go/pulumi"
	"github.com/pulumi/pulumi/sdk/v3/go/pulumi/config"

	"pulumi-libvirt-native/sdk/go/libvirt"
)

const debian = "https://cloud.debian.org/images/cloud/trixie/latest"

const userData = `#cloud-config
hostname: web
ssh_authorized_keys:
  - %s
`

func main() {
	pulumi.Run(deploy)
}

func deploy(ctx *pulumi.Context) error {
	cfg := config.New(ctx, "")

	image, err := libvirt.NewVolume(ctx, "debian", &libvirt.VolumeArgs{
		Source:   pulumi.String(cmp.Or(cfg.Get("imageUrl"), debian+"/debian-13-genericcloud-amd64.qcow2")),
		Checksum: pulumi.String(cmp.Or(cfg.Get("sumsUrl"), debian+"/SHA512SUMS")),
	})
	if err != nil {
		return err
	}
	root, err := libvirt.NewVolume(ctx, "web", &libvirt.VolumeArgs{
		BaseVolumeId: image.ID(),
		Size:         pulumi.String("20GiB"),
	})
	if err != nil {
		return err
	}
	net, err := libvirt.NewNetwork(ctx, "lab", &libvirt.NetworkArgs{
		Addresses: pulumi.ToStringArray([]string{"10.17.0.0/24"}),
	})
	if err != nil {
		return err
	}
	seed, err := libvirt.NewCloudInitDisk(ctx, "web", &libvirt.CloudInitDiskArgs{
		UserData: pulumi.Sprintf(userData, cfg.Require("sshKey")),
	})
	if err != nil {
		return err
	}
	web, err := libvirt.NewDomain(ctx, "web", &libvirt.DomainArgs{
		Vcpu:      pulumi.Int(2),
		Memory:    pulumi.String(cmp.Or(cfg.Get("memory"), "2GiB")),
		MaxMemory: pulumi.String("4GiB"), // The limit for live changes of memory.
		Disks:     libvirt.DomainDiskArray{libvirt.DomainDiskArgs{VolumeId: root.ID()}},
		NetworkInterfaces: libvirt.DomainNetworkInterfaceArray{
			libvirt.DomainNetworkInterfaceArgs{NetworkId: net.ID(), WaitForIp: pulumi.Bool(true)},
		},
		CloudInitDiskId: seed.ID(),
	})
	if err != nil {
		return err
	}

	ctx.Export("ip", web.IpAddress)
	return nil
}
