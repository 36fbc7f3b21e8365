//! Some ranks have no trace.

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::Rank;
use crate::wording::phrases::{agreeing, named};
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "missing-ranks",
    title: "Some ranks have no trace",
    meaning: "The verdict covers the ranks that were seen.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "pass the folders of all nodes together: `tracediff analyze node0/ node1/`",
    example: "",
};

pub struct MissingRanks {
    ranks: Vec<Rank>,
    world_size: u32,
}

pub fn check(job: &AlignedJob) -> Option<MissingRanks> {
    // A rank that has nothing to complain of prints nothing.
    if job.shows().only_failures {
        return None;
    }
    let ranks = Some(job.ranks_without_trace()).filter(|ranks| !ranks.is_empty())?;
    Some(MissingRanks {
        ranks,
        world_size: job.world_size?,
    })
}

impl Describe for MissingRanks {
    fn describe(self, _: &AlignedJob) -> Draft {
        let Self { ranks, world_size } = self;
        Draft::warning(
            format!(
                "{} of {world_size} {} no trace",
                named(&ranks),
                agreeing(&ranks, "has", "have")
            ),
            &FIX,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Severity, Status};
    use crate::testing::Scenario;

    #[test]
    fn the_verdict_covers_the_ranks_that_were_seen() {
        Scenario::new(&["barrier finished", "barrier finished", ""])
            .suspects(&PAGE, &[])
            .says("rank 2 of 3 has no trace")
            .rated(Severity::Warning, Status::Ok);
    }
}
