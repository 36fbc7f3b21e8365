//! A rank raised, crashed or was killed. Its peers' connection errors and timeouts only follow from
//! that.

use super::absence::first_wait;
use super::{AccountedFor, Kind, Symptom};
use crate::diagnose::{Blame, causes};
use crate::evidence::chain::Link;
use crate::evidence::{AlignedJob, Outcome, SharedHistory, chain};
use crate::model::{
    CallRef, Ending, InTrace, Point, Signature, TorchError, TraceId, is_own_backend_error, points,
    torch_error,
};

pub struct Failure {
    /// Never empty, and in order of rank.
    pub failed: Vec<TraceId>,
    /// The call in which others waited for them, if any did.
    pub waiters: Vec<CallRef>,
    pub blame: Blame,
}

/// What each rule for a failure needs.
pub struct FailedRanks<'a> {
    pub failure: &'a Failure,
    /// How the first of them ended.
    pub ending: Option<&'a Ending>,
    pub causes: Vec<Link>,
}

impl Symptom<'_> {
    /// If this is a failure, and its first rank ended in the given way.
    pub fn failure_with(
        &self,
        ended_so: impl Fn(Option<&Ending>) -> bool,
    ) -> Option<FailedRanks<'_>> {
        let Kind::Failure(failure) = &self.kind else {
            return None;
        };
        let ending = self.history.job.trace(failure.failed[0]).ending.as_ref();
        ended_so(ending).then(|| FailedRanks {
            failure,
            ending,
            causes: causes::of_stop(&self.history, &failure.failed, &failure.blame),
        })
    }
}

pub fn find<'a>(job: &'a AlignedJob, accounted_for: &AccountedFor) -> Option<Symptom<'a>> {
    let failed = Some(first_failures(job, accounted_for)).filter(|failed| !failed.is_empty())?;
    let waiters = first_wait(job, &failed).map_or(Vec::new(), |wait| wait.waiters.clone());
    let (sides, rest) = if waiters.is_empty() {
        (
            Vec::new(),
            points(
                job.trace_ids()
                    .filter(|trace| failed.binary_search(trace).is_err()),
            ),
        )
    } else {
        (vec![points(&waiters), points(&failed)], points(&waiters))
    };
    let history = SharedHistory::new(job, points(&failed).iter().chain(&rest));
    let failure = Failure {
        blame: blame(&history, points(&failed), rest),
        failed: failed.clone(),
        waiters,
    };
    // Launchers stop the others wherever they are.
    let bystanders = job
        .trace_ids()
        .filter(|&trace| {
            !job.has_stalled(trace)
                || job.outcome(trace).is_gone()
                || job.trace(trace).shows().only_failures
        })
        .collect();
    Some(Symptom {
        sides,
        bystanders,
        ..Symptom::new(Kind::Failure(failure), history, failed)
    })
}

fn first_failures(job: &AlignedJob, accounted_for: &AccountedFor) -> Vec<TraceId> {
    let open = job.trace_ids().filter(|&trace| !accounted_for[trace]);
    let mut failed: Vec<TraceId> = open
        .clone()
        .filter(|&trace| job.outcome(trace).is_failure())
        .collect();
    if failed.is_empty() {
        failed = open
            .filter(|&trace| was_signalled_alone(job, trace))
            .collect();
    }
    // A backend may abort at the sight of a dead peer.
    let (crashed, others): (Vec<TraceId>, Vec<TraceId>) = failed
        .iter()
        .partition(|&trace| matches!(job.trace(trace).ending, Some(Ending::Crashed { .. })));
    if others.is_empty() { crashed } else { others }
}

/// Someone ended just this rank: its peers were not told to stop, and lost their connection to it.
fn was_signalled_alone(job: &AlignedJob, trace: TraceId) -> bool {
    let ended_at = |trace: TraceId| job.log(trace).and_then(|log| log.ended_at);
    let ended_later = |peer: TraceId| ended_at(peer) > ended_at(trace);
    job.outcome(trace) == Outcome::Stopped
        && job
            .launches
            .iter()
            .all(|launch| launch.interrupted_at.is_none() && launch.killed_at.is_none())
        && job.missing_ranks().is_empty()
        && (job.traces_with(Outcome::Stopped).count() == 1 || job.launches.len() == 1)
        && job
            .traces_with(Outcome::LostPeers)
            .any(|peer| !job.timed_out(peer) && ended_later(peer))
        && job
            .trace_ids()
            .all(|peer| peer == trace || ended_at(peer).is_none() || ended_later(peer))
}

fn blame(history: &SharedHistory, failed: Vec<Point>, rest: Vec<Point>) -> Blame {
    let error = history
        .job
        .trace(failed[0])
        .ending
        .as_ref()
        .and_then(|ending| torch_error(ending.message()));
    if error == Some(TorchError::ModelUnlikeRankZeros)
        && failed.len() > rest.len()
        && !rest.is_empty()
    {
        return Blame::decide(history, &[failed, rest], 0);
    }
    let is_of_nccl = history
        .job
        .trace(failed[0])
        .ending
        .as_ref()
        .is_some_and(|ending| {
            ending.message().contains("NCCL error")
                && is_own_backend_error(ending.message())
                && ending.device_error().is_none()
        });
    Blame {
        is_tie: is_of_nccl
            || error == Some(TorchError::SizesDiffer)
            || !stands_out(history, &failed, &rest),
        odd: failed,
        rest,
    }
}

/// Where all ranks are about to fail alike, the launcher stops some before they do. So a failure
/// singles a rank out only if others visibly got further, or went another way.
fn stands_out(history: &SharedHistory, failed: &[Point], rest: &[Point]) -> bool {
    let job = history.job;
    // NCCL's watchdog aborts a rank for its own CUDA error, and then its peers for having lost it.
    if rest.is_empty()
        || (failed.len() > 1
            && failed
                .iter()
                .all(|point| aborted_with_queued_calls(job, point.trace())))
    {
        return false;
    }
    let ending = |point: &Point| job.trace(point).ending.as_ref();
    let progress = |point: &Point| {
        job.log(point)
            .map_or(0, |log| log.marks.len() + log.call_positions.len())
    };
    let got_further = |point: &Point| {
        point.call().is_some()
            || job.outcome(point) == Outcome::Finished
            || progress(point) > progress(&failed[0])
            || (job.log(point).is_none() && job.outcome(point) == Outcome::LostPeers)
    };
    !matches!(
        ending(&failed[0]),
        Some(Ending::Raised { .. } | Ending::Exited { .. })
    ) || failed
        .iter()
        .all(|point| ending(point).and_then(Ending::device_error).is_some())
        || rest.iter().any(got_further)
        // A log has all the errors that were printed before the launcher acted.
        || (job.log(failed[0]).is_none() && failed.len() <= rest.len() && !job.facts.omits_lines)
        || chain::got_past(history, failed[0], rest[0])
}

fn aborted_with_queued_calls(job: &AlignedJob, id: TraceId) -> bool {
    let trace = job.trace(id);
    trace.ending.as_ref().is_some_and(Ending::is_abort)
        && trace.stream.signatures.iter().any(Signature::is_queued)
}
