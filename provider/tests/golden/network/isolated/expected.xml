<revisions>
  <create>
    <network>
      <name>lab</name>
      <ip address="10.17.0.1" prefix="24">
        <dhcp>
          <range start="10.17.0.2" end="10.17.0.254"/>
        </dhcp>
      </ip>
      <domain name="lab.test" localOnly="yes"/>
      <bridge stp="off"/>
    </network>
  </create>
  <update>
    <change path="dhcp.enabled" kind="Add" impact="Live"/>
    <change path="dns.hosts[0]" kind="Add" impact="Live"/>
    <network>
      <name>lab</name>
      <ip address="10.17.0.1" prefix="24"/>
      <domain name="lab.test" localOnly="yes"/>
      <bridge stp="off"/>
      <dns>
        <host ip="10.17.0.5">
          <hostname>db</hostname>
        </host>
      </dns>
    </network>
  </update>
</revisions>
