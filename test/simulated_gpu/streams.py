"""Kernels compute at once, but each has its moment on a stream. Reading what was not waited for raises."""

import contextlib
import dataclasses
import itertools
import threading
import weakref

import torch

from . import memory


class PerThread(threading.local):
    """As in CUDA, a new thread is on the first device and its default stream, and has no error."""

    def __init__(self):
        self.active, self.device, self.streams, self.error = False, 0, {}, 0


here = PerThread()
_moments = itertools.count(1)
_lock = threading.RLock()
_finished = {}  # For each stream, the last moment that the host has waited for.
_copies = []
_defaults = {}
_all = weakref.WeakSet()


def index_of(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return here.device if index is None else index


def _merge(known, news):
    for stream, moment in list(news.items()):
        known[stream] = max(moment, known.get(stream, 0))


class Event:
    def __init__(self, *_, **__):
        self.seen = {}

    def record(self, stream=None):
        self.seen = dict((stream or current_stream()).seen)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        with _lock:
            _merge(_finished, self.seen)
            for copy in [copy for copy in _copies if copy.moment <= _finished.get(copy.stream, 0)]:
                copy.land()


class Stream:
    """``seen`` has the last moment of each stream that comes before this one's next kernel."""

    def __init__(self, device=None, priority=0):
        self.device, self.seen = torch.device("cuda", index_of(device)), {}
        _all.add(self)

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        _merge(self.seen, event.seen)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def is_capturing(self):
        return False

    def follows(self, stream, moment):
        return moment <= max(self.seen.get(stream, 0), _finished.get(stream, 0))

    def launch(self, reads, writes):
        """Gives the kernel's moment. What it touches is up to date when this returns."""
        error, here.error = here.error, 0
        if error:
            raise RuntimeError(f"CUDA error {error}, which an earlier call on this thread has left behind")
        memory.contexts.add(self.device.index)
        with _lock:
            if any(read.written and not self.follows(*read.written) for read in reads):
                raise RuntimeError(
                    "A kernel reads what another stream writes, without waiting for that stream."
                )
            for allocation in (*reads, *writes):
                while allocation.arriving:
                    allocation.arriving[0].land()
            moment = self.seen[self] = next(_moments)
            for allocation in writes:
                allocation.written = self, moment
        return moment

    def copy_later(self, target, source, moment):
        """Until it lands, the target holds rubbish. Host memory is read only then."""
        origin = memory.allocation_of(source)
        # The allocator hands freed memory out again in the order of the stream that it was taken on.
        watched = weakref.ref(origin) if origin and origin.stream is not self else None
        copy = Copy(self, moment, target, source.clone() if origin else source, watched)
        target.fill_(torch.nan if target.is_floating_point() else 1)
        with _lock:
            _copies.append(copy)
            if allocation := memory.allocation_of(target):
                allocation.arriving.append(copy)


@dataclasses.dataclass(eq=False)
class Copy:
    stream: Stream
    moment: int
    target: torch.Tensor
    source: torch.Tensor
    origin: weakref.ref | None

    def land(self):
        _copies.remove(self)
        if allocation := memory.allocation_of(self.target):
            allocation.arriving.remove(self)
        if self.origin is not None and self.origin() is None:
            raise RuntimeError("A tensor was freed while another stream was still copying it.")
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            self.target.data.copy_(self.source.data)


def current_stream(device=None):
    index = index_of(device)
    if index not in _defaults:
        _defaults.setdefault(index, Stream(index))
    return here.streams.get(index, _defaults[index])


def set_stream(stream):
    here.device = stream.device.index
    here.streams[here.device] = stream


@contextlib.contextmanager
def on_stream(stream):
    before = here.device, dict(here.streams)
    if stream is not None:
        set_stream(stream)
    try:
        yield
    finally:
        here.device, here.streams = before


def synchronize(device=None):
    for stream in list(_all):
        if stream.device.index == index_of(device):
            stream.synchronize()


def unfinished():
    """The streams with work that neither the host nor this device's current stream has waited for."""
    own = [stream for stream in list(_all) if stream.device.index == here.device]
    return [stream for stream in own if not current_stream().follows(stream, stream.seen.get(stream, 0))]
