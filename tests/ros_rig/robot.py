"""The robot's side: it starts the node, publishes to it and hears from it."""

import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
PATIENCE_S = 180  # long enough for the node to compile its kernels on a slow machine


class Robot(Node):
    def __init__(self):
        rclpy.init()
        super().__init__("robot")
        self.heard, self.process, self._spinner = defaultdict(list), None, SingleThreadedExecutor()
        self._spinner.add_node(self)

    def hear(self, kind, topic, qos=100, raw=False):
        self.heard[topic].clear()
        return self.create_subscription(kind, topic, lambda message: self.heard[topic].append(message), qos, raw=raw)

    @contextmanager
    def with_node(self, *arguments, module="tests.ros_rig.node"):
        """Ends it as Ctrl-C would."""
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
        )
        try:
            yield
            self.process.send_signal(signal.SIGINT)
            assert self.process.wait(60) == 0
        finally:
            self.process.kill()

    def spin(self, seconds):
        self._spinner.spin_once(timeout_sec=max(seconds, 0))

    def until(self, condition, again=lambda: None):
        """`again` is called at once and then each second, since best-effort messages can be lost."""
        deadline, due = time.monotonic() + PATIENCE_S, 0
        while not (result := condition()):
            assert self.process.poll() is None, "the node has ended"
            assert time.monotonic() < deadline, "the node never did what was awaited"
            if time.monotonic() > due:
                again()
                due = time.monotonic() + 1
            self.spin(0.02)
        return result
