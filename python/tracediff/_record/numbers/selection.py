"""Chooses the tensors that a check of an optimizer covers, and says what each is."""

import math
from typing import Any, NamedTuple

from tracediff._record import models, objects, origins, torch_versions
from tracediff._record.facts import identifier
from tracediff._record.session import Session

#: Of the tensors that play one role for the same ranks. Together with the size of a sample, it bounds the cost.
_MOST_OF_A_KIND = 256


class Described(NamedTuple):
    """The start of a row of the fact `check`. `model/numbers.rs` explains the fields."""

    name: str
    role: str
    holders: str
    replicas: int
    track: int
    shape: list[int]
    made_at: origins.Place | None


class _Tracks(dict[object, int]):
    """A number for each tensor that this rank has checked."""


def choose(session: Session, stepped: list[Any], ordinal: int, everything: bool) -> list[tuple[Described, Any]]:
    """What the optimizer steps, and the rest of the models that it trains."""
    held, addresses, layouts = models.held(), {id(tensor) for tensor in stepped}, _Layouts()
    trained = {held[address].described.model for address in addresses & held.keys()}
    if not addresses <= held.keys():
        # It steps copies or slices, so which model it trains shows only in the gradients.
        with_gradient = (one for one in held.values() if not one.is_buffer and has_gradient(one.tensor))
        trained |= models.trained | {one.described.model for one in with_gradient}
    tracks, chosen = session.state(_Tracks), []

    def add(tensor: Any, described: models.Parameter, role: str, key: object, made_at: origins.Place | None) -> None:
        holders, replicas = _holders(tensor, described, role, layouts)
        shape, track = list(torch_versions.shape_of(tensor)), tracks.setdefault(key, len(tracks))
        chosen.append((Described(described.name, role, holders, replicas, track, shape, made_at), tensor))

    for address, one in held.items():
        if one.described.model in trained:
            name, own_name = one.described.name, one.described.name.rpartition(".")[2]
            made_at = origins.of(session, one.module if one.is_buffer else one.tensor, own_name)
            add(
                one.tensor,
                one.described,
                _role(one, own_name, address in addresses),
                (one.described.model, name),
                made_at,
            )
    for index, tensor in enumerate(stepped):
        if id(tensor) not in held:
            name = f"a parameter of shape {list(torch_versions.shape_of(tensor))}"
            add(tensor, models.Parameter(name), "loose", (ordinal, index), None)
    return chosen if everything else _thin_out(chosen)


def has_gradient(tensor: Any) -> bool:
    return torch_versions.grad_fn_of(tensor) is None and torch_versions.gradient_of(tensor) is not None


def _role(one: models.Held, own_name: str, is_stepped: bool) -> str:
    if not one.is_buffer:
        return "fixed" if not torch_versions.requires_grad(one.tensor) else "stepped" if is_stepped else "unstepped"
    if objects.is_a(one.module, torch_versions.NORMALIZATION):
        return "statistic"
    if not torch_versions.dtype_of(one.tensor).is_floating_point:
        return "counter"
    return "buffer" if torch_versions.is_saved(one.module, own_name) else "unsaved_buffer"


class _Layouts(dict[object, int]):
    """The replicas of each mesh and placement, which are slow to work out."""


def _holders(tensor: Any, described: models.Parameter, role: str, layouts: _Layouts) -> tuple[str, int]:
    name, replicas = described.name, described.replicas
    if (layout := torch_versions.placements_of(tensor)) is not None:
        key = (id(tensor.device_mesh), layout)
        if key not in layouts:
            holders = torch_versions.holders_on_mesh(tensor.device_mesh, layout)
            layouts[key] = 0 if holders is None else identifier(holders)
        return "declared" if layouts[key] else "sharded", layouts[key]
    if replicas is None:
        return "plain", 0
    if replicas.ignores(name) or not replicas.members:
        return "excluded", 0
    is_added = role in ("stepped", "unstepped", "fixed") and not replicas.knows(name)
    return "added" if is_added else "frozen" if name in replicas.frozen else "declared", replicas.members


def _thin_out(chosen: list[tuple[Described, Any]]) -> list[tuple[Described, Any]]:
    """In order of name, so that every rank takes the same."""
    kinds: dict[object, list[tuple[Described, Any]]] = {}
    for pair in sorted(chosen, key=lambda pair: pair[0].name):
        kinds.setdefault((pair[0].role, pair[0].holders, pair[0].replicas), []).append(pair)
    # Tensors whose names end alike are one kind of layer, and a stride must not miss a kind.
    kept = []
    for pairs in kinds.values():
        layers: dict[object, list[tuple[Described, Any]]] = {}
        for pair in pairs:
            layers.setdefault(tuple(part for part in pair[0].name.split(".") if not part.isdigit()), []).append(pair)
        stride = math.ceil(len(pairs) / _MOST_OF_A_KIND)
        kept += [pair for alike in layers.values() for pair in alike[::stride]][: 2 * _MOST_OF_A_KIND]
    return kept
