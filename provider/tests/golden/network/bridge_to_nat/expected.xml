<revisions>
  <create>
    <network>
      <name>lab</name>
      <bridge name="ovs0"/>
      <virtualport type="openvswitch"/>
      <forward mode="bridge"/>
    </network>
  </create>
  <update>
    <change path="portGroups[0]" kind="Add" impact="Live"/>
    <network>
      <name>lab</name>
      <bridge name="ovs0"/>
      <virtualport type="openvswitch"/>
      <forward mode="bridge"/>
      <portgroup name="trunk">
        <vlan>
          <tag id="10"/>
          <tag id="20"/>
        </vlan>
      </portgroup>
    </network>
  </update>
  <update>
    <change path="mode" kind="Delete" impact="Restart"/>
    <change path="addresses" kind="Add" impact="Restart"/>
    <change path="virtualPort.type" kind="Delete" impact="Restart"/>
    <change path="portGroups[0]" kind="Delete" impact="Live"/>
    <network>
      <name>lab</name>
      <ip address="10.17.0.1" prefix="24">
        <dhcp>
          <range start="10.17.0.2" end="10.17.0.254"/>
        </dhcp>
      </ip>
      <bridge stp="off"/>
      <forward mode="nat"/>
    </network>
  </update>
</revisions>
