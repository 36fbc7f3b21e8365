//! Some ranks never issued a collective that others did.

use crate::diagnose::shared::subject;
use crate::diagnose::symptoms::absence::{Absence, Idle};
use crate::diagnose::symptoms::leftover::Unanswered;
use crate::diagnose::symptoms::places::{self, ComparedPlaces};
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::chain::Link;
use crate::model::Witness;
use crate::wording::phrases::ranks;
use crate::wording::{Page, Remedy, control_flow};

pub const PAGE: Page = Page {
    kind: "missing-collective",
    title: "Some ranks never issued a collective that others did",
    meaning: "A dump or a log shows that they were absent, but not what they were doing instead.",
    remedies: &[control_flow::NO_LINK, FROM_DUMPS, FROM_A_LOG, FROM_RAS],
};

const FROM_DUMPS: Remedy = Remedy {
    heading: "From dumps or profiler traces",
    help: "the absent rank was stuck on its CPU or took another path, and these files cannot say \
        which: read its own log, or record the job with `tracediff run` to get its stack and the \
        line",
    example: "",
};

const FROM_A_LOG: Remedy = Remedy {
    heading: "From a log",
    help: "a log shows only the call that timed out: read the absent rank's own output, and next \
        time record with `tracediff run`, which also shows what an idle rank is doing",
    example: "",
};

const FROM_RAS: Remedy = Remedy {
    heading: "From NCCL's RAS service",
    help: "NCCL counts the collectives that each rank has launched, and does not know why one is \
        behind: see where that rank is, and what it did differently",
    example: "",
};

pub struct MissingCollective<'a> {
    case: Case<'a>,
    causes: Vec<Link>,
}

enum Case<'a> {
    /// Some ranks finished, and nothing shows whether they or those that wait are wrong.
    Tie(&'a Absence<'a>, &'a Blame),
    Idle(&'a Idle<'a>),
    NotWaitedFor(&'a Unanswered),
    Named(&'a ComparedPlaces, Witness),
}

pub fn check<'a>(
    _: &AlignedJob,
    Symptom { kind, history, .. }: &'a Symptom,
) -> Option<MissingCollective<'a>> {
    let (case, causes) = match kind {
        Kind::Finished(absence, blame) if blame.is_tie => {
            (Case::Tie(absence, blame), causes::between(history, blame))
        }
        Kind::Idle(idle) if !idle.blame.is_against_calls() => {
            (Case::Idle(idle), idle.causes(history))
        }
        Kind::Unanswered(call) if !call.blame.is_against_calls() => (
            Case::NotWaitedFor(call),
            causes::between(history, &call.blame),
        ),
        Kind::ComparedPlaces(
            named @ ComparedPlaces {
                case: places::Case::Named(witness),
                ..
            },
        ) => (Case::Named(named, *witness), Vec::new()),
        _ => return None,
    };
    Some(MissingCollective { case, causes })
}

impl Describe for MissingCollective<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let draft = match self.case {
            Case::Tie(absence, blame) => {
                let summary = format!(
                    "{} disagreed on whether {} was still to come",
                    subject(job, blame),
                    absence.op(job)
                );
                absence.draft_finished(job, &summary, blame, &control_flow::NO_LINK)
            }
            Case::Idle(idle) => {
                let summary = format!(
                    "{} never issued {}",
                    ranks(job, &idle.absence.absent),
                    idle.absence.awaited_call(job)
                );
                let remedy = if job.shows().only_failures {
                    &FROM_A_LOG
                } else {
                    &FROM_DUMPS
                };
                idle.draft(job, &summary, remedy)
            }
            Case::NotWaitedFor(call) => call.draft(job, &control_flow::NO_LINK),
            Case::Named(places, witness) => return named(job, places, witness),
        };
        Draft {
            causes: self.causes,
            ..draft
        }
        .with_help_from_chain(job)
    }
}

fn named(job: &AlignedJob, places: &ComparedPlaces, witness: Witness) -> Draft {
    let (absent, call) = (ranks(job, &places.odd), places.call(job));
    let summary = match witness {
        Witness::MonitoredBarrier => format!("{absent} did not pass monitored_barrier"),
        Witness::DesyncReport => format!("{absent} never joined any collective"),
        Witness::Store => format!(
            "{absent} did not come to {call} in time, where its peers needed it to set NCCL up"
        ),
        Witness::Ncclras => format!("NCCL's RAS service shows {absent} to be behind the others"),
    };
    let remedy = if witness == Witness::Ncclras {
        &FROM_RAS
    } else {
        &FROM_A_LOG
    };
    places.draft(job, summary, remedy)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn one_rank_against_one_is_a_tie() {
        Scenario::new(&["barrier blocked", "finished"]).suspects(&PAGE, &[0, 1]);
    }

    #[test]
    fn a_dump_shows_the_rank_with_nothing_in_flight() {
        let waiting = "all_reduce all_reduce(pending)";
        Scenario::of_dumps(&[waiting, "all_reduce", waiting])
            .blames(&PAGE, &[1])
            .advises(&FROM_DUMPS);
    }
}
