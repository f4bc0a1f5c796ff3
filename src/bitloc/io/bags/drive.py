"""A bag's LiDAR topic as a drive."""

from functools import cached_property

import numpy as np

from bitloc.geometry.scan import Scan
from bitloc.io.bags import messages
from bitloc.io.bags.bag import Bag
from bitloc.io.bags.clouds import scan_from_livox, scan_from_point_cloud
from bitloc.io.bags.frames import BASE, Frames
from bitloc.io.bags.storage import Bytes
from bitloc.io.recording import Recording


class BagDrive(Recording):
    def __init__(self, bag: Bag, topic: str | None, deskewed: bool):
        self.bag, self.topic = bag, bag.choose(topic, messages.CLOUD_TYPES, "LiDAR", "--topic")
        self.files = bag.files
        super().__init__(bag.path, "bag", len(self.topic), self.topic.stamps(), deskewed)

    @cached_property
    def frame(self) -> str:
        """The one that the scans' points are in."""
        return self.topic.frame(self.kept.item(0))

    @cached_property
    def frames(self) -> Frames:
        return Frames(self.bag)

    def mounting(self) -> np.ndarray | None:
        return self.frames.mounting(BASE, self.frame)

    def _read(self, place: int, stamp: float) -> Scan:
        type, encoding = self.topic.type, self.topic.encoding

        def decode(raw: Bytes) -> Scan:
            if type == messages.POINT_CLOUD:
                return scan_from_point_cloud(messages.deserialize(raw, type, encoding), stamp)
            return scan_from_livox(raw, encoding, stamp)

        return self.topic.decode(place, decode)
