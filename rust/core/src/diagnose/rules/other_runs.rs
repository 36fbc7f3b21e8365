//! The paths hold several runs.

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::wording::phrases::listed;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "other-runs",
    title: "The paths hold several runs",
    meaning: "`analyze` takes the newest; `check` takes them all.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "pick another with `--run ID`, or by passing only its folder",
    example: "",
};

/// Their ids.
pub struct OtherRuns<'a>(&'a [String]);

pub fn check(job: &AlignedJob) -> Option<OtherRuns<'_>> {
    (!job.run.other_runs.is_empty()).then_some(OtherRuns(&job.run.other_runs))
}

impl Describe for OtherRuns<'_> {
    fn describe(self, _: &AlignedJob) -> Draft {
        Draft::note(
            format!(
                "this is the newest of {} runs; the others are {}",
                self.0.len() + 1,
                listed(self.0, 3)
            ),
            &FIX,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Found, Scenario, report_on_all};

    #[test]
    fn the_newest_run_is_reported() {
        let runs = ["old", "new"].map(|id| Scenario::new(&["finished"; 2]).launched_by(id));
        Found::of(&report_on_all(&runs), &PAGE)
            .says("this is the newest of 2 runs; the others are old");
    }
}
