<domain type="kvm">
  <name>web</name>
  <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
  <memory unit="KiB">1048576</memory>
  <currentMemory unit="KiB">1048576</currentMemory>
  <vcpu placement="static">1</vcpu>
  <os>
    <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
  </os>
  <devices>
    <interface type="network">
      <mac address="52:54:00:00:00:01"/>
      <source network="lab"/>
      <model type="virtio"/>
      <driver queues="4"/>
      <address type="pci" domain="0x0000" bus="0x00" slot="0x03" function="0x0"/>
    </interface>
  </devices>
</domain>
