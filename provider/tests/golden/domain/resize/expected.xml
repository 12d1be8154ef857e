<revisions>
  <update>
    <change path="vcpu" kind="Update" impact="Live"/>
    <change path="memory" kind="Update" impact="Live"/>
    <domain type="kvm">
      <name>web</name>
      <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
      <memory unit="KiB">4194304</memory>
      <currentMemory unit="GiB">2</currentMemory>
      <vcpu placement="static" current="2">2</vcpu>
      <os>
        <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
      </os>
      <devices>
        <memballoon model="virtio"/>
      </devices>
      <vcpus>
        <vcpu id="0" enabled="yes" hotpluggable="no"/>
        <vcpu id="1" enabled="yes" hotpluggable="yes"/>
      </vcpus>
    </domain>
  </update>
  <update>
    <change path="vcpu" kind="Update" impact="Restart" reason="vcpu 3 is above maxVcpu 2"/>
    <change path="memory" kind="Update" impact="Restart" reason="memory 8GiB is above maxMemory 4GiB"/>
    <domain type="kvm">
      <name>web</name>
      <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
      <memory unit="B">8589934592</memory>
      <currentMemory unit="GiB">8</currentMemory>
      <vcpu placement="static" current="3">3</vcpu>
      <os>
        <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
      </os>
      <devices>
        <memballoon model="virtio"/>
      </devices>
      <vcpus>
        <vcpu id="0" enabled="yes" hotpluggable="no"/>
        <vcpu id="1" enabled="yes" hotpluggable="yes"/>
        <vcpu id="2" enabled="yes" hotpluggable="yes"/>
      </vcpus>
    </domain>
  </update>
</revisions>
