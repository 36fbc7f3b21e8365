//! Pairs sends with receives, by peer and tag, in the order issued.

use std::collections::BTreeMap;

use index_vec::{IndexVec, index_vec};

use super::groups::Group;
use super::matching::Mismatch;
use super::unnumbered;
use crate::model::{
    CallId, CallRef, Ending, Job, Op, Rank, State, TraceId, known, transfer_difference,
};

pub struct Transfers {
    pub mismatches: Vec<Mismatch>,
    /// The transfers whose other end was never issued, though that rank's record would show it.
    pub unanswered: IndexVec<TraceId, Vec<CallId>>,
}

/// Both ends of the messages from one rank to another under one tag.
#[derive(Default)]
struct Channel {
    sends: Vec<CallRef>,
    receives: Vec<CallRef>,
}

/// The messages to one rank under one tag.
#[derive(Default)]
struct Inbox {
    by_sender: BTreeMap<Rank, Channel>,
    receives_from_any: Vec<CallRef>,
}

/// Keyed by receiver and tag.
fn inboxes(job: &Job, group: &Group) -> BTreeMap<(Rank, i64), Inbox> {
    let mut inboxes: BTreeMap<(Rank, i64), Inbox> = BTreeMap::new();
    // Elsewhere the two ends are numbered differently, and a transfer counts only while it is
    // pending.
    for member in group
        .members
        .iter()
        .filter(|member| job.trace(member.trace).shows().whole_life)
    {
        let own = job.rank(member.trace);
        let calls = member
            .calls
            .transfers
            .iter()
            .map(|&call| CallRef::new(member.trace, call));
        for call in calls.filter(|&call| known(job.call(call).seq).is_some()) {
            let signature = job.call(call).signature();
            match (
                signature.op,
                signature.root.and_then(|peer| group.ranks.get(peer)),
            ) {
                (Op::Recv, None) => inboxes
                    .entry((own, signature.tag))
                    .or_default()
                    .receives_from_any
                    .push(call),
                (Op::Recv, Some(peer)) => {
                    inboxes
                        .entry((own, signature.tag))
                        .or_default()
                        .by_sender
                        .entry(peer)
                        .or_default()
                        .receives
                        .push(call);
                }
                (_, Some(peer)) => {
                    inboxes
                        .entry((peer, signature.tag))
                        .or_default()
                        .by_sender
                        .entry(own)
                        .or_default()
                        .sends
                        .push(call);
                }
                (_, None) => {}
            }
        }
    }
    inboxes
}

impl Transfers {
    pub fn pair(job: &Job, groups: &[Group]) -> Self {
        let mut transfers = Self {
            mismatches: Vec::new(),
            unanswered: index_vec![Vec::new(); job.traces.len()],
        };
        for group in groups.iter().filter(|group| !group.inferred) {
            transfers
                .mismatches
                .extend(unnumbered::mismatches(job, group));
            for ((receiver, _), inbox) in inboxes(job, group) {
                if !inbox.receives_from_any.is_empty() {
                    transfers.compare_totals(job, group, &inbox);
                    continue;
                }
                for (&sender, channel) in &inbox.by_sender {
                    transfers
                        .mismatches
                        .extend(first_mismatch(job, group, channel));
                    transfers.note_unanswered(job, &channel.sends, &channel.receives, receiver);
                    transfers.note_unanswered(job, &channel.receives, &channel.sends, sender);
                }
            }
        }
        transfers
            .unanswered
            .iter_mut()
            .for_each(|calls| calls.sort_unstable());
        transfers
    }

    fn note_unanswered(&mut self, job: &Job, calls: &[CallRef], answers: &[CallRef], peer: Rank) {
        let Some(peer) = job
            .trace_of(peer)
            .map(|peer| job.trace(peer))
            .filter(|peer| !peer.limits.cut)
        else {
            return;
        };
        let answered = match answers.last() {
            Some(&answer) => job.call(answer).seq,
            // A wrapped journal may have dropped every call of this channel.
            None if peer.limits.lacks_start => return,
            None => 0,
        };
        self.leave_unanswered(
            job,
            calls.iter().find(|&&call| job.call(call).seq > answered),
        );
    }

    /// Where a receive takes any source, only the totals can be compared.
    fn compare_totals(&mut self, job: &Job, group: &Group, inbox: &Inbox) {
        let mut limits = group
            .members
            .iter()
            .map(|member| job.trace(member.trace).limits);
        if group.members.len() < group.ranks.len()
            || limits.any(|limits| limits.cut || limits.lacks_start)
        {
            return;
        }
        let channels = inbox.by_sender.values();
        let spare: usize = channels
            .clone()
            .map(|channel| channel.sends.len().saturating_sub(channel.receives.len()))
            .sum();
        self.leave_unanswered(job, inbox.receives_from_any.get(spare));
        for channel in channels {
            self.leave_unanswered(job, channel.receives.get(channel.sends.len()));
            // Which sender came too late is unknown, but it is one whose last act was to send.
            if spare > inbox.receives_from_any.len() {
                self.leave_unanswered(
                    job,
                    channel.sends.last().filter(|&&send| is_still_in(job, send)),
                );
            }
        }
    }

    fn leave_unanswered(&mut self, job: &Job, call: Option<&CallRef>) {
        if let Some(&call) = call.filter(|&&call| job.call(call).state != State::Done) {
            self.unanswered[call.trace].push(call.call);
        }
    }
}

fn is_still_in(job: &Job, call: CallRef) -> bool {
    job.call(call).is_last() && !matches!(job.trace(call).ending, Some(Ending::Exited { .. }))
}

fn first_mismatch(job: &Job, group: &Group, channel: &Channel) -> Option<Mismatch> {
    channel.sends.iter().find_map(|&send| {
        let index = channel
            .receives
            .binary_search_by_key(&job.call(send).seq, |&call| job.call(call).seq)
            .ok()?;
        let receive = channel.receives[index];
        let difference =
            transfer_difference(job.call(send).signature(), job.call(receive).signature())?;
        Some(Mismatch {
            group: group.id,
            difference,
            sides: vec![vec![send], vec![receive]],
        })
    })
}
