<revisions>
  <create>
    <network>
      <name>lab</name>
      <ip address="10.17.0.1" prefix="24">
        <dhcp>
          <range start="10.17.0.2" end="10.17.0.254"/>
        </dhcp>
      </ip>
      <bridge stp="off"/>
      <forward mode="route">
        <interface dev="eth0"/>
      </forward>
    </network>
  </create>
  <update>
    <change path="mode" kind="Update" impact="Restart"/>
    <change path="forwardDevices" kind="Delete" impact="Restart"/>
    <change path="routes[0]" kind="Add" impact="Restart"/>
    <network>
      <name>lab</name>
      <ip address="10.17.0.1" prefix="24">
        <dhcp>
          <range start="10.17.0.2" end="10.17.0.254"/>
        </dhcp>
      </ip>
      <bridge stp="off"/>
      <route gateway="10.17.0.2" address="192.168.5.0" prefix="24"/>
      <forward mode="open"/>
    </network>
  </update>
</revisions>
