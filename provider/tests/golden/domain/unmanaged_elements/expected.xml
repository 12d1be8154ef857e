<revisions>
  <update>
    <change path="title" kind="Add" impact="Live"/>
    <change path="graphics" kind="Add" impact="Restart"/>
    <change path="watchdog" kind="Add" impact="Restart"/>
    <change path="smbios" kind="Add" impact="Restart"/>
    <domain type="kvm">
      <name>web</name>
      <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
      <memory unit="KiB">1048576</memory>
      <currentMemory unit="KiB">1048576</currentMemory>
      <vcpu placement="static" current="1">1</vcpu>
      <os>
        <type arch="x86_64" machine="pc-i440fx-7.2">hvm</type>
        <smbios mode="sysinfo"/>
      </os>
      <metadata>
        <app:owner xmlns:app="urn:example:app">operations</app:owner>
      </metadata>
      <on_crash>coredump-restart</on_crash>
      <devices>
        <sound model="ich9"/>
        <graphics type="vnc" autoport="yes">
          <listen address="127.0.0.1" type="address"/>
        </graphics>
        <watchdog model="i6300esb" action="reset"/>
        <input type="tablet" bus="usb"/>
      </devices>
      <title>Web server</title>
      <sysinfo type="smbios">
        <system>
          <entry name="serial">A1</entry>
        </system>
      </sysinfo>
    </domain>
  </update>
  <update>
    <change path="title" kind="Delete" impact="Live"/>
    <change path="graphics" kind="Delete" impact="Restart"/>
    <change path="watchdog" kind="Delete" impact="Restart"/>
    <change path="smbios" kind="Delete" impact="Restart"/>
    <domain type="kvm">
      <name>web</name>
      <uuid>0c7e5a52-3f0b-4d1c-8a6e-2b9d4f7a1c30</uuid>
      <memory unit="KiB">1048576</memory>
      <currentMemory unit="KiB">1048576</currentMemory>
      <vcpu placement="static" current="1">1</vcpu>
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
  </update>
</revisions>
