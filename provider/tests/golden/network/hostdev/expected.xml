<revisions>
  <create>
    <network>
      <name>lab</name>
      <forward mode="hostdev" managed="yes">
        <pf dev="eth0"/>
      </forward>
    </network>
  </create>
  <update>
    <change path="forwardDevices" kind="Update" impact="Restart"/>
    <network>
      <name>lab</name>
      <forward mode="hostdev" managed="yes">
        <address type="pci" domain="0x0" bus="0x3" slot="0x10" function="0x0"/>
        <address type="pci" domain="0x0" bus="0x3" slot="0x10" function="0x2"/>
      </forward>
    </network>
  </update>
</revisions>
