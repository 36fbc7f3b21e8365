//! Members named different reduce ops.

use crate::diagnose::symptoms::Symptom;
use crate::diagnose::symptoms::mismatch::Disagreement;
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::Difference;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "reduce-op-mismatch",
    title: "Members named different reduce ops",
    meaning: "No backend checks this, and the result is neither one nor the other. Only a \
        recording shows it.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "pass the same `op` on every rank",
    example: "
        -dist.all_reduce(x, op=dist.ReduceOp.MAX if rank == 0 else dist.ReduceOp.SUM)
        +dist.all_reduce(x, op=dist.ReduceOp.MAX)
    ",
};

pub struct ReduceOpMismatch<'a>(Disagreement<'a>);

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<ReduceOpMismatch<'a>> {
    symptom
        .disagreement_on(Difference::ReduceOp)
        .map(ReduceOpMismatch)
}

impl Describe for ReduceOpMismatch<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let what = format!("the reduce op of {}", self.0.op(job));
        self.0.draft(job, &what, &FIX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn the_usual_sum_is_spelt_out() {
        let found =
            Scenario::new(&["SUM", "MAX", "SUM"].map(|op| format!("all_reduce(op={op}) finished")))
                .blames(&PAGE, &[1]);
        assert_eq!(found.finding.sides[0].text, "all_reduce float32[1] SUM");
    }
}
