//! Members named different roots.

use crate::diagnose::symptoms::Symptom;
use crate::diagnose::symptoms::mismatch::Disagreement;
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::Difference;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "root-mismatch",
    title: "Members named different roots",
    meaning: "A broadcast, reduce, gather or scatter needs the same root on every rank.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "derive the root from data that all ranks share, or broadcast one rank's choice first",
    example: "
         best = torch.tensor(1 if rank == 2 else 0)
        +dist.broadcast(best, src=0)
         dist.broadcast(x, src=int(best))
    ",
};

pub struct RootMismatch<'a>(Disagreement<'a>);

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<RootMismatch<'a>> {
    symptom.disagreement_on(Difference::Root).map(RootMismatch)
}

impl Describe for RootMismatch<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let what = format!("the root of {}", self.0.op(job));
        self.0.draft(job, &what, &FIX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn the_rank_that_names_another_root() {
        Scenario::new(&[0, 0, 2].map(|root| format!("broadcast(root={root}) blocked")))
            .blames(&PAGE, &[2]);
    }
}
