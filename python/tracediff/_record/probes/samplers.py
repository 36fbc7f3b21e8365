"""Records how a DistributedSampler shuffles, since its shards fit together only if every rank shuffles alike."""

from torch.utils.data import DistributedSampler

from tracediff._record import lifecycle, objects, origins, torch_versions, wrapping
from tracediff._record.facts import identifier
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session

#: How many samplers may be wrapped around it.
_DEPTH = 3


def _install(patches: Patches) -> None:
    wrapping.wrap(
        patches, torch_versions.DISTRIBUTED_SAMPLER_INIT, lambda args, _: lifecycle.with_session(origins.note, args[0])
    )


def describe(session: Session, pass_id: int, sampler: object) -> None:
    for _ in range(_DEPTH):
        if not objects.is_a(sampler, DistributedSampler):
            sampler = objects.attributes(sampler).get("sampler")
    own = objects.attributes(sampler)
    seed, epoch = own.get("seed"), own.get("epoch")
    if own.get("shuffle") is True and type(seed) is int and type(epoch) is int:
        at = origins.of(session, sampler)
        session.journal.note("shuffle", pass_id=pass_id, seed=identifier(seed), epoch=identifier(epoch), at=at)


PROBE = Probe(
    "samplers",
    install=_install,
    changes="Wraps the constructor of `DistributedSampler`.",
    noticeable="A traceback through it has one more frame.",
)
