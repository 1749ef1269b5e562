"""Runs `smpdc bench` with its stores on a disk whose every flush takes 2 ms. It needs root.

python3 tests/powercut/slow_bench.py SMPDC [ARGUMENT...]
"""

import subprocess
import sys

from powercut import Disk, DiskError

FLUSH_MS = 2


def main() -> int:
    if len(sys.argv) < 2:
        print(__doc__, file=sys.stderr)
        return 2
    try:
        with Disk(size_mb=4096) as disk:
            disk.flush_delay(FLUSH_MS)
            return subprocess.call([sys.argv[1], "bench", "--dir", disk.path, *sys.argv[2:]])
    except DiskError as error:
        print(f"cannot make the slow disk: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
