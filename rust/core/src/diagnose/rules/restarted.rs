//! The run holds several starts of the ranks.

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "restarted",
    title: "The run holds several starts of the ranks",
    meaning: "They are elastic restarts, or jobs that one command ran in turn. They count from 0. \
        `analyze` reports on the first that failed, or else on the last. `tracediff run` passes \
        over those that a restart has made good.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "pick another attempt with `--attempt N`",
    example: "",
};

pub struct Restarted {
    starts: usize,
    reported: usize,
}

pub fn check(job: &AlignedJob) -> Option<Restarted> {
    (job.run.starts > 1).then_some(Restarted {
        starts: job.run.starts,
        reported: job.run.start,
    })
}

impl Describe for Restarted {
    fn describe(self, _: &AlignedJob) -> Draft {
        Draft::note(
            format!(
                "the ranks were started {} times; this is attempt {}",
                self.starts, self.reported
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
    fn the_first_start_that_failed_is_reported() {
        let starts = ["finished", "raised", "raised"].map(|end| Scenario::new(&[end; 2]));
        Found::of(&report_on_all(&starts), &PAGE)
            .says("the ranks were started 3 times; this is attempt 1");
    }
}
