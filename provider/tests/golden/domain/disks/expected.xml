<revisions>
  <update>
    <change path="disks[0].ioTune.totalIopsSec" kind="Add" impact="Live"/>
    <change path="disks[1]" kind="Add" impact="Live"/>
    <domain type="kvm">
      <name>web</name>
      <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
      <memory unit="KiB">1048576</memory>
      <currentMemory unit="KiB">1048576</currentMemory>
      <vcpu placement="static" current="1">1</vcpu>
      <os>
        <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
      </os>
      <devices>
        <disk type="file" device="disk">
          <driver name="qemu" type="qcow2" detect_zeroes="on"/>
          <source file="/srv/root.qcow2"/>
          <target dev="vda" bus="virtio"/>
          <address type="pci" domain="0x0000" bus="0x00" slot="0x04" function="0x0"/>
          <iotune>
            <total_iops_sec>500</total_iops_sec>
          </iotune>
        </disk>
        <disk type="block" device="disk">
          <source dev="/dev/vg/data"/>
          <driver type="raw" name="qemu"/>
          <target dev="vdb" bus="virtio"/>
        </disk>
      </devices>
    </domain>
  </update>
  <update>
    <change path="disks[0]" kind="Delete" impact="Live"/>
    <domain type="kvm">
      <name>web</name>
      <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
      <memory unit="KiB">1048576</memory>
      <currentMemory unit="KiB">1048576</currentMemory>
      <vcpu placement="static" current="1">1</vcpu>
      <os>
        <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
      </os>
      <devices>
        <disk type="block" device="disk">
          <source dev="/dev/vg/data"/>
          <driver type="raw" name="qemu"/>
          <target dev="vdb" bus="virtio"/>
        </disk>
      </devices>
    </domain>
  </update>
  <update>
    <change path="disks[0].cache" kind="Add" impact="Restart"/>
    <change path="disks[1]" kind="Add" impact="Restart" reason="SATA and IDE devices do not support hot-plug"/>
    <domain type="kvm">
      <name>web</name>
      <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
      <memory unit="KiB">1048576</memory>
      <currentMemory unit="KiB">1048576</currentMemory>
      <vcpu placement="static" current="1">1</vcpu>
      <os>
        <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
      </os>
      <devices>
        <disk type="block" device="disk">
          <source dev="/dev/vg/data"/>
          <driver type="raw" name="qemu" cache="none"/>
          <target dev="vdb" bus="virtio"/>
        </disk>
        <disk type="file" device="cdrom">
          <source file="/srv/tools.iso"/>
          <driver type="raw" name="qemu"/>
          <target dev="hda" bus="ide"/>
        </disk>
      </devices>
    </domain>
  </update>
</revisions>
