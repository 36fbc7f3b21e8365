//! Members passed tensors of different shapes.

use crate::diagnose::symptoms::Symptom;
use crate::diagnose::symptoms::failure::FailedRanks;
use crate::diagnose::symptoms::mismatch::Disagreement;
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::{Difference, Ending, TorchError, Unranked, torch_error};
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "shape-mismatch",
    title: "Members passed tensors of different shapes",
    meaning: "gloo aborts the rank with the smaller tensor, which may be an innocent one; NCCL \
        hangs or corrupts data. A flat view of the same elements is no mismatch.",
    remedies: &[FIX, OF_A_TRANSFER, FROM_A_LOG],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "pad to one shape on all ranks first; agree on it with `dist.all_reduce(size, \
        op=dist.ReduceOp.MAX)`",
    example: "
         mine = torch.ones(5 if rank == 1 else 3)
        +size = torch.tensor(len(mine))
        +dist.all_reduce(size, op=dist.ReduceOp.MAX)
        +mine = nn.functional.pad(mine, (0, int(size) - len(mine)))
         dist.all_gather([torch.empty_like(mine) for _ in range(world)], mine)
    ",
};

const OF_A_TRANSFER: Remedy = Remedy {
    heading: "Of a send and its receive",
    help: "a receive must have the size of its send: pad the tensor to a fixed shape, or send its \
        shape first",
    example: "",
};

const FROM_A_LOG: Remedy = Remedy {
    heading: "From a log",
    help: "either the ranks passed tensors of different sizes to one call, or they are in \
        different calls, and this log cannot say which: rerun with TORCH_DISTRIBUTED_DEBUG=DETAIL, \
        or under `tracediff run`",
    example: "",
};

pub enum ShapeMismatch<'a> {
    Seen(Disagreement<'a>),
    /// Only gloo's error shows it.
    Aborted(FailedRanks<'a>),
    Unranked(&'a Unranked),
}

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<ShapeMismatch<'a>> {
    let by_gloo = |ending: &Ending| torch_error(ending.message()) == Some(TorchError::SizesDiffer);
    let seen = symptom
        .disagreement_on(Difference::Shape)
        .map(ShapeMismatch::Seen);
    seen.or_else(|| {
        symptom
            .failure_with(|ending| ending.is_some_and(by_gloo))
            .map(ShapeMismatch::Aborted)
    })
    .or_else(|| symptom.unranked_with(by_gloo).map(ShapeMismatch::Unranked))
}

impl Describe for ShapeMismatch<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        const ABORTED: &str = "got more data from a peer than its own tensor holds";
        match self {
            Self::Seen(disagreement) => {
                let what = format!("the shape of {}", disagreement.op(job));
                let call = disagreement.calls.reference();
                let is_unplaced =
                    job.trace(call).shows().only_failures && job.stack(call).is_empty();
                let remedy = match job.call(call).is_transfer() {
                    true => &OF_A_TRANSFER,
                    false if is_unplaced => &FROM_A_LOG,
                    false => &FIX,
                };
                disagreement.draft(job, &what, remedy)
            }
            Self::Aborted(failed) => failed.draft(job, ABORTED, &FROM_A_LOG),
            Self::Unranked(process) => process.draft(job, ABORTED, &FROM_A_LOG),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn ranks_that_all_differ_are_a_tie() {
        Scenario::new(&[1, 2, 3].map(|size| format!("all_gather(size={size}) blocked")))
            .suspects(&PAGE, &[0, 1, 2]);
    }

    #[test]
    fn a_later_mismatch_of_the_same_ranks_is_not_reported() {
        let (usual, odd) = (
            "all_reduce(group=1) all_reduce blocked",
            "all_reduce(group=1,size=2) all_reduce(size=2) blocked",
        );
        Scenario::new(&[usual, usual, odd, "all_reduce(size=2) blocked"])
            .groups(&[[0, 1, 2]])
            .blames(&PAGE, &[2]);
    }
}
