//! Pairs the ranks' calls, group by group, and finds who waits for whom. It does no I/O and blames
//! no one.

mod counters;
mod cycles;
mod groups;
mod held;
mod matching;
mod transfers;
mod unnumbered;
mod waits;

use index_vec::IndexVec;
use rayon::prelude::*;

use crate::model::{CallRef, GroupId, Job, LocalGroupId, Rank, TraceId};
pub use cycles::{WaitCycle, wait_cycles};
pub use groups::{Group, Member};
pub use held::open_calls;
pub use matching::Mismatch;
use transfers::Transfers;
pub use waits::{Wait, Waits};

/// Where a member stands towards one collective of its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Issued(CallRef),
    /// It issued it, but its record does not hold the call.
    Passed(TraceId),
    Absent(TraceId),
    /// Its record is missing, or stops too early to tell.
    Unseen,
}

pub struct Alignment {
    pub groups: IndexVec<GroupId, Group>,
    group_ids: IndexVec<TraceId, IndexVec<LocalGroupId, GroupId>>,
    /// The first of each group that has one, and of each channel of sends and receives.
    pub mismatches: Vec<Mismatch>,
    transfers: Transfers,
    /// Traces that stop before a collective that a peer finished, and so were written too early to
    /// judge.
    pub stale: IndexVec<TraceId, bool>,
}

impl Alignment {
    pub fn new(job: &Job) -> Self {
        let (mut groups, group_ids) = groups::find(job);
        groups
            .raw
            .par_iter_mut()
            .for_each(|group| counters::read(job, group));
        let stale = counters::stale_traces(job, &groups.raw);
        let mut mismatches: Vec<Mismatch> = groups
            .raw
            .par_iter()
            .filter_map(|group| matching::first_mismatch(job, group))
            .collect();
        let transfers = Transfers::pair(job, &groups.raw);
        mismatches.extend(transfers.mismatches.iter().cloned());
        Self {
            groups,
            group_ids,
            mismatches,
            transfers,
            stale,
        }
    }

    pub fn group_of(&self, job: &Job, call: CallRef) -> &Group {
        &self.groups[self.group_ids[call.trace][job.call(call).group]]
    }

    /// The groups that a trace knows of, as a member or not.
    pub fn groups_known_to(&self, trace: TraceId) -> impl Iterator<Item = &Group> {
        self.group_ids[trace].iter().map(|&id| &self.groups[id])
    }

    pub fn group_known_as(&self, trace: TraceId, id: LocalGroupId) -> &Group {
        &self.groups[self.group_ids[trace][id]]
    }

    /// Whether a trace shows all that its rank did up to the end, so that what it lacks did not
    /// happen.
    fn is_current(&self, job: &Job, trace: TraceId) -> bool {
        let limits = job.trace(trace).limits;
        !(limits.cut || limits.holes || self.stale[trace])
    }

    pub fn presence(&self, job: &Job, group: &Group, rank: Rank, seq: u32) -> Presence {
        let Some(trace) = job
            .trace_of(rank)
            .filter(|&trace| !job.trace(trace).limits.holes)
        else {
            return Presence::Unseen;
        };
        let member = group.member(trace);
        let issued = member.and_then(|member| member.issued);
        let says_nothing = issued.is_none() && !job.trace(trace).shows().successful_calls;
        if let Some(call) = member.and_then(|member| member.find(job, seq)) {
            Presence::Issued(call)
        } else if issued >= Some(seq) {
            Presence::Passed(trace)
        } else if says_nothing || !self.is_current(job, trace) {
            Presence::Unseen
        } else {
            Presence::Absent(trace)
        }
    }
}
