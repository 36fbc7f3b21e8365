//! What the findings for a failed rank have in common.

use crate::diagnose::Draft;
use crate::diagnose::symptoms::failure::{FailedRanks, Failure};
use crate::evidence::{AlignedJob, Outcome};
use crate::model::{Ending, TraceId};
use crate::report::Severity;
use crate::wording::phrases::{in_step, ranks};
use crate::wording::{Remedy, calls, sides};

impl FailedRanks<'_> {
    pub fn subject(&self, job: &AlignedJob) -> String {
        let Failure { failed, .. } = self.failure;
        if failed.len() > 1
            && failed.len() == job.traces.len()
            && (job.log(failed[0]).is_some()
                || (job.knows_world_size() && job.missing_ranks().is_empty()))
        {
            "every rank".into()
        } else {
            ranks(job, failed)
        }
    }

    /// `what` completes "rank 1".
    pub fn draft(self, job: &AlignedJob, what: &str, remedy: &'static Remedy) -> Draft {
        let Failure {
            failed,
            waiters,
            blame,
        } = self.failure;
        let step = job.step(failed[0]);
        let subject = self.subject(job);
        let what = if subject.starts_with("ranks") {
            what.replacen("was ", "were ", 1)
        } else {
            what.into()
        };
        let summary = format!("{subject} {what}{}", in_step(step));
        let waiting = waiters.first().map(|&call| {
            sides::with_wait(
                job,
                waiters,
                format!("waited in {}", calls::text(job, call)),
            )
        });
        let echoes: Vec<_> = job
            .traces_with(Outcome::LostPeers)
            .filter(|&trace| job.log(trace).is_none())
            .collect();
        let waiting = waiting.or_else(|| {
            let how = if job.timed_out(echoes.first()?) {
                "then timed out"
            } else {
                "then lost contact"
            };
            Some(sides::side(job, &echoes, how))
        });
        // A crash can follow from a peer's end, so it is no culprit, but it may also have come first.
        let has_crashed = |trace: &TraceId| {
            let ending = job.trace(*trace).ending.as_ref();
            !failed.contains(trace)
                && ending
                    .is_some_and(|own| matches!(own, Ending::Crashed { .. }) && !own.is_abort())
        };
        let crashed: Vec<TraceId> = job.trace_ids().filter(has_crashed).collect();
        let is_expected = failed.iter().any(|&trace| job.was_caught_by_parent(trace));
        let draft = Draft {
            collective: waiters
                .first()
                .and_then(|&call| calls::collective(job, call)),
            step,
            sides: sides::by_ending(job, failed)
                .into_iter()
                .chain(sides::by_ending(job, &crashed))
                .chain(waiting)
                .collect(),
            causes: self.causes,
            ..Draft::error(summary, remedy).blaming(job, blame)
        };
        if !is_expected {
            return draft;
        }
        let summary = format!(
            "{}, which the program that started the ranks caught before it succeeded",
            draft.summary
        );
        Draft {
            severity: Severity::Note,
            summary,
            ..draft
        }
    }
}
