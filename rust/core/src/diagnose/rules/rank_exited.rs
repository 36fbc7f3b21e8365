//! A rank left the job while others still needed it.

use crate::diagnose::shared::subject;
use crate::diagnose::symptoms::absence::Absence;
use crate::diagnose::symptoms::failure::FailedRanks;
use crate::diagnose::symptoms::places::{Case, ComparedPlaces};
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::chain::Link;
use crate::evidence::{AlignedJob, Outcome};
use crate::model::{Ending, Op, Unranked};
use crate::wording::phrases::{agreeing, ranks};
use crate::wording::{Page, Remedy, logs, sides};

pub const PAGE: Page = Page {
    kind: "rank-exited",
    title: "A rank left the job while others still needed it",
    meaning: "It reached the end of its program, or called `sys.exit`.",
    remedies: &[FIX, BEFORE_A_SPLIT, BEFORE_JOINING, NO_REASON],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "a rank that has nothing to do must still take part in every collective, or all must \
        stop together",
    example: "",
};

const BEFORE_A_SPLIT: Remedy = Remedy {
    heading: "Before a group was split",
    help: "make every group on every rank, members or not: this backend makes a group by \
        splitting its parent",
    example: "",
};

const BEFORE_JOINING: Remedy = Remedy {
    heading: "Before it joined",
    help: "every rank must call `init_process_group`, even one with no work; or start fewer ranks",
    example: r#"
         files = ["a", "b"][rank::world]
        -if not files:
        -    sys.exit()
         dist.init_process_group("gloo")
         dist.barrier()
    "#,
};

const NO_REASON: Remedy = Remedy {
    heading: "The log has only its exit status",
    help: "no traceback of it was found: read the output just before the launcher's summary, and the \
        logs of the other nodes",
    example: "",
};

pub enum RankExited<'a> {
    WithAnError(FailedRanks<'a>),
    Unranked(&'a Unranked),
    Gone(&'a ComparedPlaces),
    Early {
        absence: &'a Absence<'a>,
        blame: &'a Blame,
        causes: Vec<Link>,
    },
}

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<RankExited<'a>> {
    match &symptom.kind {
        Kind::Finished(absence, blame) if blame.is_against_ends() => Some(RankExited::Early {
            absence,
            blame,
            causes: causes::between(&symptom.history, blame),
        }),
        Kind::Unranked(process) if matches!(process.ending, Ending::Exited { .. }) => {
            Some(RankExited::Unranked(process))
        }
        Kind::ComparedPlaces(places) if places.case == Case::Gone => Some(RankExited::Gone(places)),
        _ => symptom
            .failure_with(|ending| matches!(ending, Some(Ending::Exited { .. })))
            .map(RankExited::WithAnError),
    }
}

impl Describe for RankExited<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        match self {
            Self::WithAnError(failed) => {
                let what = sides::ending(job, failed.failure.failed[0]);
                let remedy = if job.log(failed.failure.failed[0]).is_some() {
                    &FIX
                } else {
                    &NO_REASON
                };
                let mut draft = failed.draft(job, &what, remedy).with_help_from_chain(job);
                draft.details.extend(logs::last_words(&job.facts));
                draft
            }
            Self::Unranked(process) => {
                let mut draft = process.draft(job, "exited with an error status", &NO_REASON);
                draft.details.extend(logs::last_words(&job.facts));
                draft
            }
            Self::Gone(places) => {
                let gone: Vec<_> = job.traces_with(Outcome::Finished).collect();
                let summary = format!(
                    "{} {} exited, while {} in {}",
                    ranks(job, &gone),
                    agreeing(&gone, "has", "have"),
                    places.waiters(job),
                    places.call(job)
                );
                places.draft(job, summary, &FIX)
            }
            Self::Early {
                absence,
                blame,
                causes,
            } => {
                let summary = format!(
                    "{} finished without {}",
                    subject(job, blame),
                    absence.awaited_call(job)
                );
                let draft = Draft {
                    causes,
                    ..absence.draft_finished(job, &summary, blame, &FIX)
                };
                match job.call(absence.wait.first()).op() {
                    Op::Init => Draft {
                        remedy: &BEFORE_JOINING,
                        ..draft
                    },
                    Op::Split => Draft {
                        remedy: &BEFORE_A_SPLIT,
                        ..draft
                    },
                    _ => draft.with_help_from_chain(job),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn one_rank_finishes_early() {
        Scenario::new(&["barrier blocked", "finished", "barrier blocked"])
            .blames(&PAGE, &[1])
            .advises(&FIX);
        Scenario::new(&["barrier lost_peers", "exited_with_error"]).blames(&PAGE, &[1]);
    }

    #[test]
    fn the_summary_reads_well_with_a_step() {
        Scenario::new(&[
            "step barrier blocked",
            "step finished",
            "step barrier blocked",
        ])
        .finds(&PAGE)
        .says("rank 1 finished without the barrier that the others wait for in step 1");
    }

    #[test]
    fn a_rank_that_never_joins_is_wrong_even_against_one() {
        Scenario::new(&["init_process_group(pending) blocked", "finished"])
            .blames(&PAGE, &[1])
            .advises(&BEFORE_JOINING);
    }
}
