from collections.abc import Callable, Sequence

_Rows = tuple[int, int, int, int, int, int]

def vector_widths() -> list[int]: ...
def use_vector_width(lanes: int, /) -> None: ...
def prefer_huge_pages(memory: int, size: int, /) -> None: ...
def infonce(
    x: _Rows,
    labels: int,
    domains: int,
    mask: int,
    matched: bool,
    width: int,
    own: int,
    tau: float,
    mean: bool,
    loss: int,
    grad: int,
    stats: int,
    totals: int,
    exchange: Callable[[], None] | None,
    threads: int,
    supcon: bool,
    tau_slope: int,
    /,
) -> None: ...
def mmd(x: _Rows, ids: int, domains: int, gammas: list[float], loss: int, grad: int, threads: int, /) -> None: ...
def coral(
    x: _Rows,
    ids: int,
    domains: int,
    gram: bool,
    weight: float,
    mean_weight: float,
    loss: int,
    grad: int,
    counts: int,
    means: int,
    shared: int,
    exchange: Callable[[], object] | None,
    threads: int,
    /,
) -> None: ...
def distance(x: _Rows, mask: int, entries: int, metric: int, loss: int, grad: int, threads: int, /) -> None: ...
def search(
    queries: _Rows,
    query_scales: int,
    keys: _Rows,
    scales: int,
    extra: int,
    query_order: int,
    key_order: int,
    segments: int,
    count: int,
    columns: int,
    k: int,
    places: int,
    measures: int,
    dropped_bits: int,
    gain: float,
    threads: int,
    /,
) -> bool: ...
def mix(
    source: _Rows,
    out: _Rows,
    first: int,
    second: int,
    lam: int,
    lam_stride: int,
    scale: int,
    shift: int,
    channels: int,
    run: int,
    device: int,
    stream: int,
    threads: int,
    /,
) -> None: ...
def augment(
    source: int,
    shape: Sequence[int],
    strides: Sequence[int],
    first: int,
    second: int,
    first_views: int,
    second_views: int,
    lam: int,
    scale: Sequence[float],
    shift: Sequence[float],
    out: int,
    dtype: int,
    rows: int,
    size: int,
    device: int,
    stream: int,
    threads: int,
) -> None: ...
def trees(
    columns: int,
    thresholds: int,
    leaves: int,
    shape: Sequence[int],
    x: int,
    count: int,
    width: int,
    sums: int,
    threads: int,
    /,
) -> None: ...
def why_not_gpu(device: int, /) -> str | None: ...
