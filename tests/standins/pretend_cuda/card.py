"""What `torch.cuda` says of the two pretend cards. A test may patch `properties` to get a smaller or an older one."""

import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from . import ledger
from .places import HOST, caller

DEVICES = (torch.device("cuda", 0), torch.device("cuda", 1))
properties = SimpleNamespace(name="Pretend GPU", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132)
state = SimpleNamespace(current=0, first_user=None)


def resolve(device):
    """A device argument as `HOST`, one of `DEVICES`, or a device of another type."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return HOST if device.type == "cpu" else device
    index = state.current if device.index is None else device.index
    if index >= len(DEVICES):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return DEVICES[index]


def properties_of(device=None):
    return SimpleNamespace(**vars(properties), uuid=f"pretend-{resolve('cuda' if device is None else device).index}")


def use():
    """A process that was forked after CUDA started cannot use it."""
    state.first_user = state.first_user or os.getpid()
    if state.first_user != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")


def set_device(device):
    if (place := resolve(device)) not in DEVICES:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    state.current = place.index


@contextmanager
def on_device(device):
    before = state.current
    set_device(device)
    try:
        yield
    finally:
        state.current = before


def set_sync_debug_mode(mode):
    ledger.state.sync_debug_mode = mode if isinstance(mode, int) else ("default", "warn", "error").index(mode)


class Event:
    """All work is done when its call returns, so an event has always happened, and a stream is always empty."""

    def __init__(self, *args, **options):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        ledger.wait("Event.synchronize")


class Stream:
    cuda_stream = 0

    def __init__(self, *args, **options):
        pass

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        return event or Event()

    def synchronize(self):
        ledger.wait("Stream.synchronize")


def is_available():
    # The rest of PyTorch would go on to ask the driver.
    return not caller().startswith("torch.") or caller().startswith("torch.cuda.amp")


def _saved_location(storage):
    place = getattr(storage, "pretend_place", HOST)
    return None if place is HOST else str(place)


def _restore(storage, location):
    if not location.startswith("cuda"):
        return None
    storage.pretend_place = resolve(location)
    return storage


def install():
    vars(torch.cuda).update(
        is_available=is_available,
        device_count=lambda: len(DEVICES),
        current_device=lambda: state.current,
        set_device=set_device,
        device=on_device,
        get_device_name=lambda device=None: properties.name,
        get_device_capability=lambda device=None: (properties.major, properties.minor),
        get_device_properties=properties_of,
        is_bf16_supported=lambda including_emulation=True: including_emulation or properties.major >= 8,
        mem_get_info=lambda device=None: (properties.total_memory, properties.total_memory),
        memory_allocated=lambda device=None: 0,
        memory_reserved=lambda device=None: 0,
        empty_cache=lambda: None,
        synchronize=lambda device=None: ledger.wait("synchronize"),
        set_sync_debug_mode=set_sync_debug_mode,
        get_sync_debug_mode=lambda: ledger.state.sync_debug_mode,
        Event=Event,
        Stream=Stream,
        current_stream=lambda device=None: Stream(),
        stream=lambda stream: nullcontext(),
    )
    torch.Tensor.record_stream = lambda tensor, stream: None
    # As with a real card, a saved tensor is loaded where it was unless `map_location` says otherwise.
    torch.serialization.register_package(0, _saved_location, _restore)
