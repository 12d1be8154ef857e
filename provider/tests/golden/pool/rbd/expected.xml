<revisions>
  <create>
    <pool type="rbd">
      <name>images</name>
      <source>
        <host name="mon1.example"/>
        <host name="mon2.example" port="3300"/>
        <name>vms</name>
      </source>
    </pool>
  </create>
</revisions>
