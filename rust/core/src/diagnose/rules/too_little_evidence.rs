//! There is nothing to compare.

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::CallView;
use crate::report::Severity;
use crate::wording::{Page, Remedy, sides};

pub const PAGE: Page = Page {
    kind: "too-little-evidence",
    title: "There is nothing to compare",
    meaning: "The verdict is inconclusive.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "give it the files of every rank, or record the job with `tracediff run`",
    example: "",
};

pub enum TooLittleEvidence {
    NothingRecorded,
    NoWholeRank,
    OneWholeRank,
    NoFailure,
    OneStack,
    NoEnding,
    NoSharedCall,
}

pub fn check(job: &AlignedJob) -> Option<TooLittleEvidence> {
    if job.source().is_none() {
        return Some(TooLittleEvidence::NothingRecorded);
    }
    let has_stacks = job.trace_ids().any(|trace| !job.stack(trace).is_empty());
    let shows = job.shows();
    match job
        .traces
        .iter()
        .filter(|trace| !trace.limits.holes)
        .count()
    {
        _ if shows.only_failures && job.facts.succeeded => None,
        _ if shows.only_failures && has_stacks => Some(TooLittleEvidence::OneStack),
        _ if shows.only_failures => Some(TooLittleEvidence::NoFailure),
        _ if !shows.successful_calls => None,
        0 => Some(TooLittleEvidence::NoWholeRank),
        1 => (job.world_size != Some(1)).then_some(TooLittleEvidence::OneWholeRank),
        _ if shows.whole_life => job
            .traces
            .iter()
            .all(|trace| trace.limits.cut)
            .then_some(TooLittleEvidence::NoEnding),
        _ => (!has_shared_calls(job)).then_some(TooLittleEvidence::NoSharedCall),
    }
}

fn has_shared_calls(job: &AlignedJob) -> bool {
    job.alignment.groups.iter().any(|group| {
        group
            .members
            .iter()
            .filter(|member| member.issued.is_some())
            .count()
            > 1
    }) || job.traces.iter().any(|trace| !trace.counters.is_empty())
        || job
            .traces
            .iter()
            .filter(|trace| trace.calls().any(CallView::is_transfer))
            .count()
            > 1
}

impl Describe for TooLittleEvidence {
    fn describe(self, job: &AlignedJob) -> Draft {
        let traceback = job
            .facts
            .last_traceback
            .as_ref()
            .map(|ending| format!("a process {}", sides::how_it_ended(ending)));
        if let (Self::NoFailure, Some(error)) = (&self, traceback.or(job.facts.last_words.clone()))
        {
            let summary =
                "the log ends soon after an error, and does not show whether that ended the job";
            return Draft {
                details: vec![error],
                ..Draft::undecided(summary, &FIX)
            };
        }
        let summary = match self {
            Self::NothingRecorded => "no process of the job used torch in a way that is recorded",
            Self::NoWholeRank => "no rank can be read whole, so there is nothing to compare",
            Self::OneWholeRank => "only one rank can be read whole, so there is nothing to compare",
            Self::NoFailure => {
                "the log shows no sign of a failure, and does not show the job to have ended well"
            }
            Self::OneStack => "these stacks do not show ranks that wait for others",
            Self::NoEnding => "no journal shows how its rank ended",
            Self::NoSharedCall => "the files hold no collective that two ranks share",
        };
        let mut draft = Draft::undecided(summary, &FIX);
        // Most healthy jobs leave such a log.
        if matches!(self, Self::NoFailure) {
            draft.severity = Severity::Note;
        }
        draft
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Status;
    use crate::testing::Scenario;

    #[test]
    fn one_rank_of_two_cannot_be_compared() {
        Scenario::new(&["barrier finished", ""])
            .finds(&PAGE)
            .rated(Severity::Warning, Status::Inconclusive);
        Scenario::new(&["barrier finished"]).is_ok_without(&PAGE);
    }
}
