"""Exact search on the extension's CPU passes."""

import torch

from fastdg import _C
from fastdg._shared._native import address, rows
from fastdg.matching._searches import Searches


def search(searches: Searches, checked: bool = True) -> bool:
    """Unless `checked`, rows may not be finite. False then means that the caller must check them and call again."""
    s, threads = searches, torch.get_num_threads()
    plain = s.queries.values is s.keys.values and s.keys.scales is None and s.keys.extra is None
    if plain and s.k == 1 and s.measures is None and not s.dropped_bits:
        order, segments = torch.cat([s.query_order, s.key_order]), s.segments.contiguous().clone()
        segments[:, 2] += len(s.query_order)
        return not len(segments) or _C.nearest(
            rows(s.keys.values), address(order), address(segments), len(segments), address(s.places),
            s.places.shape[1], checked, threads,
        )  # fmt: skip
    if not checked:
        return False
    for query_start, count, key_start, total, row, column in s.segments.tolist():
        key_rows = s.key_order[key_start : key_start + total]
        queries, keys = s.queries.only(s.query_order[query_start : query_start + count]), s.keys.only(key_rows)
        k = min(s.k, total)
        measures, places = torch.empty(count, k, dtype=torch.float64), torch.empty(count, k, dtype=torch.int64)
        _C.neighbours(
            rows(queries.values), address(queries.scales), rows(keys.values), address(keys.scales),
            address(keys.extra), False, s.gain, k, address(measures), address(places), threads,
        )  # fmt: skip
        s.places[row : row + count, column, :k] = key_rows[places]
        if s.measures is not None:
            s.measures[row : row + count, column, :k] = measures
    return True
