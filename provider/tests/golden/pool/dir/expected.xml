<revisions>
  <create>
    <pool type="dir">
      <name>images</name>
      <target>
        <path>/srv/images</path>
      </target>
      <source/>
    </pool>
  </create>
  <update>
    <change path="permissions.mode" kind="Add" impact="Restart"/>
    <change path="permissions.group" kind="Add" impact="Restart"/>
    <pool type="dir">
      <name>images</name>
      <target>
        <path>/srv/images</path>
        <permissions>
          <mode>0750</mode>
          <group>107</group>
        </permissions>
      </target>
      <source/>
    </pool>
  </update>
  <replace>
    <change path="path" kind="Update" impact="Replace"/>
    <pool type="dir">
      <name>images</name>
      <target>
        <path>/srv/other</path>
        <permissions>
          <mode>0750</mode>
          <group>107</group>
        </permissions>
      </target>
      <source/>
    </pool>
  </replace>
</revisions>
