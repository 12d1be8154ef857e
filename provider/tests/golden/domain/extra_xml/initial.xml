<domain type="kvm">
  <name>web</name>
  <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
  <memory unit="KiB">1048576</memory>
  <currentMemory unit="KiB">1048576</currentMemory>
  <vcpu placement="static">1</vcpu>
  <os>
    <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
  </os>
  <on_crash>destroy</on_crash>
  <devices>
    <memballoon model="virtio"/>
  </devices>
</domain>
