"""The ROS 2 node. Only `node` imports ROS; the rest works on serialized messages."""
