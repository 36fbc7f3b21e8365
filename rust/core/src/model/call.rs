//! One rank's calls, in program order.

use std::ops::Deref;

use index_vec::IndexVec;
use serde::{Deserialize, Serialize};

use super::{CallId, LocalGroupId, Op, Signature, SignatureId, Site, SiteId};

/// What is known of a call's completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum State {
    /// Issued; nothing more is known.
    #[default]
    Issued,
    Done,
    Pending,
    /// Pending, but later calls of this rank finished, so it holds nothing up.
    Overtaken,
    /// Refused before it reached the backend: it has no place in its group's order.
    Rejected,
}

impl State {
    pub fn is_pending(self) -> bool {
        matches!(self, State::Pending | State::Overtaken)
    }
}

/// Stands for an unknown number in a [`Call`], of which there can be millions.
pub const UNKNOWN: u32 = u32::MAX;

pub fn known(number: u32) -> Option<u32> {
    (number != UNKNOWN).then_some(number)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Call {
    pub group: LocalGroupId,
    pub signature: SignatureId,
    pub site: SiteId,
    /// Position in the group from 1, or for a transfer in its channel (peer, direction and tag).
    pub seq: u32,
    pub backend_seq: u32,
    pub step: u32,
    pub state: State,
}

impl Call {
    /// Equal for two calls of one rank that ask for the same thing from the same place.
    pub fn identity(&self) -> (LocalGroupId, SignatureId, SiteId) {
        (self.group, self.signature, self.site)
    }
}

/// A rank's calls. It holds no rank, group name or time, so ranks that behave alike share one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stream {
    pub calls: IndexVec<CallId, Call>,
    pub signatures: IndexVec<SignatureId, Signature>,
    pub sites: IndexVec<SiteId, Site>,
}

/// A call, with the means to look up its signature and its site.
#[derive(Clone, Copy)]
pub struct CallView<'a> {
    pub id: CallId,
    call: &'a Call,
    stream: &'a Stream,
}

impl<'a> CallView<'a> {
    pub fn new(stream: &'a Stream, id: CallId) -> Self {
        Self {
            id,
            call: &stream.calls[id],
            stream,
        }
    }

    pub fn signature(self) -> &'a Signature {
        &self.stream.signatures[self.call.signature]
    }

    pub fn site(self) -> &'a Site {
        &self.stream.sites[self.call.site]
    }

    pub fn op(self) -> Op {
        self.signature().op
    }

    pub fn is_transfer(self) -> bool {
        self.op().is_transfer()
    }

    /// A CUDA graph issued it, and that replay did not finish. The call itself may have.
    pub fn is_in_unfinished_graph(self) -> bool {
        let is_numbered = known(self.backend_seq).is_some() || self.is_transfer();
        self.state == State::Pending && self.signature().exact && !is_numbered
    }

    pub fn is_last(self) -> bool {
        self.id == self.stream.calls.last_idx()
    }
}

impl Deref for CallView<'_> {
    type Target = Call;

    fn deref(&self) -> &Call {
        self.call
    }
}
