//! Finds the first collective of a group on which its members disagree.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;

use super::groups::{Group, Member};
use crate::model::{
    CallRef, CallView, Difference, GroupId, Job, Op, Purpose, Signature, State, difference,
};

/// Past this many sides every rank differs, and which is like which no longer matters.
const MOST_SIDES_COMPARED: usize = 64;
const MOST_UNEQUAL_SPLITS: usize = 4096;

#[derive(Clone, Debug)]
pub struct Mismatch {
    pub group: GroupId,
    pub difference: Difference,
    /// Ranks that made the same call, the largest set first. For splits: each sender, then its
    /// receiver.
    pub sides: Vec<Vec<CallRef>>,
}

impl Mismatch {
    pub fn first(&self) -> CallRef {
        self.sides[0][0]
    }

    pub fn calls(&self) -> impl Iterator<Item = CallRef> {
        self.sides.iter().flatten().copied()
    }
}

fn compare(a: CallView, b: CallView) -> Option<Difference> {
    let purposes = a.site().purpose.as_ref().zip(b.site().purpose.as_ref());
    let other_purpose = purposes.filter(|(a, b)| a != b).map(|(a, _)| match a {
        Purpose::Named { .. } => Difference::Op,
        _ => Difference::Purpose,
    });
    difference(a.signature(), b.signature())
        .into_iter()
        .chain(other_purpose)
        .min()
}

pub fn first_mismatch(job: &Job, group: &Group) -> Option<Mismatch> {
    let unequal = first_unequal(job, &group.distinct_members());
    let splits = first_unequal_splits(job, group, unequal.unwrap_or(u32::MAX));
    splits.or_else(|| Some(sides_at(job, group, unequal?)))
}

/// Walks the members' calls together. Each pair of interned calls is compared once, however often
/// it recurs.
fn first_unequal(job: &Job, members: &[&Member]) -> Option<u32> {
    if members.len() < 2 {
        return None;
    }
    let mut remaining: Vec<_> = members
        .iter()
        .map(|member| member.collectives(job).peekable())
        .collect();
    let mut agreed = FxHashSet::default();
    let mut last_agreed = vec![None; members.len()];
    loop {
        let seq = remaining
            .iter_mut()
            .filter_map(|calls| calls.peek().map(|call| call.seq))
            .min()?;
        let mut reference = None;
        for (member, calls) in remaining.iter_mut().enumerate() {
            let Some(call) = calls.next_if(|call| call.seq == seq) else {
                continue;
            };
            let (first_member, first) = *reference.get_or_insert((member, call));
            let pair = (
                first_member,
                first.signature,
                first.site,
                call.signature,
                call.site,
            );
            if member == first_member
                || last_agreed[member] == Some(pair)
                || agreed.contains(&(member, pair))
            {
                last_agreed[member] = Some(pair);
                continue;
            }
            match compare(first, call) {
                None => drop(agreed.insert((member, pair))),
                // Different ops cannot both finish, so it is the numbering that differs.
                Some(Difference::Op) if call.state == State::Done && first.state == State::Done => {
                    return None;
                }
                Some(_) => return Some(seq),
            }
        }
    }
}

fn sides_at(job: &Job, group: &Group, seq: u32) -> Mismatch {
    let mut sides: Vec<Vec<CallRef>> = Vec::new();
    let mut worst = Difference::Splits;
    'calls: for call in group
        .members
        .iter()
        .filter_map(|member| member.find(job, seq))
    {
        for side in sides.iter_mut().take(MOST_SIDES_COMPARED) {
            let Some(found) = compare(job.call(side[0]), job.call(call)) else {
                side.push(call);
                continue 'calls;
            };
            worst = worst.min(found);
        }
        sides.push(vec![call]);
    }
    sides.sort_by_key(|side| Reverse(side.len()));
    Mismatch {
        group: group.id,
        difference: worst,
        sides,
    }
}

/// What each rank sends to a peer must be what that peer expects from it.
fn first_unequal_splits(job: &Job, group: &Group, before: u32) -> Option<Mismatch> {
    let longest = group
        .members
        .iter()
        .max_by_key(|member| member.calls.collectives.len())?;
    let has_splits = job
        .trace(longest.trace)
        .stream
        .signatures
        .iter()
        .any(|signature| !signature.send_splits.is_empty());
    if group.inferred || !has_splits {
        return None;
    }
    let exchanges = longest
        .collectives(job)
        .filter(|call| call.op() == Op::AllToAll);
    exchanges
        .take_while(|call| call.seq < before)
        .find_map(|call| unequal_splits(job, group, call.seq))
}

/// One member's side of an all-to-all.
struct Exchange<'a> {
    call: CallRef,
    group_rank: usize,
    signature: &'a Signature,
}

fn exchange<'a>(job: &'a Job, group: &Group, member: &Member, seq: u32) -> Option<Exchange<'a>> {
    let call = member.find(job, seq)?;
    let (group_rank, signature) = (
        group.ranks.position(job.rank(call))? as usize,
        job.call(call).signature(),
    );
    let is_complete = signature.send_splits.len() == group.ranks.len()
        && signature.recv_splits.len() == group.ranks.len();
    is_complete.then_some(Exchange {
        call,
        group_rank,
        signature,
    })
}

fn unequal_splits(job: &Job, group: &Group, seq: u32) -> Option<Mismatch> {
    let exchanges: Vec<Exchange> = group
        .members
        .iter()
        .filter_map(|member| exchange(job, group, member, seq))
        .collect();
    let sides: Vec<Vec<CallRef>> = exchanges
        .iter()
        .flat_map(|sender| exchanges.iter().map(move |receiver| (sender, receiver)))
        .filter(|(sender, receiver)| {
            sender.signature.send_splits[receiver.group_rank]
                != receiver.signature.recv_splits[sender.group_rank]
        })
        .take(MOST_UNEQUAL_SPLITS)
        .flat_map(|(sender, receiver)| [vec![sender.call], vec![receiver.call]])
        .collect();
    (!sides.is_empty()).then_some(Mismatch {
        group: group.id,
        difference: Difference::Splits,
        sides,
    })
}
