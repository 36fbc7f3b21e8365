//! The records of waits, which also show when a call on the host has finished.

use super::Replay;
use crate::model::{Call, EXTERNAL_BACKEND, State, TimeWaited};

impl Replay {
    pub(super) fn waited(&mut self, at: u64, microseconds: u64, call: Option<(u32, u32)>) {
        self.still_there(at);
        self.log.waits.push(TimeWaited {
            position: self.log.events.len() as u32,
            microseconds: microseconds.try_into().unwrap_or(u32::MAX),
        });
        let ended = self.time(at);
        let Some((id, own)) = call.and_then(|(group, seq)| {
            let group = *self.groups.get(&group)?;
            let mut recent = self
                .calls
                .iter_mut_enumerated()
                .rev()
                .take(super::RECENT_CALLS);
            recent.find(|(_, call)| (call.group, call.seq) == (group, seq))
        }) else {
            return;
        };
        let signature = self.defined.signatures.get(own.signature);
        if signature.backend == EXTERNAL_BACKEND {
            own.state = if signature.blocks_host() {
                State::Done
            } else {
                State::Issued
            };
        }
        // On a GPU the wait only orders two streams.
        if let Some(timing) = self
            .trace
            .times
            .get_mut(id)
            .filter(|_| signature.blocks_host())
        {
            timing.finished = ended;
        }
    }

    /// Another library's call is pending until it is seen to return. One that raised is given up by
    /// the next.
    pub(super) fn with_external_state(&mut self, call: Call) -> Call {
        if self.defined.signatures.get(call.signature).backend != EXTERNAL_BACKEND {
            return call;
        }
        let mut recent = self.calls.iter_mut().rev().take(super::RECENT_CALLS);
        if let Some(earlier) = recent
            .find(|earlier| earlier.group == call.group)
            .filter(|own| own.state.is_pending())
        {
            earlier.state = State::Issued;
        }
        Call {
            state: State::Pending,
            ..call
        }
    }
}
