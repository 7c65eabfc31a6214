"""What dispatch and combine must give, in plain NumPy, for all ranks at once. It shares no code with Ferry."""

from collections import Counter
from dataclasses import dataclass

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
BYTES = np.dtype(np.uint8)


def expert_blocks(num_experts, ranks):
    return [block.tolist() for block in np.array_split(np.arange(num_experts), ranks)]


@dataclass
class Plan:
    """One rank's expert side."""

    rows: list  # for each row: (source, token, slots), or None for padding
    counts: list
    offsets: list
    needed: int
    defined: list  # the rows whose contents are promised


def plan_rank(ids, experts, layout, align=1, drop_past=None):
    """`ids` holds each rank's top-k ids, and `experts` the ids that this rank owns.

    In the padded layout `drop_past` is each expert's room.
    """
    chosen = {expert: [] for expert in experts}
    every_id = np.concatenate(ids)
    homes = [(source, token) for source, own_ids in enumerate(ids) for token in range(len(own_ids))]
    numbers, slots = np.nonzero(np.isin(every_id, experts))
    slots_of = {}
    for number, slot, expert in zip(numbers.tolist(), slots.tolist(), every_id[numbers, slots].tolist(), strict=True):
        slots_of.setdefault(homes[number], []).append(slot)
        chosen[expert].append((*homes[number], [slot]))
    arrivals = [(*home, slots) for home, slots in slots_of.items()]

    if layout == "rank":
        rows = arrivals[:drop_past]
        kept = Counter(int(ids[source][token, slot]) for source, token, slots in rows for slot in slots)
        counts = [kept[expert] for expert in experts]
        return Plan(rows, counts, np.cumsum([0, *counts]).tolist(), len(arrivals), list(range(len(rows))))

    if layout == "padded":
        needed = max(map(len, chosen.values()), default=0)
        room = needed if drop_past is None else drop_past
        rows = [row for expert in experts for row in (chosen[expert] + [None] * room)[:room]]
        counts = [min(len(chosen[expert]), room) for expert in experts]
        defined = [index for index, row in enumerate(rows) if row is not None]
        return Plan(rows, counts, [room * group for group in range(len(experts) + 1)], needed, defined)

    rows, starts = [], []
    for expert in experts:
        starts.append(len(rows))
        rows += chosen[expert] + [None] * (-len(chosen[expert]) % align)
    needed, rows = len(rows), rows[:drop_past]
    offsets = [min(start, len(rows)) for start in [*starts, needed]]
    counts = [sum(row is not None for row in rows[offsets[i] : offsets[i + 1]]) for i in range(len(experts))]
    return Plan(rows, counts, offsets, needed, list(range(len(rows))))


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


def fused_multiply_add(values, weights, total):
    """Rounds once, as hardware does. Rounding to odd in float64 keeps the second rounding from erring."""
    with np.errstate(all="ignore"):
        if np.all(weights == 1):
            return values + total
        product, addend = values.astype(np.float64) * np.float64(weights), total.astype(np.float64)
        rounded = product + addend
        part = rounded - product
        lost = (product - (rounded - part)) + (addend - part)
        odd = (lost != 0) & np.isfinite(rounded) & (rounded.view(np.int64) & 1 == 0)
        rounded[odd] = np.nextafter(rounded[odd], np.copysign(np.inf, lost[odd]))
        return rounded.astype(np.float32)


def round_to(values, dtype):
    """To nearest even. NaN comes out with every bit but the sign set."""
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    size = np.dtype(dtype).itemsize
    result.view(f"u{size}")[np.isnan(values)] = 2 ** (8 * size - 1) - 1
    return result


def sum_in_order(terms, shape, dtype):
    """Each term is some tokens, a row for each, and their weights."""
    total = np.zeros(shape, np.float32)
    for tokens, rows, weights in terms:
        total[tokens] = fused_multiply_add(rows.astype(np.float32), weights, total[tokens])
    return round_to(total, dtype)


def _terms_by_slot(home, plan, rows, weights):
    """One rank's rows for the tokens of `home`. A row of the rank layout counts for its first slot."""
    found = [(index, row[1], row[2][0]) for index, row in enumerate(plan.rows) if row is not None and row[0] == home]
    indices, tokens, slots = np.array(found, int).reshape(-1, 3).T
    chosen = {slot: slots == slot for slot in np.unique(slots)}
    return {
        slot: (tokens[its], rows[indices[its]], 1 if weights is None else weights[tokens[its], slot, None])
        for slot, its in chosen.items()
    }


def _as_fp8(tokens, rows, weights):
    values, scales = cast(rows, "fp8")
    with np.errstate(all="ignore"):
        return tokens, values, (scales * np.float32(weights)).repeat(128, axis=1)


