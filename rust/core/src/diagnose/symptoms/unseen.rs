//! The ranks that left a record wait for ones that did not, or lost contact with no sign of why.

use super::{AccountedFor, Kind, Symptom};
use crate::align::Wait;
use crate::evidence::{AlignedJob, Outcome, SharedHistory};
use crate::model::{Ending, Rank, TraceId, sorted, traces};

pub struct WaitsForUnseen<'a> {
    /// The wait that holds up most others.
    pub wait: &'a Wait,
    /// The ranks that any such wait is for.
    pub unseen: Vec<Rank>,
}

fn awaits_only_unseen(wait: &Wait) -> bool {
    wait.awaited().next().is_none() && !wait.unseen.is_empty()
}

pub fn waits<'a>(job: &'a AlignedJob, accounted_for: &AccountedFor) -> Option<Symptom<'a>> {
    let is_harmful = |wait: &Wait| {
        wait.waiters
            .iter()
            .any(|call| !accounted_for[call.trace] && job.came_to_harm(call))
    };
    let waits: Vec<&Wait> = job
        .waits
        .all
        .iter()
        .filter(|wait| awaits_only_unseen(wait) && is_harmful(wait))
        .collect();
    let wait = *waits.iter().rev().max_by_key(|wait| {
        wait.waiters
            .iter()
            .filter(|call| job.waits.is_awaited(call.trace))
            .count()
    })?;
    let mut unseen = sorted(waits.iter().flat_map(|wait| &wait.unseen).copied());
    // Those that timed out elsewhere were held up in turn.
    let is_silent = |rank: &Rank| {
        job.trace_of(*rank)
            .is_none_or(|trace| job.outcome(trace) != Outcome::LostPeers)
    };
    if unseen.iter().any(is_silent) {
        unseen.retain(is_silent);
    }
    let waiters = traces(waits.iter().flat_map(|wait| &wait.waiters));
    Some(Symptom::new(
        Kind::WaitsForUnseen(WaitsForUnseen { wait, unseen }),
        SharedHistory::new(job, &wait.waiters),
        waiters,
    ))
}

/// A rank that failed for want of a peer shows that the job did fail, even where nothing shows why.
pub fn lost_contact<'a>(job: &'a AlignedJob, accounted_for: &AccountedFor) -> Option<Symptom<'a>> {
    let lost: Vec<TraceId> = job
        .traces_with(Outcome::LostPeers)
        .filter(|&trace| !accounted_for[trace])
        .collect();
    let may_be_an_unseen_peer = job.waits.all.iter().any(|wait| {
        awaits_only_unseen(wait) && wait.waiters.iter().any(|call| job.came_to_harm(call))
    });
    let job_was_stopped = job.facts.cancelled.is_some()
        || lost.iter().any(|&trace| job.ended_after_a_signal(trace))
        || (job.outcomes.contains(&Outcome::Stopped)
            && !lost.iter().any(|&trace| job.timed_out(trace)));
    // A recorded rank with this ending only wrote a dump, and may have lived on.
    let may_have_survived = |&trace: &TraceId| {
        job.log(trace).is_some_and(|log| log.timeout.is_none())
            && job.trace(trace).ending == Some(Ending::TimedOut)
    };
    if may_be_an_unseen_peer || job_was_stopped || lost.iter().all(may_have_survived) {
        return None;
    }
    Some(Symptom::new(
        Kind::LostContact,
        SharedHistory::new(job, &lost),
        lost,
    ))
}
