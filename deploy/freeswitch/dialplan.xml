<!-- For the dialplan context that customers' calls arrive in. -->
<include>
  <!-- FreeSWITCH's own caller ID prefers P-Preferred-Identity, which the caller writes. So only
       the carrier's P-Asserted-Identity is passed on, and only if it failed no check and the call
       was not forwarded. The carrier's profile needs p-asserted-id-parse set to verbatim. -->
  <extension name="pehchan-caller" continue="true">
    <condition field="destination_number" expression="^111$">
      <action application="set" data="pehchan_caller=anonymous"/>
    </condition>
    <!-- Pehchan never sees these headers, and a forwarded call need not state a cause. -->
    <condition field="${sip_h_Diversion}" expression="^$"/>
    <condition field="${sip_history_info}" expression="^$"/>
    <condition field="${sip_referred_by_user_stripped}" expression="^$"/>
    <condition field="${sip_full_from}" expression="(?i)^(?!.*validation-failed)"/>
    <condition field="${sip_Remote-Party-ID}" expression="^$|screen=yes"/>
    <condition field="${sip_P-Asserted-Identity}"
               expression="(?i)^(?!.*(?:validation-failed|phone-context)).*&lt;(?:sips?|tel):(\+?\d+)(?:[@;][^&lt;>&quot;]*)?>[^&lt;>&quot;]*$">
      <action application="set" data="pehchan_caller=$1"/>
    </condition>
  </extension>
  <extension name="to-pehchan">
    <condition field="destination_number" expression="^111$">
      <action application="set" data="continue_on_fail=true"/>
      <action application="set" data="hangup_after_bridge=false"/>
      <!-- FreeSWITCH passes a caller's own X- headers on, and Pehchan would believe them. Your IVR
           sets pehchan_id, pehchan_language and, to enrol, pehchan_code. An empty one is not sent. -->
      <action application="set" data="sip_copy_custom_headers=false"/>
      <action application="bridge" data="{absolute_codec_string=PCMA,sip_cid_type=pid,origination_caller_id_number=${pehchan_caller},media_timeout=5000,sip_h_X-Pehchan-Call=${uuid},sip_h_X-Pehchan-Id=${pehchan_id},sip_h_X-Pehchan-Code=${pehchan_code},sip_h_X-Pehchan-Language=${pehchan_language}}sofia/gateway/pehchan/pehchan"/>
      <!-- Busy, down, or ended with no transfer: the caller still reaches a person, unverified. -->
      <action application="callcenter" data="unverified@default"/>
    </condition>
  </extension>
  <!-- Pehchan's REFER lands here. That proves nothing: the desk must look up pehchan_ref. -->
  <extension name="from-pehchan">
    <condition field="destination_number" expression="^((un)?verified|flagged|enrolled)$"/>
    <condition field="${sip_refer_to}" expression="pehchan-ref=([0-9a-f]{32})">
      <action application="set" data="pehchan_ref=$1"/>
      <!-- mod_callcenter copies to the agent's leg only the variables that are named here. -->
      <action application="set" data="cc_export_vars=pehchan_ref"/>
      <action application="callcenter" data="${destination_number}@default"/>
      <anti-action application="callcenter" data="unverified@default"/>
    </condition>
  </extension>
</include>
