<revisions>
  <create>
    <pool type="netfs">
      <name>images</name>
      <target>
        <path>/mnt/images</path>
      </target>
      <source>
        <host name="nas.example"/>
        <dir path="/export/images"/>
        <format type="nfs"/>
      </source>
    </pool>
  </create>
  <update>
    <change path="extraXml" kind="Add" impact="Restart"/>
    <pool type="netfs">
      <name>images</name>
      <target>
        <path>/mnt/images</path>
      </target>
      <source>
        <host name="nas.example"/>
        <dir path="/export/images"/>
        <format type="nfs"/>
        <protocol ver="4"/>
      </source>
    </pool>
  </update>
  <update>
    <change path="extraXml" kind="Delete" impact="Restart"/>
    <pool type="netfs">
      <name>images</name>
      <target>
        <path>/mnt/images</path>
      </target>
      <source>
        <host name="nas.example"/>
        <dir path="/export/images"/>
        <format type="nfs"/>
      </source>
    </pool>
  </update>
</revisions>
