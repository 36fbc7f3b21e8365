//! Signatures, sites and graphs that are encoded once, and written many times.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::encode;
use super::wire::{self, Site};
use crate::model::{Op, Signature};

/// The bytes of a definition, and the slot that they were last given.
pub(super) struct Encoded {
    pub bytes: Vec<u8>,
    /// The number of the table of slots, and the slot. No table has the number 0.
    slot: AtomicU64,
}

impl Encoded {
    fn new(value: &impl serde::Serialize) -> Self {
        Self {
            bytes: encode(value),
            slot: 0.into(),
        }
    }

    pub fn slot_in(&self, table: u32) -> Option<u32> {
        let both = self.slot.load(Relaxed);
        (both >> 32 == u64::from(table)).then_some(both as u32)
    }

    pub fn remember(&self, table: u32, slot: u32) {
        self.slot
            .store(u64::from(table) << 32 | u64::from(slot), Relaxed);
    }
}

impl PartialEq for Encoded {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

/// A signature in the journal's encoding.
pub struct EncodedSignature {
    pub(super) encoded: Encoded,
    /// The kind of call.
    pub op: Op,
    pub(super) peer_and_tag: (Option<u32>, i64),
}

impl From<&Signature> for EncodedSignature {
    fn from(signature: &Signature) -> Self {
        Self {
            encoded: Encoded::new(&wire::Signature::from(signature)),
            op: signature.op,
            peer_and_tag: (signature.root, signature.tag),
        }
    }
}

/// A site in the journal's encoding.
#[derive(PartialEq)]
pub struct EncodedSite(pub(super) Encoded);

impl From<&Site<'_>> for EncodedSite {
    fn from(site: &Site) -> Self {
        Self(Encoded::new(site))
    }
}

/// A backward graph in the journal's encoding.
#[derive(PartialEq)]
pub struct EncodedGraph(pub(super) Encoded);

impl EncodedGraph {
    /// `nodes` has the count of each type of node. `replicated` says that DDP replicates some
    /// parameter.
    pub fn new(
        mut parameters: Vec<String>,
        mut nodes: Vec<(String, u32)>,
        replicated: bool,
    ) -> Self {
        parameters.sort_unstable();
        nodes.sort_unstable();
        Self(Encoded::new(&wire::Graph {
            parameters,
            nodes,
            replicated,
        }))
    }
}
