//! What one rank sends in an all-to-all is not what its peer expects.

use crate::diagnose::symptoms::Symptom;
use crate::diagnose::symptoms::mismatch::Disagreement;
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::Difference;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "split-mismatch",
    title: "What one rank sends in an all-to-all is not what its peer expects",
    meaning: "One such pair does not show which end is wrong, so both are suspects; a rank that \
        is in several is the culprit.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "exchange the counts that you will really send, after any capping or dropping, and \
        receive by those",
    example: "
         send = torch.tensor([2, 2, 7 if rank == 1 else 2])
         expect = torch.empty_like(send)
        -dist.all_to_all_single(expect, send)
         send = send.clamp(max=4)
        +dist.all_to_all_single(expect, send)
         received, sent = torch.empty(expect.sum()), torch.ones(send.sum())
         dist.all_to_all_single(received, sent, expect.tolist(), send.tolist())
    ",
};

pub struct SplitMismatch<'a>(Disagreement<'a>);

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<SplitMismatch<'a>> {
    symptom
        .disagreement_on(Difference::Splits)
        .map(SplitMismatch)
}

impl Describe for SplitMismatch<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let what = format!("the split sizes of {}", self.0.op(job));
        self.0.draft(job, &what, &FIX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    const EVEN: &str = "all_to_all(sends=1+1+1,expects=1+1+1) blocked";

    #[test]
    fn one_pair_does_not_show_which_end_is_wrong() {
        Scenario::new(&["all_to_all(sends=1+2+1,expects=1+1+1) blocked", EVEN, EVEN])
            .suspects(&PAGE, &[0, 1]);
    }

    #[test]
    fn a_rank_in_several_pairs_is_the_culprit() {
        Scenario::new(&["all_to_all(sends=1+2+2,expects=1+1+1) blocked", EVEN, EVEN])
            .blames(&PAGE, &[0]);
    }
}
