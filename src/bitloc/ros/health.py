"""What goes on /diagnostics."""

import math
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from bitloc.site.estimate import Estimate, State

OK, WARN, ERROR, STALE = range(4)
_LEVELS = {State.TRACKING: OK, State.DEGRADED: WARN, State.COASTING: WARN, State.SEARCHING: ERROR}
_LASTS_S = 5.0  # a problem that has not come again for so long is over
_RECENT = 20  # scans
LARGE_SCANS = "Fast DDS loses large scans unless it is given large_scans.xml, from `bitloc ros --share`"


class Health:
    def __init__(self, scan_timeout: float, warn: Callable[[str], None], clock: Callable[[], float] = time.monotonic):
        self._scan_timeout, self._warn, self._clock = scan_timeout, warn, clock
        self._problems: dict[str, tuple[float, str]] = {}
        self._mentioned: set[str] = set()
        self._recent: deque[tuple[float, float, float]] = deque(maxlen=_RECENT)
        self._scans, self._estimate = 0, Estimate(State.SEARCHING)
        self.awaited = "no scan has come yet"
        """Said until the first scan."""

    def problem(self, kind: str, words: str) -> None:
        """Logged when it begins, and reported for as long as it keeps coming."""
        if self._clock() - self._problems.get(kind, (-math.inf, ""))[0] > _LASTS_S:
            self._warn(words)
        self._problems[kind] = self._clock(), words

    def mention(self, words: str) -> None:
        """Logged once, and no fault."""
        if words not in self._mentioned:
            self._mentioned.add(words)
            self._warn(words)

    def scan_done(self, stamp: float, estimate: Estimate, seconds: float) -> None:
        self._scans, self._estimate = self._scans + 1, estimate
        self._recent.append((self._clock(), seconds, stamp))

    def status(self) -> tuple[int, str, dict[str, str]]:
        """The level, the message and the values."""
        now, estimate = self._clock(), self._estimate
        times, latencies, stamps = np.reshape(self._recent, (-1, 3)).T
        silence = now - times[-1] if len(times) else math.inf
        if len(stamps) == _RECENT and silence <= self._scan_timeout:
            steps = np.diff(stamps)
            if np.mean(steps > 1.8 * (usual := np.percentile(steps, 20))) > 0.25 and usual > 0:
                cause = "They come faster than they are localized" if np.median(latencies) > usual else LARGE_SCANS
                self.problem("missed", f"Many scans are missed. {cause}.")
        problems = [words for since, words in self._problems.values() if now - since <= _LASTS_S]
        if silence > self._scan_timeout:
            level, state = STALE, "no scans"
            summary = f"no scan for {silence:.1f} s" if self._recent else self.awaited
        else:
            level, state = max(_LEVELS[estimate.state], WARN * bool(problems)), estimate.state.value
            summary = f"{state}: {estimate.reason}" if estimate.reason else state
        values = {"state": state, "scans": str(self._scans)}
        if level != STALE:
            covariance = estimate.covariance
            values |= {
                "inlier_share": f"{estimate.fit:.3f}",
                "latency_ms": f"{1e3 * np.median(latencies):.2f}",
                "worst_latency_ms": f"{1e3 * latencies.max():.2f}",
                "rate_hz": f"{(len(times) - 1) / max(np.ptp(times), 1e-9):.1f}",
                "deviation_m": "" if covariance is None else f"{np.sqrt(np.trace(covariance[:3, :3])):.3f}",
                "weak": " / ".join("{} {:.2f} {:.2f} {:.2f}".format(each.kind, *each.axis) for each in estimate.weak),
            }
        return level, ". ".join([summary, *(words.rstrip(".") for words in problems)]), values
