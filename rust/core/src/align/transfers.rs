//! Pairs sends with receives, by peer and tag, in the order issued.

use std::collections::BTreeMap;

use super::rules::transfer_difference;
use super::{Group, Mismatch, Point};
use crate::model::{Op, Rank, Source, State, known};
use crate::runs::Job;

#[derive(Default)]
pub struct Transfers {
    pub mismatches: Vec<Mismatch>,
    /// For each trace, the transfers whose other end was never issued though its rank's record would show it.
    pub unanswered: Vec<Vec<u32>>,
}

/// Both ends of the messages from one rank to another under one tag.
#[derive(Default)]
struct Channel {
    sends: Vec<(usize, u32)>,
    recvs: Vec<(usize, u32)>,
}

impl Transfers {
    pub fn pair(job: &Job, groups: &[Group]) -> Self {
        let mut transfers = Self { mismatches: Vec::new(), unanswered: vec![Vec::new(); job.traces.len()] };
        for (id, group) in groups.iter().enumerate().filter(|(_, group)| !group.inferred) {
            // Receiver and tag, then the sender; a receive from any source has none.
            let mut inboxes: BTreeMap<(Rank, i64), BTreeMap<Option<Rank>, Channel>> = BTreeMap::new();
            for seat in &group.seats {
                let (trace, own) = (&job.traces[seat.who], job.rank(seat.who));
                for &call in seat.lane.transfers.iter().filter(|&&call| is_numbered(job, seat.who, call)) {
                    let signature = trace.signature(call);
                    let peer = signature.root.and_then(|peer| group.members.get(peer));
                    if signature.op == Op::Recv {
                        inboxes
                            .entry((own, signature.tag))
                            .or_default()
                            .entry(peer)
                            .or_default()
                            .recvs
                            .push((seat.who, call));
                    } else if let Some(peer) = peer {
                        inboxes
                            .entry((peer, signature.tag))
                            .or_default()
                            .entry(Some(own))
                            .or_default()
                            .sends
                            .push((seat.who, call));
                    }
                }
            }
            for ((receiver, _), mut inbox) in inboxes {
                match inbox.remove(&None) {
                    Some(wildcards) => transfers.count(job, group, &inbox, &wildcards.recvs),
                    None => inbox.into_iter().for_each(|(sender, channel)| {
                        transfers.zip(job, id, [sender.unwrap_or(0), receiver], &channel);
                    }),
                }
            }
        }
        transfers.unanswered.iter_mut().for_each(|calls| calls.sort_unstable());
        transfers
    }

    fn zip(&mut self, job: &Job, group: usize, [sender, receiver]: [Rank; 2], channel: &Channel) {
        let seq = |&(who, call): &(usize, u32)| job.traces[who].call(call).seq;
        let mismatch = channel.sends.iter().find_map(|send| {
            let recv = channel.recvs[channel.recvs.binary_search_by_key(&seq(send), seq).ok()?];
            let difference =
                transfer_difference(job.traces[send.0].signature(send.1), job.traces[recv.0].signature(recv.1))?;
            Some(Mismatch {
                group,
                difference,
                sides: vec![vec![Point::at(send.0, send.1)], vec![Point::at(recv.0, recv.1)]],
            })
        });
        self.mismatches.extend(mismatch);
        for (ours, theirs, peer) in
            [(&channel.sends, &channel.recvs, receiver), (&channel.recvs, &channel.sends, sender)]
        {
            let Some(peer) = job.who(peer).map(|who| &job.traces[who]).filter(|peer| !peer.limits.cut) else {
                continue;
            };
            // A wrapped journal may have dropped every call of this channel.
            let Some(answered) = theirs.last().map(seq).or((!peer.limits.lacks_start).then_some(0)) else { continue };
            self.leave_unanswered(job, ours.iter().find(|call| seq(call) > answered));
        }
    }

    /// Where a receive takes any source, only the totals can be compared.
    fn count(&mut self, job: &Job, group: &Group, inbox: &BTreeMap<Option<Rank>, Channel>, wildcards: &[(usize, u32)]) {
        let whole = |who: usize| !job.traces[who].limits.cut && !job.traces[who].limits.lacks_start;
        if group.seats.len() < group.members.len() || !group.seats.iter().all(|seat| whole(seat.who)) {
            return;
        }
        let spare: usize = inbox.values().map(|channel| channel.sends.len().saturating_sub(channel.recvs.len())).sum();
        self.leave_unanswered(job, wildcards.get(spare));
        for channel in inbox.values() {
            self.leave_unanswered(job, channel.recvs.get(channel.sends.len()));
            // Which sender came too late is unknown, but it is one whose last act was to send.
            let last = channel.sends.last().filter(|&&(who, call)| call as usize + 1 == job.traces[who].calls().len());
            let still_there = |&&(who, _): &&(usize, u32)| {
                job.traces[who].ending.as_ref().is_none_or(|e| !matches!(e, crate::model::Ending::Exited { .. }))
            };
            self.leave_unanswered(job, last.filter(still_there).filter(|_| spare > wildcards.len()));
        }
    }

    fn leave_unanswered(&mut self, job: &Job, call: Option<&(usize, u32)>) {
        if let Some(&(who, call)) = call.filter(|&&(who, call)| job.traces[who].call(call).state != State::Done) {
            self.unanswered[who].push(call);
        }
    }
}

/// Only a journal numbers transfers so that both ends agree. Elsewhere they count only while they are pending.
fn is_numbered(job: &Job, who: usize, call: u32) -> bool {
    job.traces[who].source == Source::Journal && known(job.traces[who].call(call).seq).is_some()
}
