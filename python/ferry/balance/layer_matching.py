"""Pairs the layers of a file of loads with those of the placement in use."""

from ferry.balance.layer_numbers import on_layers
from ferry.balance.load_files import Loads
from ferry.balance.placement_files import Placements
from ferry.errors import InvalidValue
from ferry.placement import Placement


def matched_layers(
    loads: Loads, first_layer: int | None, current: Placements | None, names: tuple[str, str]
) -> tuple[Loads, list[Placement]]:
    """The layers to plan, and the placement of each if there is a `current`. `names` are those of the two files.

    Where both files number their layers, the result has those of `current`: one engine's files list dense layers,
    and another's do not.
    """
    ids, count = loads.layer_ids, len(loads.layers)
    notes = list(loads.notes)
    if first_layer is not None:
        if first_layer != (ids[0] if ids else 0) and not loads.layers[0].any():
            notes.append("The first layer has no load. If it is a dense one, drop --first-layer, which skips those.")
        ids = [each - ids[0] + first_layer for each in ids] if ids else list(range(first_layer, first_layer + count))
    if current is None:
        return Loads(loads.layers, notes, ids), []
    olds, old_ids = current.layers, current.layer_ids
    if len(olds) == 1 and not old_ids:
        return Loads(loads.layers, notes, ids), olds * count
    if not (ids and old_ids):
        if len(olds) != count:
            cure = "number the loads' layers with --first-layer" if old_ids else "pass files of the same model"
            raise InvalidValue(f"{names[1]} has {len(olds)} layers and {names[0]} has {count}; {cure}")
        return Loads(loads.layers, notes, ids or old_ids), olds

    loaded = {layer: row for layer, row in zip(ids, loads.layers, strict=True) if row.any()}
    if missing := loaded.keys() - set(old_ids):
        raise InvalidValue(
            f"{names[0]} has loads for layer {min(missing)}, and {names[1]} has no such layer; "
            "pass files of the same model, or --first-layer"
        )
    if unlisted := set(old_ids) - set(ids):
        notes.append(f"{len(unlisted)} of the {len(olds)} layers of {names[1]} have no loads, and are not balanced.")
    return Loads(on_layers(loads.layers[loads.layers.any(1)], list(loaded), old_ids), notes, old_ids), olds
