//! Learns which of a journal's calls finished, from the Flight Recorder's dumps inside it and from
//! what it says of CUDA graphs.

use std::sync::Arc;

use index_vec::IndexVec;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::{
    Call, CallId, GroupView, LocalGroupId, Op, Role, Signature, SignatureId, Site, SiteId, State,
    Trace, is_blocking_transfer, known,
};
use crate::read::tree::Arena;
use crate::read::{Depth, flight};

/// A host cannot run further ahead of its GPU than this.
const MOST_UNFINISHED_CALLS: usize = 1 << 14;

#[derive(Clone)]
pub enum Shown {
    Dump(Arc<[u8]>),
    /// As in the fact `GraphReplays`.
    Replays {
        finished: FxHashMap<LocalGroupId, u32>,
        unfinished: FxHashSet<(LocalGroupId, u32)>,
    },
}

/// One look at which calls had finished.
#[derive(Clone)]
pub struct Completions {
    pub shown: Shown,
    /// How many calls were issued before it was taken.
    pub calls: usize,
    /// A job that is being torn down lets go of calls that never finished.
    pub in_teardown: bool,
    /// The rank has gone on since, so what was pending then may have finished.
    pub outdated: bool,
}

/// What a journal's calls refer to.
#[derive(Clone, Copy)]
pub struct Tables<'a> {
    pub signatures: &'a IndexVec<SignatureId, Signature>,
    pub sites: &'a IndexVec<SiteId, Site>,
    pub groups: &'a IndexVec<LocalGroupId, GroupView>,
}

/// A group's name, and one of its backends.
type Queue<'a> = (&'a str, &'a str);

/// A journal files the CPU calls of a group with two backends under a name of their own; a dump
/// does not.
fn queue_of<'a>(group: &'a GroupView, signature: &'a Signature) -> Queue<'a> {
    (
        group.name.strip_suffix("/cpu").unwrap_or(&group.name),
        &signature.backend,
    )
}

