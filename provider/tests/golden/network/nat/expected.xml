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
      <forward mode="nat"/>
    </network>
  </create>
  <update>
    <change path="dhcp.hosts[0]" kind="Add" impact="Live"/>
    <change path="dhcp.leaseTime" kind="Add" impact="Live"/>
    <network>
      <name>lab</name>
      <ip address="10.17.0.1" prefix="24">
        <dhcp>
          <range start="10.17.0.2" end="10.17.0.254">
            <lease expiry="7200" unit="seconds"/>
          </range>
          <host mac="52:54:00:00:00:01" ip="10.17.0.10" name="web"/>
        </dhcp>
      </ip>
      <bridge stp="off"/>
      <forward mode="nat"/>
    </network>
  </update>
  <update>
    <change path="addresses" kind="Update" impact="Restart"/>
    <change path="mtu" kind="Add" impact="Restart"/>
    <network>
      <name>lab</name>
      <ip address="10.17.0.1" prefix="24">
        <dhcp>
          <range start="10.17.0.2" end="10.17.0.254">
            <lease expiry="7200" unit="seconds"/>
          </range>
          <host mac="52:54:00:00:00:01" ip="10.17.0.10" name="web"/>
        </dhcp>
      </ip>
      <bridge stp="off"/>
      <forward mode="nat">
        <nat ipv6="yes"/>
      </forward>
      <ip family="ipv6" address="fd00:17::1" prefix="64">
        <dhcp>
          <range start="fd00:17::2" end="fd00:17::ffff">
            <lease expiry="7200" unit="seconds"/>
          </range>
        </dhcp>
      </ip>
      <mtu size="9000"/>
    </network>
  </update>
</revisions>
