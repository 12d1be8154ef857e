<domain type="kvm">
  <name>web</name>
  <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
  <memory unit="KiB">1048576</memory>
  <currentMemory unit="KiB">1048576</currentMemory>
  <vcpu placement="static">1</vcpu>
  <os>
    <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
  </os>
  <metadata>
    <app:owner xmlns:app="urn:example:app">operations</app:owner>
  </metadata>
  <on_crash>coredump-restart</on_crash>
  <devices>
    <sound model="ich9"/>
  </devices>
</domain>
