//! Learns which of a journal's calls finished, from a Flight Recorder dump inside it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::model::{Call, GroupView, Signature, State, Trace, known};
use crate::read::tree::Arena;
use crate::read::{Depth, flight};

#[derive(Clone)]
pub struct Flight {
    pub bytes: Arc<[u8]>,
    /// How many calls were issued before it was taken.
    pub calls: usize,
    /// A job that is being torn down lets go of calls that never finished.
    pub in_teardown: bool,
    /// The rank has gone on since, so what was pending then may have finished.
    pub outdated: bool,
}

impl Flight {
    /// Sets the states of the calls that it covers. Returns whether the rank is known to be past the last of `calls`.
    pub fn apply(&self, calls: &mut [Call], signatures: &[Signature], groups: &[GroupView]) -> bool {
        let Ok(Some(dump)) = flight::parse(&self.bytes, &mut Arena::default(), Depth::Verdict) else { return false };
        set_states(&dump, &mut calls[..self.calls], signatures, groups);
        if self.outdated {
            calls.iter_mut().filter(|call| call.state.is_pending()).for_each(|call| call.state = State::Issued);
        }
        let last = calls.last().filter(|_| self.calls == calls.len() && !self.in_teardown);
        last.is_some_and(|call| {
            has_retired(&dump, call, &signatures[call.signature as usize], &groups[call.group as usize])
        })
    }
}

/// Whether the dump has the call, and holds on to neither it nor any other: one call can make several entries.
fn has_retired(dump: &Trace, call: &Call, signature: &Signature, group: &GroupView) -> bool {
    let is_it = |entry: &Call| {
        let theirs = dump.stream.signature(entry);
        (&dump.groups[entry.group as usize].name, &theirs.backend) == (&group.name, &signature.backend)
            && !theirs.op.is_transfer()
            && Some(entry.seq) == known(call.backend_seq)
    };
    dump.calls().iter().any(is_it) && !dump.calls().iter().any(|entry| entry.state.is_pending())
}

fn set_states(dump: &Trace, calls: &mut [Call], signatures: &[Signature], groups: &[GroupView]) {
    let mut states = FxHashMap::default();
    let mut finished: FxHashMap<_, u32> = FxHashMap::default();
    let mut pending_transfers: FxHashMap<_, Vec<State>> = FxHashMap::default();
    for call in dump.calls() {
        let signature = dump.stream.signature(call);
        let group = (dump.groups[call.group as usize].name.as_str(), signature.backend.as_str());
        if signature.op.is_transfer() {
            let pending = pending_transfers.entry((group, signature.op, signature.root)).or_default();
            pending.extend(call.state.is_pending().then_some(call.state));
        } else if call.state == State::Done {
            finished.insert(group, call.seq);
        } else {
            states.insert((group, call.seq), call.state);
        }
    }
    // A dump does not tell a group from an earlier one of the same name.
    let latest: FxHashMap<&str, u32> = groups.iter().map(|group| group.name.as_str()).zip(0..).collect();
    let last = calls.len().saturating_sub(1);
    for (index, call) in calls.iter_mut().enumerate().rev().filter(|(_, call)| call.state == State::Issued) {
        let (signature, view) = (&signatures[call.signature as usize], &groups[call.group as usize]);
        let group = (view.name.as_str(), signature.backend.as_str());
        if latest[group.0] != call.group {
            continue;
        }
        if let Some(pending) = pending_transfers.get_mut(&(group, signature.op, signature.root)) {
            // The very last call may be blocked before the backend took note of it.
            let finished = signature.backend == "nccl" && index < last;
            call.state = pending.pop().unwrap_or(if finished { State::Done } else { State::Issued });
        } else if let Some(seq) = known(call.backend_seq) {
            let done = finished.get(&group).is_some_and(|&latest| seq <= latest);
            call.state = states.get(&(group, seq)).copied().unwrap_or(if done { State::Done } else { State::Issued });
        }
    }
}
