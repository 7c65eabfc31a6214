"""What dispatch and combine must give, in plain NumPy, for all ranks at once. It shares no code with Ferry."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)


def expert_blocks(num_experts, ranks):
    return [block.tolist() for block in np.array_split(np.arange(num_experts), ranks)]


@dataclass
class Plan:
    """One rank's expert side."""

    rows: list  # for each row: (source, token, slots), or None for padding
    counts: list
    offsets: list
    needed: int


def plan_rank(ids, experts, layout, align=1, drop_past=None):
    """`ids` holds each rank's top-k ids, and `experts` the ids that this rank owns."""
    chosen = {expert: [] for expert in experts}
    arrivals = []
    for source, own_ids in enumerate(ids):
        for token, row in enumerate(own_ids.tolist()):
            slots = [slot for slot, expert in enumerate(row) if expert in chosen]
            if slots:
                arrivals.append((source, token, slots))
            for slot in slots:
                chosen[row[slot]].append((source, token, [slot]))

    if layout == "rank":
        rows = arrivals[:drop_past]
        kept = [int(ids[source][token, slot]) for source, token, slots in rows for slot in slots]
        counts = [kept.count(expert) for expert in experts]
        return Plan(rows, counts, np.cumsum([0, *counts]).tolist(), len(arrivals))

    rows, starts = [], []
    for expert in experts:
        starts.append(len(rows))
        rows += chosen[expert] + [None] * (-len(chosen[expert]) % align)
    needed, rows = len(rows), rows[:drop_past]
    offsets = [min(start, len(rows)) for start in [*starts, needed]]
    counts = [sum(row is not None for row in rows[offsets[i] : offsets[i + 1]]) for i in range(len(experts))]
    return Plan(rows, counts, offsets, needed)


def gather(plan, arrays):
    """The rows of each rank's array, as they arrive."""
    result = np.zeros((len(plan.rows), arrays[0].shape[1]), arrays[0].dtype)
    for index, row in enumerate(plan.rows):
        if row is not None:
            result[index] = arrays[row[0]][row[1]]
    return result


def local_topk(plan, ids, weights, experts):
    local_ids = np.full((len(plan.rows), ids[0].shape[1]), -1, ids[0].dtype)
    local_weights = np.zeros(local_ids.shape, np.float32)
    for index, (source, token, slots) in enumerate(plan.rows):
        local_ids[index, slots] = [experts.index(expert) for expert in ids[source][token, slots]]
        local_weights[index, slots] = weights[source][token, slots]
    return local_ids, local_weights


def row_weights(plan, weights):
    return np.array([0 if row is None else weights[row[0]][row[1], row[2][0]] for row in plan.rows], np.float32)


def fused_multiply_add(values, weight, total):
    """Rounds once, as hardware does. Rounding to odd in float64 keeps the second rounding from erring."""
    with np.errstate(all="ignore"):
        product, addend = values.astype(np.float64) * np.float64(weight), total.astype(np.float64)
        rounded = product + addend
        part = rounded - product
        lost = (product - (rounded - part)) + (addend - part)
        make_odd = np.isfinite(rounded) & (lost != 0) & (rounded.view(np.int64) % 2 == 0)
        return np.where(make_odd, np.nextafter(rounded, np.copysign(np.inf, lost)), rounded).astype(np.float32)


def round_to(values, dtype):
    """To nearest even. NaN comes out with every bit but the sign set."""
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    size = np.dtype(dtype).itemsize
    result.view(f"u{size}")[np.isnan(values)] = 2 ** (8 * size - 1) - 1
    return result


def weighted_sum(rows_and_weights, width, dtype):
    total = np.zeros(width, np.float32)
    for row, weight in rows_and_weights:
        total = fused_multiply_add(row.astype(np.float32), weight, total)
    return round_to(total, dtype)


def combine(home, tokens, plans, expert_rows, layout, weights=None, biases=()):
    """The result on rank `home`. `weights` are its own, and `expert_rows` holds what each rank's experts gave."""
    width, dtype = expert_rows[0].shape[1], expert_rows[0].dtype
    terms = [[bias[token] for bias in biases] for token in range(tokens)]
    for plan, rows in zip(plans, expert_rows, strict=True):
        by_token = {}
        for index, row in enumerate(plan.rows):
            if row is not None and row[0] == home:
                by_token.setdefault(row[1], []).append((row[2][0], index))
        for token, parts in by_token.items():
            if layout == "rank":
                terms[token].append(rows[parts[0][1]])
            else:
                scaled = [
                    (rows[index], 1 if weights is None else weights[token, slot]) for slot, index in sorted(parts)
                ]
                terms[token].append(weighted_sum(scaled, width, dtype))
    result = np.empty((tokens, width), dtype)
    for token, rows in enumerate(terms):
        result[token] = weighted_sum([(row, 1) for row in rows], width, dtype)
    return result


def cast_to_fp8(x, cast):
    tokens, hidden = x.shape
    groups = -(-hidden // 128)
    values = np.zeros((tokens, groups * 128), np.float32)
    values[:, :hidden] = x.astype(np.float32)
    values = values.reshape(tokens, groups, 128)
    with np.errstate(all="ignore"):
        bound = np.maximum(np.float32(1e-4), np.where(np.isnan(values), 0, np.abs(values)).max(axis=2))
        scales = bound * (np.float32(1) / np.float32(448))
        multipliers = np.float32(448) / bound
        if cast != "fp8":
            exponents = np.ceil(np.log2(scales.astype(np.float64)))
            scales, multipliers = np.exp2(exponents).astype(np.float32), np.exp2(-exponents).astype(np.float32)
        scaled = np.clip(values * multipliers[:, :, None], -448, 448)
    rows = round_to(scaled.reshape(tokens, groups * 128)[:, :hidden].copy(), FP8)
    if cast != "fp8_ue8m0":
        return rows, scales
    packed = np.zeros((tokens, -(-groups // 4) * 4), np.uint8)
    packed[:, :groups] = np.minimum(exponents + 127, 255)
    return rows, packed.view("<i4")
