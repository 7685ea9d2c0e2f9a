"""MMD. fastdg/losses/mmd.py has the formulas. Narrow rows take one sweep, and wide ones the path of _wide.py.

Rows are centred and divided by a `unit` that fits them to float16. Distances come from that copy, `z`. W needs the
range of bfloat16, so it multiplies a bfloat16 copy, `y`, in which ones follow each row: `pulls`, W y, then ends with
W's row sums. A `low`, unless None, holds what rounding left over. `facts` has the rows' squared norms, shares and ids.
In one column every row has near copies, which products cannot tell apart. `line` then holds it in float32 to subtract.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from . import _launch, _wide
from ._launch import Example, Tile, ceil_div, round_up, shaped
from ._plan import Buffer, Plan, example, planned
from ._tiles import add_product, added, block, is_last

# By (Hopper, split). A sweep's depth is the widest row that it takes.
SWEEP = {
    (True, False): Tile(64, 32, 128, 4, 3), (True, True): Tile(64, 32, 128, 4, 2),
    (False, False): Tile(64, 32, 128, 4, 2), (False, True): Tile(32, 32, 128, 4, 2),
}  # fmt: skip
WIDE = {True: Tile(128, 64, 64, 8, 3), False: Tile(64, 64, 32, 4, 3)}  # By Hopper.
STRETCH = 1024  # How many rows the survey loads at once.
# The places in `stats`. A squared distance of `z` times UNIT^2 meets the gammas, LENGTH scales the gradient, and USUAL
# is one unmasked row's squared norm. VALUES, each program's part of the loss, start at a power of two.
UNIT, LENGTH, PRESENT, TOTAL, FINISHED, USUAL, VALUES = map(tl.constexpr, (*range(6), 8))


@triton.jit
def unmasked(mask, rows, count):
    return rows < count if mask is None else tl.load(mask + rows, rows < count, 0) != 0


@triton.jit(do_not_specialize=["count", "domains"], debug=True)
def survey_kernel(
    x, ids, mask, means, found, count, width, row_stride, stride, id_stride, domains, gammas,
    LOADED: tl.constexpr, UNBIASED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Program p owns 8 columns and domain p, and reads every unmasked row. It writes their `means`, and in four rows of
    `found` their furthest value from the first row's, whether the domain takes part, its size, and which row is first.
    It checks the `gammas` if LOADED of them lie in memory. Bound by latency."""
    p, columns = tl.program_id(0), tl.program_id(0).to(tl.int64) * 8 + tl.arange(0, 8)
    for g in tl.static_range(LOADED):
        gamma = tl.load(gammas + g).to(tl.float32)
        tl.device_assert((gamma > 0) & (gamma < float("inf")), "each of gammas must be positive and finite")
    top, kept = 0, count
    if mask is not None:
        top, kept = count, 0
        for i in range(0, count, ROWS):
            live = unmasked(mask, i + tl.arange(0, ROWS), count)
            top = tl.minimum(top, tl.min(tl.where(live, i + tl.arange(0, ROWS), count)))
            kept += tl.sum(live.to(tl.int32))
    first_row = x + tl.cast(top, tl.int64) * row_stride
    first = tl.load(first_row + columns * stride, (columns < width) & (kept > 0), 0).to(tl.float32)
    mean, peak, size = tl.zeros((ROWS, 8), tl.float32), tl.zeros((ROWS, 8), tl.float32), 0
    for i in range(0, count, ROWS):
        rows = i + tl.arange(0, ROWS).to(tl.int64)
        live, theirs = unmasked(mask, rows, count), tl.load(ids + rows * id_stride, rows < count, 0)
        real = live[:, None] & (columns < width)
        tl.device_assert((theirs >= 0) & (theirs < domains), "domains must be in range(num_domains)")
        away = tl.where(real, tl.load(x + rows[:, None] * row_stride + columns * stride, real) - first, 0)
        mean, peak = mean + away / tl.maximum(kept, 1), tl.maximum(peak, tl.abs(away))
        size += tl.sum(((theirs == p) & live).to(tl.int32))
    tl.store(means + columns, first + tl.sum(mean, 0))
    tl.store(found + p, tl.max(peak))
    tl.store(found + tl.num_programs(0) + p, tl.where(size > (1 if UNBIASED else 0), 1, 0))
    tl.store(found + 2 * tl.num_programs(0) + p, size)
    tl.store(found + 3 * tl.num_programs(0) + p, tl.where(kept > 0, top, 0))


