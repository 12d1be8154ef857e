<revisions>
  <create>
    <pool type="iscsi">
      <name>images</name>
      <source>
        <host name="san.example" port="3260"/>
        <device path="iqn.2024-01.example.san:images"/>
        <initiator>
          <iqn name="iqn.2024-01.example.kvm:one"/>
        </initiator>
      </source>
      <target>
        <path>/dev/disk/by-path</path>
      </target>
    </pool>
  </create>
</revisions>
