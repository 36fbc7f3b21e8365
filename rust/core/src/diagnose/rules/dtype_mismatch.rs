//! Members passed tensors of different dtypes.

use crate::diagnose::symptoms::Symptom;
use crate::diagnose::symptoms::mismatch::Disagreement;
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::Difference;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "dtype-mismatch",
    title: "Members passed tensors of different dtypes",
    meaning: "Where the types are equally wide nothing fails, and every rank reads garbage.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "give the tensor an explicit dtype, so that it cannot depend on this rank's data",
    example: "
         losses = [] if rank == 1 else [0.5]
        -total = torch.tensor([sum(losses)])
        +total = torch.tensor([sum(losses)], dtype=torch.float32)
         dist.all_reduce(total)
    ",
};

pub struct DtypeMismatch<'a>(Disagreement<'a>);

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<DtypeMismatch<'a>> {
    symptom
        .disagreement_on(Difference::Dtype)
        .map(DtypeMismatch)
}

impl Describe for DtypeMismatch<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let what = format!("the dtype of {}", self.0.op(job));
        self.0.draft(job, &what, &FIX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn it_is_an_error_even_where_nothing_fails() {
        let scripts = ["int32", "float32", "float32"]
            .map(|dtype| format!("all_reduce(dtype={dtype}) finished"));
        Scenario::new(&scripts).blames(&PAGE, &[0]);
    }
}
