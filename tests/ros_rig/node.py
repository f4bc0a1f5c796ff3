"""`bitloc ros`, with stand-ins for the message packages that PyPI lacks.

The node reads and writes serialized messages, so any type of unbounded size carries the real bytes.
"""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

from std_msgs.msg import ByteMultiArray, String

from bitloc.cli.main import main
from bitloc.ros import node

if not find_spec("tf2_msgs"):
    sys.modules["tf2_msgs.msg"] = SimpleNamespace(TFMessage=String)
TFMessage, LivoxMessage = node._ros_type("tf2_msgs/TFMessage"), ByteMultiArray
node.CLOUD_TYPES += ("std_msgs/ByteMultiArray",)

if __name__ == "__main__":
    sys.exit(main(["ros", *sys.argv[1:]]))
