//! Matching calls were for different FSDP units or DDP buckets.

use crate::diagnose::symptoms::Symptom;
use crate::diagnose::symptoms::mismatch::Disagreement;
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::Difference;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "unit-mismatch",
    title: "Matching calls were for different FSDP units or DDP buckets",
    meaning: "The backend pairs calls by position. Where two units are the same size it pairs \
        them without complaint, and each rank ends up with a mix of both.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "call every wrapped module on every rank, in the same order, with an empty input if it \
        has no data",
    example: "
         from torch.distributed.fsdp import fully_shard
         class Experts(nn.ModuleList):
             def forward(self, parts):
        -        return sum(expert(part).sum() for expert, part in zip(self, parts) if len(part))
        +        return sum(expert(part).sum() for expert, part in zip(self, parts))
         model = fully_shard(Experts(fully_shard(nn.Linear(8, 8)) for _ in range(3)))
         for step in range(4):
             model([x, x[:0] if (rank, step) == (1, 3) else x, x]).backward()
    ",
};

pub struct UnitMismatch<'a>(Disagreement<'a>);

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<UnitMismatch<'a>> {
    symptom
        .disagreement_on(Difference::Purpose)
        .map(UnitMismatch)
}

impl Describe for UnitMismatch<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let what = format!("which parameters the {} is for", self.0.op(job));
        self.0.draft(job, &what, &FIX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn equal_calls_for_different_units() {
        let scripts = ["a", "b", "a"].map(|unit| format!("all_gather(unit={unit}) finished"));
        Scenario::new(&scripts).blames(&PAGE, &[1]);
    }
}
