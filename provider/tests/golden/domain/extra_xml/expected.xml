<revisions>
  <update>
    <change path="extraXml" kind="Add" impact="Restart"/>
    <domain type="kvm">
      <name>web</name>
      <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
      <memory unit="KiB">1048576</memory>
      <currentMemory unit="KiB">1048576</currentMemory>
      <vcpu placement="static" current="1">1</vcpu>
      <os>
        <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
      </os>
      <on_crash>restart</on_crash>
      <devices>
        <memballoon model="virtio"/>
        <sound model="ich9"/>
      </devices>
    </domain>
  </update>
  <update>
    <change path="memory" kind="Add" impact="Restart" reason="memory 2GiB is above maxMemory 1GiB"/>
    <change path="extraXml" kind="Update" impact="Restart"/>
    <domain type="kvm">
      <name>web</name>
      <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
      <memory unit="B">2147483648</memory>
      <currentMemory unit="GiB">2</currentMemory>
      <vcpu placement="static" current="1">1</vcpu>
      <os>
        <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
      </os>
      <on_crash>preserve</on_crash>
      <devices>
        <memballoon model="virtio"/>
      </devices>
    </domain>
  </update>
  <update>
    <change path="extraXml" kind="Delete" impact="Restart"/>
    <domain type="kvm">
      <name>web</name>
      <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
      <memory unit="B">2147483648</memory>
      <currentMemory unit="GiB">2</currentMemory>
      <vcpu placement="static" current="1">1</vcpu>
      <os>
        <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
      </os>
      <on_crash>destroy</on_crash>
      <devices>
        <memballoon model="virtio"/>
      </devices>
    </domain>
  </update>
</revisions>
