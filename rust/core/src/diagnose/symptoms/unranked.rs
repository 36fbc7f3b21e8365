//! What a log shows to have gone wrong without saying on which rank: a process that failed, a host
//! that was lost, or the network.

use super::{AccountedFor, Kind, Symptom};
use crate::evidence::{AlignedJob, Outcome, SharedHistory};
use crate::model::{Cancellation, Ending, NetworkErrorKind, TraceId, Unranked};

impl Symptom<'_> {
    /// If this is a process without a rank that ended in the given way.
    pub fn unranked_with(&self, ended_so: impl Fn(&Ending) -> bool) -> Option<&Unranked> {
        match self.kind {
            Kind::Unranked(process) if ended_so(&process.ending) => Some(process),
            _ => None,
        }
    }
}

fn of_whole_job<'a>(job: &'a AlignedJob, kind: Kind<'a>) -> Symptom<'a> {
    let all: Vec<TraceId> = job.trace_ids().collect();
    Symptom::new(kind, SharedHistory::new(job, &all), all)
}

/// It says more than a rank's bare exit status, and less than a rank's own error.
pub fn failure<'a>(job: &'a AlignedJob, _: &AccountedFor) -> Option<Symptom<'a>> {
    let is_telling =
        |ending: &Ending| ending.is_own_failure() && !matches!(ending, Ending::Exited { .. });
    let own = job
        .facts
        .unranked
        .iter()
        .filter(|process| process.ending.is_own_failure());
    let process = own.min_by_key(|process| !is_telling(&process.ending))?;
    let mut ranked = job.traces.iter().filter_map(|trace| trace.ending.as_ref());
    let explains_abort =
        |ending: &Ending| ending.is_abort() && matches!(process.ending, Ending::Raised { .. });
    let is_outdone = ranked.any(|ending| is_telling(ending) && !explains_abort(ending));
    (!is_outdone).then(|| of_whole_job(job, Kind::Unranked(process)))
}

pub fn lost_contact<'a>(job: &'a AlignedJob, _: &AccountedFor) -> Option<Symptom<'a>> {
    let process = job
        .facts
        .unranked
        .iter()
        .find(|process| process.ending.is_secondary())?;
    let is_an_echo = job.facts.cancelled.is_some() && !process.ending.is_timeout();
    (!is_an_echo).then(|| of_whole_job(job, Kind::Unranked(process)))
}

pub fn lost_host<'a>(job: &'a AlignedJob, _: &AccountedFor) -> Option<Symptom<'a>> {
    let is_lost =
        !job.facts.lost_hosts.is_empty() || job.facts.cancelled == Some(Cancellation::NodeFailure);
    is_lost.then(|| of_whole_job(job, Kind::HostLost))
}

/// A link can go down and up again without harm.
pub fn network<'a>(job: &'a AlignedJob, _: &AccountedFor) -> Option<Symptom<'a>> {
    let did_harm = job.outcomes.contains(&Outcome::LostPeers) || !job.facts.unranked.is_empty();
    let mut errors = job.facts.network_errors.iter();
    let is_fault = errors.any(|error| did_harm || error.kind != NetworkErrorKind::Link);
    (is_fault && !job.facts.succeeded).then(|| of_whole_job(job, Kind::Network))
}
