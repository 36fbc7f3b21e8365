//! The ways in which a job can visibly go wrong. A symptom says which ranks are involved and where
//! they stand. It is for a rule to say what it means.

pub mod absence;
pub mod cycle;
pub mod disputed_group;
pub mod failure;
pub mod leftover;
pub mod mismatch;
pub mod places;
pub mod unranked;
pub mod unseen;

use index_vec::IndexVec;

use crate::evidence::SharedHistory;
use crate::evidence::counterparts::{self, Deviation};
use crate::model::{GroupId, Point, TraceId};

/// For each rank, whether an earlier finding already accounts for how it ended.
pub type AccountedFor = IndexVec<TraceId, bool>;

pub enum Kind<'a> {
    Mismatch(mismatch::MismatchedCalls<'a>),
    /// The calls differ, but the files cannot show that they were meant for each other.
    UncertainMismatch(mismatch::MismatchedCalls<'a>),
    DisputedGroup(disputed_group::DisputedGroup),
    Failure(failure::Failure),
    DeviceStopped(absence::Absence<'a>),
    /// Ranks finished without a call that others wait in.
    Finished(absence::Absence<'a>, crate::diagnose::Blame),
    /// Most ranks have gone past a call that a few wait in, and stand somewhere later.
    GonePast(absence::Absence<'a>, crate::diagnose::Blame),
    Idle(absence::Idle<'a>),
    /// Recorded ranks are outside any call while others wait for them.
    Stuck(absence::Absence<'a>),
    Cycle(cycle::Cycle<'a>),
    /// Every member is in one call, which does not end.
    AllInOneCall(&'a crate::align::Wait),
    WaitsForUnseen(unseen::WaitsForUnseen<'a>),
    /// Ranks failed for want of a peer, and no wait shows which.
    LostContact,
    ComparedPlaces(places::ComparedPlaces),
    Unranked(&'a crate::model::Unranked),
    HostLost,
    Network,
    UnreceivedSend(crate::model::CallRef),
    Unanswered(leftover::Unanswered),
}

pub struct Symptom<'a> {
    pub kind: Kind<'a>,
    pub history: SharedHistory<'a>,
    /// Where the ranks stand, in two or more sets that can be compared for an earlier cause. It may
    /// be empty.
    pub sides: Vec<Vec<Point>>,
    /// The ranks that a finding about it accounts for, along with all that wait for them.
    pub traces: Vec<TraceId>,
    /// Other ranks whose end follows from it.
    pub bystanders: Vec<TraceId>,
    /// Ranks whose own failure follows from it.
    pub later_failures: Vec<TraceId>,
}

impl<'a> Symptom<'a> {
    /// What its ranks did otherwise than their counterparts, on the groups that are held up.
    pub fn deviations(&self) -> Vec<Deviation> {
        let job = self.history.job;
        let (involved, groups): (Vec<TraceId>, Vec<GroupId>) = match &self.kind {
            Kind::Mismatch(calls) => (self.traces.clone(), vec![calls.aligned.group]),
            Kind::Cycle(cycle) => (
                self.traces.clone(),
                cycle.waits.iter().map(|wait| wait.group).collect(),
            ),
            _ => return Vec::new(),
        };
        counterparts::deviations(job, &involved, &groups)
    }

    fn new(kind: Kind<'a>, history: SharedHistory<'a>, traces: Vec<TraceId>) -> Self {
        Self {
            kind,
            history,
            sides: Vec::new(),
            traces,
            bystanders: Vec::new(),
            later_failures: Vec::new(),
        }
    }
}