/// What a dump says of each queue.
#[derive(Default)]
struct Entries<'a> {
    collectives: FxHashMap<(Queue<'a>, u32), (Op, State)>,
    latest_finished: FxHashMap<Queue<'a>, u32>,
    pending_transfers: FxHashMap<(Queue<'a>, Op, Option<u32>), Vec<State>>,
}

impl<'a> Entries<'a> {
    fn of(dump: &'a Trace) -> Self {
        let mut entries = Self::default();
        for call in dump.calls() {
            let signature = call.signature();
            let queue = queue_of(&dump.groups[call.group], signature);
            if signature.op.is_transfer() {
                let pending = entries
                    .pending_transfers
                    .entry((queue, signature.op, signature.root))
                    .or_default();
                pending.extend(call.state.is_pending().then_some(call.state));
                continue;
            }
            entries
                .collectives
                .insert((queue, call.seq), (signature.op, call.state));
            if call.state == State::Done {
                entries.latest_finished.insert(queue, call.seq);
            }
        }
        entries
    }

    /// Whether the entry with a call's number is plainly of another call. Backends build some ops
    /// out of others.
    fn contradict(&self, queue: Queue<'a>, call: &Call, op: Op) -> bool {
        let is_basic = |op| matches!(op, Op::AllReduce | Op::Broadcast);
        let entry = self.collectives.get(&(queue, call.backend_seq));
        entry.is_some_and(|&(theirs, _)| is_basic(op) && theirs != op && theirs != Op::Other)
    }
}

impl Completions {
    /// Sets the states of the calls that it covers. Returns whether the rank is known to be past
    /// the last of `calls`.
    pub fn apply(&self, calls: &mut [Call], tables: Tables) -> bool {
        let has_retired = self.shown.apply(&mut calls[..self.calls], tables);
        if self.outdated {
            calls
                .iter_mut()
                .filter(|call| call.state.is_pending())
                .for_each(|call| call.state = State::Issued);
        }
        has_retired && self.calls == calls.len() && !self.in_teardown
    }

    /// The calls that had not finished at that time. `calls` have no states yet.
    pub fn unfinished(&self, calls: &[Call], tables: Tables) -> Vec<CallId> {
        let first = self.calls.saturating_sub(MOST_UNFINISHED_CALLS);
        let mut latest = calls[first..self.calls].to_vec();
        self.shown.apply(&mut latest, tables);
        let pending = (first..)
            .zip(latest)
            .filter(|(_, call)| call.state.is_pending());
        pending.map(|(index, _)| CallId::new(index)).collect()
    }
}

impl Shown {
    /// Returns whether the backend had let go of the last call.
    fn apply(&self, calls: &mut [Call], tables: Tables) -> bool {
        match self {
            Self::Dump(bytes) => apply_dump(bytes, calls, tables),
            Self::Replays {
                finished,
                unfinished,
            } => {
                let replayed = calls.iter_mut().filter(|call| is_replayed(call, tables));
                for call in replayed {
                    if unfinished.contains(&(call.group, call.seq)) {
                        call.state = State::Pending;
                    } else if finished.get(&call.group) >= Some(&call.seq) {
                        call.state = State::Done;
                    }
                }
                false
            }
        }
    }
}

fn apply_dump(bytes: &[u8], calls: &mut [Call], tables: Tables) -> bool {
    let Ok(Some(dump)) = flight::parse(bytes, &mut Arena::default(), Depth::Verdict) else {
        return false;
    };
    let mut entries = Entries::of(&dump);
    set_states(&mut entries, calls, tables);
    finish_replayed_calls(calls, tables);
    // One call can make several entries, so the dump must hold on to none.
    calls.last().is_some_and(|call| {
        let queue = queue_of(
            &tables.groups[call.group],
            &tables.signatures[call.signature],
        );
        entries.collectives.contains_key(&(queue, call.backend_seq))
            && !dump.calls().any(|entry| entry.state.is_pending())
    })
}

/// Whether a transfer whose entry is no longer pending has finished. gloo lets go of one that
/// failed too, and nccl2 lets go of those in a batch at once.
fn entry_lasts_as_long_as_transfer(signature: &Signature, site: &Site) -> bool {
    let is_batched = || {
        site.stack
            .iter()
            .any(|frame| frame.is(Role::BatchOfTransfers))
    };
    signature.backend == "nccl" || (signature.backend == "nccl2" && !is_batched())
}

fn set_states<'a>(entries: &mut Entries<'a>, calls: &mut [Call], tables: Tables<'a>) {
    let Tables {
        signatures,
        sites,
        groups,
    } = tables;
    // A dump does not tell a group from an earlier one of the same name.
    let latest: FxHashMap<&str, LocalGroupId> = groups
        .iter_enumerated()
        .map(|(id, group)| (group.name.as_str(), id))
        .collect();
    let is_current = |call: &Call| latest[groups[call.group].name.as_str()] == call.group;
    let parts = |call: &Call| {
        let signature = &signatures[call.signature];
        (queue_of(&groups[call.group], signature), signature)
    };
    let misnumbered: FxHashSet<Queue> = calls
        .iter()
        .filter(|call| call.state != State::Rejected && is_current(call))
        .filter(|call| entries.contradict(parts(call).0, call, parts(call).1.op))
        .map(|call| parts(call).0)
        .collect();
    let last = calls.len().saturating_sub(1);
    let is_by_main_thread = |call: &Call| !sites[call.site].is_in_started_thread();
    let last_of_main_thread = calls.iter().rposition(is_by_main_thread).unwrap_or(0);
    for (index, call) in calls.iter_mut().enumerate().rev() {
        let (queue, signature) = parts(call);
        // gloo may keep the entry of a transfer that has returned.
        let has_returned = index < last_of_main_thread
            && is_by_main_thread(call)
            && signature.blocks_host()
            && is_blocking_transfer(&sites[call.site].stack);
        if call.state != State::Issued || !is_current(call) || has_returned {
            continue;
        }
        if let Some(pending) =
            entries
                .pending_transfers
                .get_mut(&(queue, signature.op, signature.root))
        {
            // The very last call may be blocked before the backend took note of it.
            let finished =
                index < last && entry_lasts_as_long_as_transfer(signature, &sites[call.site]);
            call.state =
                pending
                    .pop()
                    .unwrap_or(if finished { State::Done } else { State::Issued });
        } else if let Some(seq) = known(call.backend_seq).filter(|_| !misnumbered.contains(&queue))
        {
            let done = entries
                .latest_finished
                .get(&queue)
                .is_some_and(|&latest| seq <= latest);
            let by_order = if done { State::Done } else { State::Issued };
            call.state = entries
                .collectives
                .get(&(queue, seq))
                .map_or(by_order, |&(_, state)| state);
        }
    }
}

/// It is a collective that the backend gave no number, and whose state is not known yet.
fn is_replayed(call: &Call, tables: Tables) -> bool {
    let signature = &tables.signatures[call.signature];
    call.state == State::Issued
        && known(call.backend_seq).is_none()
        && signature.is_queued()
        && !signature.op.is_transfer()
}

/// A CUDA graph's calls have no entries. A group runs its calls in order, so they finished if a
/// later one did.
fn finish_replayed_calls(calls: &mut [Call], tables: Tables) {
    let mut went_on = FxHashSet::default();
    for call in calls.iter_mut().rev() {
        let signature = &tables.signatures[call.signature];
        if call.state == State::Done && signature.is_queued() && !signature.op.is_transfer() {
            went_on.insert(call.group);
        } else if went_on.contains(&call.group) && is_replayed(call, tables) {
            call.state = State::Done;
        }
    }
}