def combine(home, tokens, plans, expert_rows, layout, weights=None, biases=(), nodes=None, widens=False, casts=False):
    """The result on rank `home`. `weights` are its own, and `expert_rows` holds what each rank's experts gave.

    `nodes` has each rank's node. If there are several, the sum of each takes the place of its last rank's term.
    If `widens`, the result is FP32. If `casts`, each row crosses as FP8, and is a term by itself.
    """
    shape, dtype = (tokens, expert_rows[0].shape[1]), expert_rows[0].dtype
    weights = None if layout == "rank" else weights
    by_rank = [_terms_by_slot(home, plan, rows, weights) for plan, rows in zip(plans, expert_rows, strict=True)]
    terms = [(np.arange(tokens), bias, 1) for bias in biases]
    result_dtype = np.dtype(np.float32) if widens else dtype
    in_order = [term for own in by_rank for term in own.values()]
    if layout == "padded":
        in_order = [own[slot] for slot in sorted(set().union(*by_rank)) for own in by_rank if slot in own]
    if layout == "padded" or casts:
        return sum_in_order(terms + [_as_fp8(*term) if casts else term for term in in_order], shape, result_dtype)

    def one_term(parts):
        summed = np.unique(np.concatenate([np.zeros(0, int), *(part[0] for part in parts)]))
        parts = [(np.searchsorted(summed, its), rows, weight) for its, rows, weight in parts]
        return summed, sum_in_order(parts, (len(summed), shape[1]), dtype), 1

    rank_terms = [one_term(own.values()) for own in by_rank]
    if nodes is None or max(nodes) == 0:
        return sum_in_order(terms + rank_terms, shape, result_dtype)
    members = {node: [rank for rank, own in enumerate(nodes) if own == node] for node in nodes}
    node_terms = {node: one_term([rank_terms[rank] for rank in ranks]) for node, ranks in members.items()}
    for rank, node in enumerate(nodes):
        later = [token for other in members[node] if other > rank for token in rank_terms[other][0]]
        summed, rows, _ = node_terms[node]
        ends_here = np.isin(summed, rank_terms[rank][0]) & ~np.isin(summed, later)
        terms.append((summed[ends_here], rows[ends_here], 1))
    return sum_in_order(terms, shape, result_dtype)


def _in_groups(x, size):
    tokens, hidden = x.shape
    values = np.zeros((tokens, -(-hidden // size) * size), np.float32)
    values[:, :hidden] = x.astype(np.float32)
    return values.reshape(tokens, values.shape[1] // size, size)


def _first_columns(groups, columns):
    return groups.reshape(len(groups), groups.shape[1] * groups.shape[2])[:, :columns].copy()


def _four_to_a_word(scale_bytes):
    return np.pad(scale_bytes.astype(np.uint8), ((0, 0), (0, -scale_bytes.shape[1] % 4))).view("<i4")


def cast(x, kind, global_scale=1):
    """The rows and their scales."""
    return _cast_to_fp4(x, np.float32(global_scale)) if kind == "nvfp4" else _cast_to_fp8(x, kind)


def _cast_to_fp8(x, kind):
    values = _in_groups(x, 32 if kind == "mxfp8" else 128)
    with np.errstate(all="ignore"):
        largest = np.where(np.isnan(values), 0, np.abs(values)).max(axis=2)
        bound = largest if kind == "mxfp8" else np.maximum(np.float32(1e-4), largest)
        scales = bound * (np.float32(1) / np.float32(448))
        multipliers = np.float32(448) / bound
        if kind != "fp8":
            exponents = np.maximum(-126, np.ceil(np.log2(scales.astype(np.float64))))
            scales, multipliers = np.exp2(exponents).astype(np.float32), np.exp2(-exponents).astype(np.float32)
        scaled = np.clip(values * multipliers[:, :, None], -448, 448)
    rows = round_to(_first_columns(scaled, x.shape[1]), FP8)
    return rows, scales if kind in ("fp8", "fp8_pow2") else _four_to_a_word(np.minimum(exponents + 127, 255))


def _cast_to_fp4(x, global_scale):
    values = _in_groups(x, 16)
    with np.errstate(all="ignore"):
        scales = round_to(np.minimum(global_scale * (np.abs(values).max(axis=2) / np.float32(6)), 448), FP8)
        wide = scales.astype(np.float32)
        scaled = values * np.where(wide > 0, global_scale / wide, np.float32(0))[:, :, None]
    codes = np.clip(np.where(np.isnan(scaled), 0, scaled), -6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    return _first_columns(codes[..., ::2] | codes[..., 1::2] << 4, -(-x.shape[1] // 2)), _four_to_a_word(
        scales.view(np.uint8)
    )
