"""Common subexpression elimination for the partial products of response patterns."""

import numpy as np

from bayesirt._backend import compile_kernel

# A shared product costs about as much as three uses, and occupies CPU cache.
_MIN_USE_COUNT = 8
# With many responses, rarely used products would evict the others from the cache.
_RESPONSES_PER_REQUIRED_USE = 90_000
# With fewer responses than this, the kernel takes microseconds with or without sharing.
_MIN_RESPONSE_COUNT = 500


def find_shared_products(start: np.ndarray, factors: np.ndarray, item: np.ndarray, n_rows: int) -> np.ndarray:
    """Merge adjacent items, then adjacent pairs, and so on, wherever a pair occurs `min_use_count` times.

    Pairing uses the item indices, so that overlapping booklets share their products. Returns the pairs.
    `start`, `factors` and `item` are modified in place, with the remaining factors compacted to the front.
    """
    pairs = [np.empty((0, 2), np.int32)]
    min_use_count = max(_MIN_USE_COUNT, len(item) // _RESPONSES_PER_REQUIRED_USE)
    # One buffer serves all levels, because touching new memory would cost as much as the search.
    buffer = np.empty((2 << (len(item) // 2).bit_length(), 2), np.int64)
    for level in range(int(item.max()).bit_length() if len(item) >= _MIN_RESPONSE_COUNT else 0):
        hash_table = buffer[: 2 << int(min(start[-1] // 2, n_rows**2)).bit_length()]
        hash_table.fill(0)
        new_pairs = np.empty((start[-1] // min_use_count, 2), np.int32)
        pairs.append(
            new_pairs[
                : _merge_pairs(start, factors, item, level, min_use_count, n_rows, hash_table, new_pairs)
            ].copy()
        )
        n_rows += len(pairs[-1])
    return np.concatenate(pairs)


@compile_kernel()
def _merge_pairs(
    start: np.ndarray,
    factors: np.ndarray,
    item: np.ndarray,
    level: int,
    min_use_count: int,
    n_rows: int,
    hash_table: np.ndarray,
    new_pairs: np.ndarray,
) -> int:
    """Count the pairs that span the middle of a block of items, then merge the frequent ones.

    A row of `hash_table` holds a pair's key and its use count or, once in `new_pairs`, its negated row index.
    """
    pair_count, mask, keys, counts = 0, np.uintp(len(hash_table) - 1), hash_table[:, 0], hash_table[:, 1]
    # Unsigned indices need no test for a negative value.
    one = np.uintp(1)
    for is_merge_pass in (False, True):
        j = write_index = np.uintp(0)
        for p in range(1, len(start)):
            stop = np.uintp(start[p])
            while j < stop:
                factor, item_index, j = factors[j], item[j], j + one
                if j < stop and (item_index ^ item[j]) >> level == 1:
                    key = factor * n_rows + factors[j] + 1
                    slot = np.uintp(key * 0x2545F4914F6CDD1D >> 32) & mask
                    while keys[slot] != key and keys[slot] != 0:
                        slot = (slot + one) & mask
                    if not is_merge_pass:
                        keys[slot], counts[slot], j = key, counts[slot] + 1, j + one
                    elif counts[slot] >= min_use_count:
                        new_pairs[pair_count, 0], new_pairs[pair_count, 1] = factor, factors[j]
                        counts[slot], pair_count = -(n_rows + pair_count), pair_count + 1
                    if counts[slot] < 0:
                        factor, j = -counts[slot], j + one
                if is_merge_pass:
                    factors[write_index], item[write_index], write_index = (
                        factor,
                        item_index,
                        write_index + one,
                    )
            if is_merge_pass:
                start[p] = write_index
    return pair_count
