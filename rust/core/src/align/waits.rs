//! Who waits for whom when the records end, over all groups.

use std::mem::replace;

use index_vec::{IndexVec, index_vec};
use rustc_hash::FxHashMap;

use super::held::{Held, held_by, lost_call, open_calls};
use super::{Alignment, Presence};
use crate::model::{CallId, CallRef, GroupId, Job, Rank, State, TraceId, WaitId, sorted};

/// A collective, or one end of a transfer, that some ranks are held up by.
#[derive(Debug)]
pub struct Wait {
    pub group: GroupId,
    /// Never empty, and in order of rank.
    pub waiters: Vec<CallRef>,
    /// Members that have not issued it.
    pub absent: Vec<TraceId>,
    /// Members that have, but cannot have begun it: their device has earlier work, or they are
    /// gone.
    pub behind: Vec<TraceId>,
    pub unseen: Vec<Rank>,
}

impl Wait {
    /// The first waiter's call, which stands for them all.
    pub fn first(&self) -> CallRef {
        self.waiters[0]
    }

    pub fn awaited(&self) -> impl Iterator<Item = TraceId> + '_ {
        self.absent.iter().chain(&self.behind).copied()
    }

    pub fn awaits(&self, trace: TraceId) -> bool {
        self.awaited().any(|awaited| awaited == trace)
    }

    pub fn everyone_is_in_it(&self) -> bool {
        self.absent.is_empty() && self.behind.is_empty() && self.unseen.is_empty()
    }
}

pub struct Waits {
    pub all: IndexVec<WaitId, Wait>,
    holding_up: IndexVec<TraceId, Vec<WaitId>>,
    awaiting: IndexVec<TraceId, Vec<WaitId>>,
    /// A collective that peers finished with this rank's help, and that it never saw finish.
    pub lost: IndexVec<TraceId, Option<CallId>>,
}

#[derive(PartialEq, Eq, Hash)]
enum WaitKey {
    Collective { group: GroupId, seq: u32 },
    Transfer { trace: TraceId, call: CallId },
}

impl Waits {
    /// `gone` are the ranks that ended of their own accord, and so wait for nothing.
    pub fn new(job: &Job, alignment: &Alignment, gone: &IndexVec<TraceId, bool>) -> Self {
        let ranks = RankStates::new(job, alignment, gone);
        let mut all: IndexVec<WaitId, Wait> = IndexVec::new();
        let mut holding_up = index_vec![Vec::new(); job.traces.len()];
        let mut ids = FxHashMap::default();
        for (trace, held) in ranks.held.iter_enumerated() {
            for call in held.calls.iter().map(|&call| CallRef::new(trace, call)) {
                let key = if job.call(call).is_transfer() {
                    WaitKey::Transfer {
                        trace,
                        call: call.call,
                    }
                } else {
                    WaitKey::Collective {
                        group: alignment.group_of(job, call).id,
                        seq: job.call(call).seq,
                    }
                };
                let id = *ids
                    .entry(key)
                    .or_insert_with(|| all.push(ranks.wait_in(call)));
                all[id].waiters.push(call);
                holding_up[trace].push(id);
            }
        }
        let mut awaiting = index_vec![Vec::new(); job.traces.len()];
        for (id, wait) in all.iter_enumerated() {
            wait.awaited().for_each(|trace| awaiting[trace].push(id));
        }
        Self {
            all,
            holding_up,
            awaiting,
            lost: ranks.lost,
        }
    }

    /// What holds a rank up, in the order of its calls.
    pub fn holding_up(&self, trace: TraceId) -> impl DoubleEndedIterator<Item = &Wait> {
        self.holding_up[trace].iter().map(|&id| &self.all[id])
    }

    /// The waits in which a rank is awaited.
    pub fn awaiting(&self, trace: TraceId) -> impl Iterator<Item = &Wait> {
        self.awaiting[trace].iter().map(|&id| &self.all[id])
    }

    /// The ranks that wait directly for this one.
    pub fn waiters_for(&self, trace: TraceId) -> impl Iterator<Item = TraceId> {
        self.awaiting(trace)
            .flat_map(|wait| &wait.waiters)
            .map(|call| call.trace)
    }

    pub fn is_waiting(&self, trace: TraceId) -> bool {
        !self.holding_up[trace].is_empty()
    }

    pub fn is_awaited(&self, trace: TraceId) -> bool {
        !self.awaiting[trace].is_empty()
    }

    pub fn waits_in(&self, call: CallRef) -> bool {
        self.holding_up(call.trace)
            .any(|wait| wait.waiters.binary_search(&call).is_ok())
    }

    /// Awaited, and waiting for no one.
    pub fn chain_ends(&self) -> impl Iterator<Item = TraceId> + '_ {
        self.awaiting
            .indices()
            .filter(|&trace| !self.is_waiting(trace) && self.is_awaited(trace))
    }

    /// The ranks that wait for any of `traces`, directly or not.
    pub fn blocked_by(&self, traces: &[TraceId]) -> Vec<TraceId> {
        let mut reached: IndexVec<TraceId, bool> = index_vec![false; self.awaiting.len()];
        let mut followed: IndexVec<WaitId, bool> = index_vec![false; self.all.len()];
        let mut queue = traces.to_vec();
        for &trace in traces {
            reached[trace] = true;
        }
        while let Some(trace) = queue.pop() {
            // A collective that everyone is in waits for whatever else holds one of them up.
            let shared = self.holding_up[trace]
                .iter()
                .filter(|&&id| self.all[id].everyone_is_in_it());
            for &id in self.awaiting[trace]
                .iter()
                .chain(shared)
                .filter(|&&id| !replace(&mut followed[id], true))
            {
                let waiters = self.all[id].waiters.iter().map(|call| call.trace);
                queue.extend(waiters.filter(|&waiter| !replace(&mut reached[waiter], true)));
            }
        }
        for &trace in traces {
            reached[trace] = false;
        }
        reached.indices().filter(|&trace| reached[trace]).collect()
    }
}

