"""Running every kernel that live messages will need, so that no scan waits for a compiler."""

from itertools import product

import numpy as np

from bitloc.geometry.scan import Scan
from bitloc.io.bags import messages, outgoing
from bitloc.io.fields import scan_from_fields
from bitloc.site.site import Site
from bitloc.site.warming import view_of_map
from bitloc.tracking.localizer import Localizer

_RAYS = 8000
_READ = (messages.POINT_CLOUD, *messages.IMU_TYPES, outgoing.POSE, outgoing.ODOMETRY, outgoing.TF)


def rehearse(site: Site) -> None:
    for type in _READ:
        messages.typestore("cdr").get_msgdef(messages.full_name(type))  # generates its reader and its writer
    # The reader is compiled for each mix of field types. These are the ones that drivers use.
    for shine, clock in product((None, "f4", "u1"), (None, "f4", "f8", "u4")):
        kinds = {"x": "f4", "y": "f4", "z": "f4", "intensity": shine, "t": clock}
        table = np.ones(300, [(name, kind) for name, kind in kinds.items() if kind])
        if clock:
            table["t"] = np.arange(300)
        table.flags.writeable = False  # as in a message
        scan_from_fields({name: table[name] for name in table.dtype.names or ()}, 0.0)

    # A view of the map serves as a scan: to be found, followed, missed, and left behind.
    (seen, pose), rng = view_of_map(site.finder, _RAYS), np.random.default_rng(0)
    localizer = Localizer(site, site.T_map_local @ pose)
    for number, cloud in enumerate((seen, seen, seen, seen[:0], seen, seen * 0.7, seen * 0.7, seen)):
        stamp = 0.1 * number
        for tick in range(5):
            localizer.add_imu(stamp + 0.02 * tick, (0, 0, 0), (0, 0, 9.8))
        intensity, times = rng.uniform(0, 255, len(cloud)), rng.uniform(0, 0.1, len(cloud))
        localizer.update(Scan(cloud, intensity, times, stamp), np.eye(4) if number > 1 else None)
        localizer.predict(stamp + 0.1)
