<revisions>
  <update>
    <change path="domain" kind="Add" impact="Restart"/>
    <change path="dhcp.hosts[0]" kind="Add" impact="Live"/>
    <change path="dhcp.hosts" kind="Add" impact="Free"/>
    <network>
      <name>lab</name>
      <uuid>5b1f0c1e-7d0a-4c55-9a53-0d6e1c2b3a41</uuid>
      <metadata>
        <app:owner xmlns:app="urn:example:app">operations</app:owner>
      </metadata>
      <forward mode="nat">
        <nat>
          <port start="2000" end="3000"/>
        </nat>
      </forward>
      <bridge name="virbr3" zone="trusted" stp="off" delay="0"/>
      <mac address="52:54:00:aa:bb:cc"/>
      <ip address="10.17.0.1" netmask="255.255.255.0">
        <dhcp>
          <range start="10.17.0.100" end="10.17.0.200"/>
          <host mac="52:54:00:00:00:01" ip="10.17.0.10"/>
          <host mac="52:54:00:00:00:09" name="other" ip="10.17.0.9"/>
        </dhcp>
      </ip>
      <domain name="lab.test"/>
    </network>
  </update>
  <update>
    <change path="addresses" kind="Update" impact="Restart"/>
    <change path="domain" kind="Delete" impact="Restart"/>
    <change path="dhcp.hosts[0]" kind="Delete" impact="Live"/>
    <network>
      <name>lab</name>
      <uuid>5b1f0c1e-7d0a-4c55-9a53-0d6e1c2b3a41</uuid>
      <metadata>
        <app:owner xmlns:app="urn:example:app">operations</app:owner>
      </metadata>
      <forward mode="nat">
        <nat>
          <port start="2000" end="3000"/>
        </nat>
      </forward>
      <bridge name="virbr3" zone="trusted" stp="off" delay="0"/>
      <mac address="52:54:00:aa:bb:cc"/>
      <ip address="10.18.0.1" prefix="24">
        <dhcp>
          <range start="10.18.0.2" end="10.18.0.254"/>
        </dhcp>
      </ip>
    </network>
  </update>
</revisions>