/// What each rank is doing, from which follows whom a call waits for.
struct RankStates<'a> {
    job: &'a Job,
    alignment: &'a Alignment,
    gone: &'a IndexVec<TraceId, bool>,
    lost: IndexVec<TraceId, Option<CallId>>,
    held: IndexVec<TraceId, Held>,
}

impl<'a> RankStates<'a> {
    fn new(job: &'a Job, alignment: &'a Alignment, gone: &'a IndexVec<TraceId, bool>) -> Self {
        let open = open_calls(job, alignment);
        let lost: IndexVec<TraceId, _> = job
            .trace_ids()
            .map(|trace| lost_call(job, alignment, trace))
            .collect();
        let mut held = IndexVec::new();
        for trace in job.trace_ids() {
            let is_idle = gone[trace]
                || lost[trace].is_some()
                || alignment.stale[trace]
                || job.trace(trace).limits.cut;
            held.push(if is_idle {
                Held::default()
            } else {
                held_by(job, alignment, trace, &open[trace])
            });
        }
        Self {
            job,
            alignment,
            gone,
            lost,
            held,
        }
    }

    /// The wait has no waiters yet.
    fn wait_in(&self, call: CallRef) -> Wait {
        let group = self.alignment.group_of(self.job, call).id;
        let mut wait = Wait {
            group,
            waiters: Vec::new(),
            absent: Vec::new(),
            behind: Vec::new(),
            unseen: Vec::new(),
        };
        if self.job.call(call).is_transfer() {
            self.await_peer(call, &mut wait);
        } else {
            self.await_members(self.job.call(call).seq, &mut wait);
        }
        wait
    }

    fn await_members(&self, seq: u32, wait: &mut Wait) {
        let (job, group) = (self.job, &self.alignment.groups[wait.group]);
        for rank in group.ranks.iter() {
            match self.alignment.presence(job, group, rank, seq) {
                Presence::Issued(call) if self.cannot_run(call) => wait.behind.push(call.trace),
                Presence::Passed(trace) if self.runs_nothing(trace) => wait.behind.push(trace),
                Presence::Issued(_) | Presence::Passed(_) => {}
                Presence::Absent(trace) => wait.absent.push(trace),
                Presence::Unseen => wait.unseen.push(rank),
            }
        }
        // A rank that issued a collective and then left can hold up only one that everyone has
        // issued.
        if !wait.absent.is_empty() {
            wait.behind.retain(|&trace| {
                job.log(trace).is_none()
                    || job.trace(trace).calls().any(|call| call.state.is_pending())
            });
        }
        if group.inferred && wait.awaited().next().is_none() {
            // A log shows nothing of the members that did not time out.
            let is_silent = |trace: &TraceId| {
                job.trace(trace).shows().only_failures && job.trace(trace).last_call().is_none()
            };
            let silent = job
                .trace_ids()
                .filter(is_silent)
                .map(|trace| job.rank(trace));
            wait.unseen = sorted(job.missing_ranks().into_iter().chain(silent));
        }
    }

    fn runs_nothing(&self, trace: TraceId) -> bool {
        self.gone[trace] || self.lost[trace].is_some()
    }

    fn cannot_run(&self, call: CallRef) -> bool {
        let has_earlier_work = self.held[call.trace]
            .front
            .is_some_and(|front| front < call.call);
        self.runs_nothing(call.trace)
            || self.job.has_not_begun(call)
            || has_earlier_work
            || self.froze_after(call)
    }

    /// It issued the call as its last act, and then showed no sign of waiting in it: a stopped
    /// process, say.
    fn froze_after(&self, call: CallRef) -> bool {
        let (trace, view) = (self.job.trace(call), self.job.call(call));
        view.is_last()
            && view.state == State::Issued
            && !view.op().is_creation()
            && trace.log.is_some()
            && trace.snapshot.is_none()
            && trace.ending.is_none()
    }

    fn await_peer(&self, call: CallRef, wait: &mut Wait) {
        let (job, group) = (self.job, &self.alignment.groups[wait.group]);
        let is_unanswered = self.alignment.transfers.unanswered[call.trace].contains(&call.call);
        let peers: Vec<Rank> = match job.call(call).signature().root {
            Some(peer) => group.ranks.get(peer).into_iter().collect(),
            None => group
                .ranks
                .iter()
                .filter(|&rank| rank != job.rank(call))
                .collect(),
        };
        for rank in peers {
            match job
                .trace_of(rank)
                .filter(|&peer| self.alignment.is_current(job, peer) && !group.inferred)
            {
                None => wait.unseen.push(rank),
                Some(peer)
                    if !is_unanswered
                        && ((job.log(peer).is_some() && self.held[peer].front.is_none())
                            || self.holds_other_end(peer, call)) =>
                {
                    wait.behind.push(peer);
                }
                Some(peer) => wait.absent.push(peer),
            }
        }
    }

    fn holds_other_end(&self, peer: TraceId, call: CallRef) -> bool {
        let (job, group) = (self.job, self.alignment.group_of(self.job, call));
        self.held[peer]
            .calls
            .iter()
            .map(|&id| CallRef::new(peer, id))
            .any(|other| {
                let signature = job.call(other).signature();
                signature.op.is_transfer()
                    && signature.op != job.call(call).op()
                    && self.alignment.group_of(job, other).id == group.id
                    && signature
                        .root
                        .is_none_or(|root| group.ranks.get(root) == Some(job.rank(call)))
            })
    }
}
