//! Pairs the sends and receives of dumps, whose two ends share no number. A channel delivers in
//! order, so its first unfinished send is for its first unfinished receive.

use std::collections::BTreeMap;

use super::groups::Group;
use super::matching::Mismatch;
use crate::model::{CallRef, Job, Op, Rank, State, transfer_difference};

#[derive(Clone, Copy, Default)]
struct End {
    last_finished: Option<CallRef>,
    first_open: Option<CallRef>,
}

pub fn mismatches(job: &Job, group: &Group) -> Vec<Mismatch> {
    // By sender and receiver.
    let mut channels: BTreeMap<(Rank, Rank), [End; 2]> = BTreeMap::new();
    let dumped = group
        .members
        .iter()
        .filter(|member| job.trace(member.trace).shows().backend_queue);
    for member in dumped {
        for call in member
            .calls
            .transfers
            .iter()
            .map(|&call| CallRef::new(member.trace, call))
        {
            let (view, own) = (job.call(call), job.rank(call));
            let Some(peer) = view.signature().root.and_then(|peer| group.ranks.get(peer)) else {
                continue;
            };
            let end = match view.op() {
                Op::Send => &mut channels.entry((own, peer)).or_default()[0],
                _ => &mut channels.entry((peer, own)).or_default()[1],
            };
            if view.state.is_pending() {
                end.first_open.get_or_insert(call);
            } else if view.state == State::Done {
                *end = End {
                    last_finished: Some(call),
                    first_open: None,
                };
            }
        }
    }
    channels
        .into_values()
        .filter_map(|ends| mismatch(job, group, ends))
        .collect()
}

/// A transfer in a batch stays open until the whole batch ends, so one end may be a message behind.
/// It could then be the other end's last finished one that it is for.
fn mismatch(job: &Job, group: &Group, [sender, receiver]: [End; 2]) -> Option<Mismatch> {
    let (send, receive) = sender.first_open.zip(receiver.first_open)?;
    let differ = |send: CallRef, receive: CallRef| {
        transfer_difference(job.call(send).signature(), job.call(receive).signature())
    };
    let is_batched = |call: CallRef| {
        let is_same_batch = |other: crate::model::CallView| {
            other.id != call.call
                && other.is_transfer()
                && other.backend_seq == job.call(call).backend_seq
                && other.group == job.call(call).group
        };
        job.trace(call)
            .calls()
            .skip(call.call.index().saturating_sub(1))
            .take(3)
            .any(is_same_batch)
    };
    let lags = |open: CallRef, fits: Option<bool>| is_batched(open) && fits == Some(true);
    let send_lags = lags(
        send,
        receiver
            .last_finished
            .map(|earlier| differ(send, earlier).is_none()),
    );
    let receive_lags = lags(
        receive,
        sender
            .last_finished
            .map(|earlier| differ(earlier, receive).is_none()),
    );
    // Where both ends had settled on one size, a new size at one end alone is no lag.
    let was_steady = |end: End| {
        let mut past = job
            .trace(end.last_finished?)
            .calls()
            .filter(|call| call.state == State::Done && call.is_transfer());
        let first = past.next()?.signature().payload();
        Some(past.all(|call| call.signature().payload() == first))
    };
    let may_lag = (send_lags || receive_lags)
        && ![sender, receiver]
            .iter()
            .all(|&end| was_steady(end) == Some(true));
    Some(Mismatch {
        group: group.id,
        difference: differ(send, receive).filter(|_| !may_lag)?,
        sides: vec![vec![send], vec![receive]],
    })
}
