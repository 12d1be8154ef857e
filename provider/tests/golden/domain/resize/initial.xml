<domain type="kvm">
  <name>web</name>
  <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
  <memory unit="KiB">4194304</memory>
  <currentMemory unit="KiB">1048576</currentMemory>
  <vcpu placement="static" current="1">2</vcpu>
  <vcpus>
    <vcpu id="0" enabled="yes" hotpluggable="no"/>
    <vcpu id="1" enabled="no" hotpluggable="yes"/>
  </vcpus>
  <os>
    <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
  </os>
  <devices>
    <memballoon model="virtio"/>
  </devices>
</domain>
