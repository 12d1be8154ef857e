<revisions>
  <create>
    <network>
      <name>lab</name>
      <forward mode="bridge">
        <interface dev="eth0"/>
      </forward>
    </network>
  </create>
  <update>
    <change path="forwardDevices" kind="Update" impact="Restart"/>
    <change path="macvtapMode" kind="Add" impact="Restart"/>
    <network>
      <name>lab</name>
      <forward mode="vepa">
        <interface dev="eth0"/>
        <interface dev="eth1"/>
      </forward>
    </network>
  </update>
</revisions>
