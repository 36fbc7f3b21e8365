//! Gives each call its `seq`: its place among its group's collectives, or in a transfer's channel.

use rustc_hash::FxHashMap;

use super::EncodedSignature;
use crate::model::{Op, UNKNOWN};

/// A job that gives each message a tag of its own must not grow the table for ever.
const MOST_CHANNELS: usize = 1 << 18;

/// A direction, a peer and a tag.
type Channel = (Op, (Option<u32>, i64));

#[derive(Default)]
enum Latest {
    #[default]
    Uncounted,
    Collective,
    Transfer(Channel),
}

#[derive(Default)]
pub struct Numbering {
    /// For each group, its count of collectives and its latest call.
    groups: Vec<(u32, Latest)>,
    transfers: FxHashMap<(u32, Channel), u32>,
}

impl Numbering {
    /// Returns the group's id.
    pub fn add_group(&mut self, issued: u32) -> u32 {
        self.groups.push((issued, Latest::Uncounted));
        self.groups.len() as u32 - 1
    }

    pub fn next(&mut self, group: u32, signature: &EncodedSignature) -> u32 {
        let Some((collectives, latest)) = self.groups.get_mut(group as usize) else {
            return UNKNOWN;
        };
        let channel = (signature.op, signature.peer_and_tag);
        let count = if signature.op.is_creation() {
            return 0;
        } else if !signature.op.is_transfer() {
            *latest = Latest::Collective;
            collectives
        } else if self.transfers.len() < MOST_CHANNELS
            || self.transfers.contains_key(&(group, channel))
        {
            *latest = Latest::Transfer(channel);
            self.transfers.entry((group, channel)).or_default()
        } else {
            *latest = Latest::Uncounted;
            return UNKNOWN;
        };
        *count = count.saturating_add(1);
        *count
    }

    /// Takes back the group's latest call.
    pub fn undo(&mut self, group: u32) {
        let Some((collectives, latest)) = self.groups.get_mut(group as usize) else {
            return;
        };
        match std::mem::take(latest) {
            Latest::Collective => *collectives -= 1,
            Latest::Transfer(channel) => *self.transfers.entry((group, channel)).or_insert(1) -= 1,
            Latest::Uncounted => {}
        }
    }

    /// Each group's id, and its count of collectives.
    pub fn collectives(&self) -> Vec<(u32, u32)> {
        (0..)
            .zip(self.groups.iter().map(|&(count, _)| count))
            .collect()
    }
}
