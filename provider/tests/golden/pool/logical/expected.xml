<revisions>
  <create>
    <pool type="logical">
      <name>images</name>
      <source>
        <device path="/dev/sdb"/>
        <device path="/dev/sdc"/>
        <name>images</name>
      </source>
      <target/>
    </pool>
  </create>
  <update>
    <change path="initialize" kind="Add" impact="Free"/>
    <pool type="logical">
      <name>images</name>
      <source>
        <device path="/dev/sdb"/>
        <device path="/dev/sdc"/>
        <name>images</name>
      </source>
      <target/>
    </pool>
  </update>
</revisions>
