<?xml version="1.0" encoding="UTF-8"?>
<!-- For Fast DDS, whose own shared memory holds half a megabyte: less than one scan. Point
     FASTRTPS_DEFAULT_PROFILES_FILE at this file for the LiDAR's driver and for bitloc. To keep ROS off the network, add
     <interfaceWhiteList><address>127.0.0.1</address></interfaceWhiteList> after the type UDPv4. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>roomy_memory</transport_id>
      <type>SHM</type>
      <segment_size>33554432</segment_size>
      <port_queue_capacity>2048</port_queue_capacity>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>network</transport_id>
      <type>UDPv4</type>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_scans" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>roomy_memory</transport_id>
        <transport_id>network</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
