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
      <host mac="52:54:00:00:00:09" name="other" ip="10.17.0.9"/>
    </dhcp>
  </ip>
</network>
