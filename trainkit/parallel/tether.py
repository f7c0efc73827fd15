"""Ties a rank's life to its launcher's."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

_PERIOD_SECONDS = 0.1


def die_with(launcher_pid: int, pulse: Path | None = None) -> None:
    """Ends this process once it is an orphan. Until then it keeps touching `pulse`, as a sign of life."""

    def follow() -> None:
        while os.getppid() == launcher_pid:
            if pulse:
                with suppress(OSError):
                    pulse.touch()
            time.sleep(_PERIOD_SECONDS)
        os._exit(1)

    threading.Thread(target=follow, name="trainkit-tether", daemon=True).start()
