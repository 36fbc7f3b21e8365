//! The job paused for longer than `--stall-after`, and then went on.

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "stall-ended",
    title: "The job paused for longer than --stall-after, and then went on",
    meaning: "That is no fault.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "if such pauses are normal, raise `--stall-after`",
    example: "",
};

pub struct StallEnded {
    longest_seconds: f64,
}

pub fn check(job: &AlignedJob) -> Option<StallEnded> {
    let ended = job
        .launches
        .iter()
        .flat_map(|launch| &launch.stalls)
        .filter(|stall| stall.ended_at.is_some());
    Some(StallEnded {
        longest_seconds: ended.map(|stall| stall.seconds).reduce(f64::max)?,
    })
}

impl Describe for StallEnded {
    fn describe(self, _: &AlignedJob) -> Draft {
        Draft::note(
            format!(
                "the job made no progress for {:.0} s, and then went on",
                self.longest_seconds
            ),
            &FIX,
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::report::{Severity, Status};
    use crate::testing::Scenario;

    #[test]
    fn a_pause_is_only_a_note() {
        let facts = [
            json!({"fact": "stall", "seconds": 10}),
            json!({"fact": "resumed", "seconds": 42}),
            json!({"fact": "job_ended", "status": 0}),
        ];
        Scenario::new(&["barrier finished"; 2])
            .launcher(&facts)
            .finds(&PAGE)
            .says("the job made no progress for 42 s, and then went on")
            .rated(Severity::Note, Status::Ok);
    }
}
