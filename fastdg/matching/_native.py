"""Exact search on the extension's CPU tile pass (csrc/cpu/search.h)."""

import torch

from fastdg import _C
from fastdg._shared._native import address, rows
from fastdg.matching._searches import Searches


def search(searches: Searches, checked: bool = True) -> bool:
    """Unless `checked`, rows need not be finite, which saves a pass over them. False then means that the search met
    such a row or could overflow: check the rows and call again. It meets only the rows that are in a segment.
    """
    queries, keys = searches.queries, searches.keys
    columns = (queries.scales, keys.scales, keys.extra, searches.query_order, searches.key_order, searches.segments)
    dense = [None if column is None else column.contiguous() for column in columns]
    query_scales, scales, extra, query_order, key_order, segments = map(address, dense)
    done = _C.search(
        rows(queries.values), query_scales, rows(keys.values), scales, extra, query_order, key_order, segments,
        len(searches.segments), searches.places.shape[1], searches.k, address(searches.places),
        address(searches.measures), searches.dropped_bits, searches.gain if checked else 1.0, torch.get_num_threads(),
    )  # fmt: skip
    if checked and not done:
        raise RuntimeError("a row is not finite, or far longer than `longest`")
    return done
