<!-- For sip_profiles/external/. Pehchan is 10.0.0.10; list this PBX in its `trunks`. -->
<include>
  <gateway name="pehchan">
    <param name="proxy" value="10.0.0.10:5060"/>
    <param name="register" value="false"/>
    <param name="caller-id-in-from" value="true"/>
    <param name="ping" value="15"/>
  </gateway>
</include>
