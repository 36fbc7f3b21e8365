//! Ranks made their groups in different orders, or with different members.

use std::collections::{BTreeMap, BTreeSet};

use super::{AccountedFor, Kind, Symptom};
use crate::align::Wait;
use crate::evidence::{AlignedJob, SharedHistory, largest_first};
use crate::model::{CallRef, GroupView, Members, Op, TraceId, traces};

/// The calls that made a group of one name. Those of a side asked for the same members. Largest
/// side first.
pub struct DisputedGroup {
    pub sides: Vec<Vec<CallRef>>,
}

/// A group's name and generation.
type Name<'a> = (&'a str, u32);

/// torch numbers groups as they are made, so a name means the same on every rank only if all make
/// the same ones. Jobs get away with less, so this is a fault only where a rank is held up by such
/// a group, or has used one that lacks a member.
pub fn find<'a>(job: &'a AlignedJob, accounted_for: &AccountedFor) -> Option<Symptom<'a>> {
    let is_harmful = |wait: &&Wait| {
        !accounted_for[wait.first().trace]
            && job.log(wait.first()).is_some()
            && job.came_to_harm(wait.first())
    };
    let disputes = job
        .waits
        .all
        .iter()
        .filter(is_harmful)
        .flat_map(|wait| disputes_behind(job, wait))
        .chain(disputed_splits(job));
    let earliest = disputes
        .min_by_key(|dispute| dispute.sides.iter().flatten().map(|call| call.call).min())?;
    let calls = earliest.sides.concat();
    Some(Symptom::new(
        Kind::DisputedGroup(earliest),
        SharedHistory::new(job, &calls),
        traces(calls),
    ))
}

/// The disputes that can be why `wait` never ends.
fn disputes_behind(job: &AlignedJob, wait: &Wait) -> Vec<DisputedGroup> {
    let (call, group) = (job.call(wait.first()), job.group_of(wait.first()));
    if call.seq > 1 {
        return Vec::new();
    }
    let own_name = (&*group.name, group.generation);
    // A member that counted differently made the group under another name, and may have got through
    // it.
    let mut names = BTreeSet::from([own_name]);
    for &absent in &wait.absent {
        let alike = groups_made(job, absent).filter(|(_, view)| view.members == group.ranks);
        let its_names: Vec<Name> = alike.map(|(_, view)| name_of(view)).collect();
        names.extend(its_names.last().filter(|_| !its_names.contains(&own_name)));
    }
    let mut disputes = Vec::new();
    for name in names {
        let sides = made_as(job, name);
        let mut dissenters = sides
            .iter()
            .filter(|(members, _)| ***members != group.ranks)
            .flat_map(|(_, calls)| calls);
        let is_stuck_making_it = call.op() == Op::NewGroup && name == own_name;
        if sides.len() > 1
            && (is_stuck_making_it || dissenters.any(|call| group.ranks.contains(job.rank(call))))
        {
            disputes.push(DisputedGroup {
                sides: largest_first(sides.into_values()),
            });
        }
    }
    disputes
}

/// A split puts together the ranks that asked for the same members, and waits for no others. So a
/// group that lacks a member does not hang: it reduces over fewer ranks.
fn disputed_splits(job: &AlignedJob) -> Vec<DisputedGroup> {
    let mut splits: BTreeMap<(Name, u32), BTreeMap<&Members, Vec<CallRef>>> = BTreeMap::new();
    for id in job.trace_ids().filter(|&id| job.log(id).is_some()) {
        let trace = job.trace(id);
        for (made, split) in trace.calls().zip(trace.calls().skip(1)) {
            if made.op() == Op::NewGroup && split.op() == Op::Split {
                let sides = splits
                    .entry((name_of(&trace.groups[split.group]), split.seq))
                    .or_default();
                let side = sides.entry(&trace.groups[made.group].members).or_default();
                side.push(CallRef::new(id, made.id));
            }
        }
    }
    let is_used = |made: &CallRef| {
        let group = job.call(*made).group;
        let mut calls = job.trace(made).calls();
        calls.any(|call| call.group == group && !call.op().is_creation())
    };
    let lacks_a_member = |sides: &BTreeMap<&Members, Vec<CallRef>>| {
        sides.iter().any(|(members, own)| {
            let others = sides.iter().filter(|(other, _)| *other != members);
            let mut dissenters = others.flat_map(|(_, calls)| calls);
            dissenters.any(|call| members.contains(job.rank(call))) && own.iter().any(is_used)
        })
    };
    let disputed = splits.into_values().filter(lacks_a_member);
    let dispute = |sides: BTreeMap<_, _>| DisputedGroup {
        sides: largest_first(sides.into_values()),
    };
    disputed.map(dispute).collect()
}

/// The calls that made a group of this name, by the members that each asked for.
fn made_as<'a>(job: &'a AlignedJob, name: Name) -> BTreeMap<&'a Members, Vec<CallRef>> {
    let mut sides: BTreeMap<&Members, Vec<CallRef>> = BTreeMap::new();
    for trace in job.trace_ids() {
        if let Some((call, view)) = groups_made(job, trace).find(|(_, view)| name_of(view) == name)
        {
            sides.entry(&view.members).or_default().push(call);
        }
    }
    sides
}

fn groups_made(job: &AlignedJob, id: TraceId) -> impl Iterator<Item = (CallRef, &GroupView)> {
    let trace = job.trace(id);
    trace
        .calls()
        .filter(|call| call.op() == Op::NewGroup)
        .map(move |call| (CallRef::new(id, call.id), &trace.groups[call.group]))
}

fn name_of(view: &GroupView) -> Name<'_> {
    (&view.name, view.generation)
}