@triton.jit
def store_parts(high, low, x, i, j, stride):
    """Stores the tile `x`, rounded, and returns what the parts add up to."""
    rounded = x.to(high.dtype.element_ty)
    rest = (x - rounded).to(high.dtype.element_ty)
    tl.store(block(high, i, j, stride, x.shape[0], x.shape[1]), rounded)
    if low is not None:
        tl.store(block(low, i, j, stride, x.shape[0], x.shape[1]), rest)
    return rounded.to(tl.float32) if low is None else rounded.to(tl.float32) + rest


@triton.jit(do_not_specialize=["count", "surveys"])
def centre_kernel(
    x, ids, mask, means, found, count, width, row_stride, stride, id_stride, surveys,
    z, z_low, y, y_low, facts, stats, padded, depth, line, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program owns 8 rows, and writes their copies and facts. What takes no part has the share 0. Bound by memory."""
    i, place, present = tl.program_id(0) * 8, tl.arange(0, VALUES), tl.maximum(added(found + surveys, surveys), 1)
    unit = tl.maximum(added(found, surveys) / 16384, 1e-37).to(tl.float32)  # No centred value is twice this sum.
    start = tl.where((place == UNIT) | (place == LENGTH), unit, tl.where(place == PRESENT, present, 0))
    tl.store(stats + place, start, (i == 0) & (place != USUAL))
    rows, squares = i + tl.arange(0, 8).to(tl.int64), tl.zeros((8, COLUMNS), tl.float32)
    live = unmasked(mask, rows, count)
    for k in range(0, depth, COLUMNS):
        columns = k + tl.arange(0, COLUMNS).to(tl.int64)
        real, mean = live[:, None] & (columns < width), tl.load(means + columns, columns < width)
        values = tl.where(real, (tl.load(x + rows[:, None] * row_stride + columns * stride, real) - mean) / unit, 0)
        if line is not None:
            tl.store(line + rows, tl.sum(values, 1))
        store_parts(y, y_low, values, i, k, depth + COLUMNS)
        values = store_parts(z, z_low, values, i, k, depth)
        squares += values * values
    store_parts(y, y_low, tl.full((8, COLUMNS), 1, tl.float32), i, depth, depth + COLUMNS)
    own, norms = tl.load(ids + rows * id_stride, rows < count, 0), tl.sum(squares, 1)
    takes_part, size = tl.load(found + surveys + own, live, 0), tl.load(found + 2 * surveys + own, live, 1)
    tl.store(facts + rows, norms)
    tl.store(facts + padded + rows, takes_part / size)
    tl.store(facts + 2 * padded + rows, own)
    first = tl.load(found + 3 * surveys).to(tl.int32)
    tl.store(stats + USUAL, tl.sum(tl.where(rows == first, norms, 0)), first // 8 == tl.program_id(0))


@triton.jit(do_not_specialize=["surveys"])
def relative_kernel(found, surveys, facts, stats, padded):
    """One program reads the norms, and measures distances by their mean instead, unless it is 0. Bound by latency."""
    spread = (2 * added(facts, padded) / tl.maximum(added(found + 2 * surveys, surveys), 1)).to(tl.float32)
    spread = tl.where(spread > 0, spread, 1)
    length = 1 / (tl.load(stats + UNIT) * spread)
    tl.debug_barrier()  # Every thread has read the old unit.
    tl.store(stats + UNIT, 1 / tl.sqrt(spread))
    tl.store(stats + LENGTH, length)


@triton.jit
def loaded(gammas, COUNT: tl.constexpr):
    values = ()
    for g in tl.static_range(COUNT):
        values += (tl.load(gammas + g).to(tl.float32),)  # type: ignore[assignment]
    return values


@triton.jit
def gaussians(distances, gammas, unit):
    """The kernel, and minus its derivative. A rate must stay finite, because it may meet the distance 0."""
    kernel, slope = 0.0, 0.0
    for g in tl.static_range(len(gammas)):
        term = tl.exp2(distances * -tl.minimum(gammas[g] * unit * unit * 1.4426950408889634, 1e30))
        kernel, slope = term if g == 0 else kernel + term, slope + term * gammas[g]
    return kernel, slope


@triton.jit
def pairs_kernel(
    z, z_low, y, y_low, facts, stats, padded, depth, loss, gammas, close, out, out_low, top, left, height, span, stride,
    line, LOADED: tl.constexpr, UNBIASED: tl.constexpr, NARROW: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows of a block, reads `span` others, and adds their part to the loss. Unless `out` is None,
    it writes there its span's `pulls` if NARROW, and otherwise its tiles of W. Bound by the exponentials."""
    i, part = top + tl.program_id(0) % (height // ROWS) * ROWS, tl.program_id(0) // (height // ROWS)
    rows, start, shares, ids = i + tl.arange(0, ROWS), left + part * span, facts + padded, facts + 2 * padded
    own_norms, own_shares, own_ids = tl.load(facts + rows), tl.load(shares + rows), tl.load(ids + rows)
    alike: tl.constexpr = z.dtype == y.dtype  # The loaded tile of `z` then serves as that of `y`.
    unit, one_domain = tl.load(stats + UNIT), 1 / tl.load(stats + PRESENT)
    if LOADED:
        gammas = loaded(gammas, LOADED)
    # The w add up to 0, so taking this off only rounds less.
    usual, _ = gaussians(2 * tl.load(stats + USUAL), gammas, unit)
    pull, value, weight = tl.zeros((ROWS, DEPTH), tl.float32), tl.zeros_like(own_norms), tl.zeros_like(own_norms)
    diagonal = 0 if NARROW else i // _wide.DIAGONAL * _wide.DIAGONAL  # Wide tiles right of this square count twice.
    for j in range(tl.maximum(start, diagonal), tl.minimum(start + span, padded), COLUMNS):
        if line is None:
            s = _wide.products(z, z_low, i, j, DEPTH if NARROW else depth, ROWS, COLUMNS, DEPTH, True)
            columns = j + tl.arange(0, COLUMNS)
            share, sizes = tl.load(shares + columns)[None, :], own_norms[:, None] + tl.load(facts + columns)[None, :]
            equal = sizes - 2 * s <= close * sizes  # as far as the product can tell
            kernel, slope = gaussians(tl.where(equal, 0, sizes - 2 * s), gammas, unit)
        else:
            columns = j + tl.arange(0, COLUMNS)
            share, gaps = tl.load(shares + columns)[None, :], tl.load(line + columns) - tl.load(line + rows)[:, None]
            equal = gaps == 0
            kernel, slope = gaussians(gaps * gaps, gammas, unit)
        w = tl.where(own_ids[:, None] == tl.load(ids + columns)[None, :], share * (1 - one_domain), share * -one_domain)
        if UNBIASED:
            within = tl.where(rows[:, None] == columns[None, :], 0, (1 / (1 - own_shares))[:, None])
            w = tl.where(own_ids[:, None] == tl.load(ids + columns)[None, :], w * within, w)
        terms = tl.sum(w * (kernel if z_low is None and line is None else kernel - usual), 1)
        value += terms if NARROW else terms * tl.where(j < diagonal + _wide.DIAGONAL, 1, 2)
        w = tl.where(equal, 0, w * slope)
        if out is not None and line is not None:
            pull += tl.sum(w * gaps, 1)[:, None]
        elif out is not None and NARROW:
            other = tl.load(block(z if alike else y, j, 0, DEPTH if alike else 2 * DEPTH, COLUMNS, DEPTH))
            low = other if y_low is None else tl.load(block(y_low, j, 0, 2 * DEPTH, COLUMNS, DEPTH))
            high = w.to(other.dtype)
            rest = (w - high).to(other.dtype)
            weight += tl.sum(high.to(tl.float32) if y_low is None else high.to(tl.float32) + rest, 1)
            pull = add_product(pull, high, rest, other, low, y_low is not None)
        elif out is not None:
            store_parts(out, out_low, w * own_shares[:, None], i - top, j - left, stride)
    if out is not None and NARROW:
        tl.store(block(out, part * padded + i, 0, 2 * DEPTH, ROWS, DEPTH), pull * own_shares[:, None])
        tl.store(block(out, part * padded + i, DEPTH, 2 * DEPTH, ROWS, 1), (weight * own_shares)[:, None])
    tl.store(stats + VALUES + tl.program_id(0), tl.sum(value * own_shares))
    if is_last(stats + FINISHED):
        total = added(stats + VALUES, tl.num_programs(0)).to(tl.float32)
        total += tl.atomic_add(stats + TOTAL, total)  # that of the earlier blocks
        total = total if UNBIASED else tl.where(total < 0, 0, total)
        tl.store(loss, total * 2 / tl.maximum(tl.load(stats + PRESENT) - 1, 1))


@triton.jit(do_not_specialize=["count", "spans"])
def gradient_kernel(pulls, y, y_low, stats, upstream, out, count, width, spans, padded, depth, COLUMNS: tl.constexpr):
    """A program owns 8 rows by COLUMNS of `out`, the sum of W (y' - y) over the spans, scaled. Bound by memory."""
    i, j, stride = tl.program_id(0) * 8, tl.program_id(1) * COLUMNS, depth + COLUMNS
    own, pull = tl.load(block(y, i, j, stride, 8, COLUMNS)).to(tl.float32), tl.zeros((8, COLUMNS), tl.float32)
    own += 0 if y_low is None else tl.load(block(y_low, i, j, stride, 8, COLUMNS))
    for k in range(i, spans * padded, padded):
        pull += tl.load(block(pulls, k, j, stride, 8, COLUMNS)) - own * tl.load(block(pulls, k, depth, stride, 8, 1))
    pull = pull * tl.load(stats + LENGTH) * (tl.load(upstream) * 8 / tl.maximum(tl.load(stats + PRESENT) - 1, 1))
    real = (i + tl.arange(0, 8) < count)[:, None] & (j + tl.arange(0, COLUMNS) < width)
    tl.store(block(out, i, j, width, 8, COLUMNS), pull, real)


@planned
def mmd(
    plan: Plan, x: Buffer, ids: Buffer, mask: Buffer | None, domains: int, gammas: Buffer | tuple[float, ...],
    relative: bool, unbiased: bool, need_grad: bool,
) -> None:  # fmt: skip
    (count, width), split = x.shape, x.dtype == torch.float32 and not plan.tf32
    table, length = (gammas, gammas.shape[0]) if isinstance(gammas, Buffer) else (None, 0)
    narrow, bfloat16 = width <= SWEEP[plan.hopper, split].depth, _launch.product_dtype(torch.bfloat16)
    columns = max(32, triton.next_power_of_2(width)) if narrow else _wide.PADDING
    padded, depth = round_up(max(count, 1), _wide.PADDING), round_up(width, columns)
    if narrow:  # Spans are as short as fills the card.
        tile, side = SWEEP[plan.hopper, split]._replace(depth=depth), padded
        span = round_up(ceil_div(padded, max(1, 2 * _launch.FULL_CARD * tile.rows // padded)), _wide.PADDING)
    else:
        tile, side, span = WIDE[plan.hopper], min(padded, _wide.SIDE), WIDE[plan.hopper].columns
    spans, surveys = ceil_div(side, span) if narrow else 1, max(ceil_div(width, 8), domains)

    def parts(*shape: int, dtype: torch.dtype = bfloat16, kept: bool = False) -> tuple[Buffer, Buffer | None]:
        new = plan.kept if kept else plan.scratch
        return new(*shape, dtype=dtype), new(*shape, dtype=dtype) if split else None

    z = parts(padded, depth, dtype=bfloat16 if narrow and x.dtype == torch.bfloat16 else torch.float16)
    y, pulls = parts(padded, depth + columns, kept=True), plan.kept(spans * need_grad * padded, depth + columns)
    out = (None, None) if not need_grad else (pulls, None) if narrow else parts(side, side)
    stats = plan.kept(VALUES.value + side // tile.rows * ceil_div(side, span))
    found, facts, line = plan.scratch(4, surveys), plan.scratch(3, padded), plan.scratch(padded) if width == 1 else None
    given = x, ids, mask, plan.scratch(surveys * 8), found, count, width, *x.strides, *ids.strides
    copies = *z, *y, facts, stats, padded, depth
    close = 2e-6 if split else max(2e-6, 1.5e-8 * depth)  # Tensor cores truncate, which shows in one long sum.
    plan.launch(survey_kernel, (surveys,), *given, domains, table, length, unbiased, STRETCH, num_warps=8)
    plan.launch(centre_kernel, (padded // 8,), *given, surveys, *copies, line, columns)
    if relative:
        plan.launch(relative_kernel, (1,), found, surveys, facts, stats, padded)
    switches = line, length, unbiased, narrow
    options = {**tile.options(), "maxnreg": 128 if plan.hopper and not split else None}  # So that one more fits.
    for part in _wide.blocks(range(padded), padded, side, True):
        grid, place = (part.height // tile.rows * ceil_div(part.length, span),), (*part[:3], span, side)
        plan.launch(pairs_kernel, grid, *copies, plan.loss, gammas, close, *out, *place, *switches, **options)
        if out[0] is not None and not narrow:
            _wide.multiply(plan, part, out[0], out[1], *y, pulls)
    if need_grad:
        last = pulls, *y, stats, plan.upstream, plan.gradient(count, width), count, width, spans, padded, depth, columns
        plan.launch(gradient_kernel, (ceil_div(count, 8), depth // columns), *last)


def examples(hopper: bool) -> Iterator[Example]:
    ids = shaped(4096, dtype=torch.int64)
    plain = ids, None, 4, (0.1,) * 7, False, False, True
    for x in [shaped(4096, width, dtype=dtype) for width in (128, 512) for dtype in (torch.bfloat16, torch.float32)]:
        yield example(_launch.title_of("mmd", x), mmd, x, *plain, tf32=x.dtype == torch.float32)
    options = ids, shaped(4096, dtype=torch.bool), 4, shaped(5), True, True, True
    for x in shaped(4096, 1), shaped(4096, 512, dtype=torch.bfloat16):
        yield example(_launch.title_of("mmd", x, "every option"), mmd, x, *options)
