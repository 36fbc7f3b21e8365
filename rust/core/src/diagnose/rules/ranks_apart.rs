//! All ranks wait, at different places in the program.

use crate::diagnose::symptoms::Symptom;
use crate::diagnose::symptoms::places::{Case, ComparedPlaces};
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::wording::phrases::{agreeing, ranks};
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "ranks-apart",
    title: "All ranks wait, at different places in the program",
    meaning: "Stacks and errors show where ranks wait, but not on which group or in which turn. \
        So a rank is blamed only if it alone stands elsewhere, and the job has a single group.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "every member of a group must make the same collectives in the same order: compare how \
        the ranks got to these places, or rerun under `tracediff run`, which finds the decision \
        that set them apart",
    example: "",
};

pub struct RanksApart<'a>(&'a ComparedPlaces);

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<RanksApart<'a>> {
    symptom.compared_places(Case::Apart).map(RanksApart)
}

impl Describe for RanksApart<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let ComparedPlaces { odd, waiting, .. } = self.0;
        let summary = if odd.contains(&waiting[0][0]) {
            format!("{} at different places", self.0.waiters(job))
        } else {
            let verb = agreeing(odd, "is", "are");
            format!(
                "{}, and {} {verb} at another place than the rest",
                self.0.waiters(job),
                ranks(job, odd)
            )
        };
        self.0.draft(job, summary, &FIX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    const SOURCE: &str =
        "for step in steps:\n    if rank == 0:\n        barrier()\n    all_reduce(x)\n";

    #[test]
    fn one_rank_elsewhere_is_blamed_with_the_branch_that_it_is_inside() {
        let found = Scenario::of_stacks(&[
            "barrier(line=3,step=3)",
            "all_reduce(line=4,step=4)",
            "all_reduce(line=4,step=4)",
        ])
        .source(SOURCE)
        .blames(&PAGE, &[0])
        .at_line(2);
        assert_eq!(
            found.finding.details[0],
            "step = 3 on rank 0, and 4 on ranks 1-2"
        );
    }

    #[test]
    fn on_another_group_in_a_receive_or_past_a_broadcast_it_may_be_innocent() {
        let most = "all_reduce(line=4)";
        Scenario::of_stacks(&["barrier(line=3)", most, most])
            .groups(&[[0, 1]])
            .suspects(&PAGE, &[0]);
        Scenario::of_stacks(&["recv(line=3)", most, most]).suspects(&PAGE, &[0]);
        Scenario::of_stacks(&["barrier(line=3)", "broadcast(line=2)", "broadcast(line=2)"])
            .suspects(&PAGE, &[0]);
        Scenario::of_stacks(&["barrier(line=3)", most]).suspects(&PAGE, &[0, 1]);
    }
}
