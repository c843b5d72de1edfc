"""How much host memory this process can still take, under whichever container or scheduler limits it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import NoRoomError

# For cgroup v2 and v1: the file with the limit, and the counters for what cannot be dropped from memory.
_V2 = "memory.max", ("anon", "shmem")
_V1 = "memory.limit_in_bytes", ("total_rss", "total_shmem")


def _cgroup_room(root: Path) -> Iterator[int]:
    """Slurm puts its limit on the job, a few levels above the process. A container sees only its own level."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        limit, counters = _V1 if controllers else _V2
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No such level, or "max".
                stat = dict(row.split() for row in (mount / group / "memory.stat").read_text().splitlines())
                yield int((mount / group / limit).read_text()) - sum(
                    int(stat.get(key, 0)) for key in counters
                )


def available_memory(root: Path = Path("/")) -> int:
    words = (root / "proc/meminfo").read_text().split()
    limits = [int(words[words.index("MemAvailable:") + 1]) << 10]
    with contextlib.suppress(OSError):
        limits += _cgroup_room(root)
    # Where Slurm has no cgroups, it watches the job's processes and kills it.
    if (megabytes := os.environ.get("SLURM_MEM_PER_NODE", "")).isdigit() and int(megabytes):
        resident = int((root / "proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        limits.append((int(megabytes) << 20) - resident)
    return min(limits)


def check_memory(nbytes: int) -> None:
    if nbytes and nbytes > (free := available_memory()):
        raise NoRoomError(
            f"A copy of the weights needs {nbytes / 1e9:.1f} GB of host memory, and {free / 1e9:.1f} GB are "
            'free. Free some; on an engine\'s host, staging="none" needs no copy.'
        )
