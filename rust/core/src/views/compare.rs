//! Compares what two runs communicate in a step. Times, hosts, line numbers and the number of steps do not count.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::timeline::{fold, group_role, line_up};
use crate::diagnose::Case;
use crate::model::*;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Change {
    /// `set-up`, `step` or `end`.
    pub phase: &'static str,
    /// `added`, `removed`, `reordered` or `resized`.
    pub change: &'static str,
    pub before: Option<Seen>,
    pub after: Option<Seen>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Seen {
    pub call: String,
    pub place: Option<Line>,
}

#[derive(Serialize)]
pub struct RankedChange {
    #[serde(flatten)]
    pub change: Change,
    pub ranks: Vec<Rank>,
}

/// A call, with ids that mean the same in both runs: one for its kind, one for its kind and sizes.
#[derive(Clone, Copy)]
struct Item {
    kind: u32,
    exact: u32,
    call: u32,
}

/// One rank's communication, with each distinct kind of step once.
#[derive(Default)]
struct Profile {
    set_up: Vec<Item>,
    steps: Vec<Vec<Item>>,
    end: Vec<Item>,
}

fn profile(case: &Case, who: usize, ids: &mut Interner<String>) -> Profile {
    let trace = case.trace(who);
    let mut known = FxHashMap::default();
    let mut item = |call: u32| {
        let Call { group, signature, site, .. } = *trace.call(call);
        let (kind, exact) = *known.entry((group, signature, site)).or_insert_with(|| {
            let (signature, role) = (trace.signature(call), group_role(case.alignment.group_of(&case.job, who, call)));
            let kind = format!(
                "{:?} {role} {:?} {} {}",
                signature.op,
                signature.root,
                signature.reduce_op,
                trace.site(call).purpose
            );
            // The sizes of pickled objects and of routed tokens follow the data, not the program.
            let objects = trace.site(call).stack.iter().any(|frame| frame.function.contains("_object"));
            let sizes = if objects || signature.op == Op::AllToAll { &[] } else { signature.payload() };
            let exact = format!("{kind} {sizes:?}");
            (ids.id(kind), ids.id(exact))
        });
        Item { kind, exact, call }
    };
    let calls = (0..trace.calls().len() as u32).filter(|&call| !trace.signature(call).op.is_creation());
    let items: Vec<Item> = calls.map(&mut item).collect();
    let step = |item: &Item| trace.call(item.call).step;
    let mut profile = Profile::default();
    let counted =
        trace.story.as_ref().map_or(items.iter().any(|item| step(item) != UNKNOWN), |story| story.optimizer_steps > 0);
    if counted {
        let mut steps: Vec<Vec<Item>> = items.chunk_by(|a, b| step(a) == step(b)).map(<[Item]>::to_vec).collect();
        if let Some(story) = &trace.story {
            profile.end = steps.pop_if(|last| step(&last[0]) == story.optimizer_steps).unwrap_or_default();
            // DDP rebuilds its buckets in the second step.
            let warming = steps.iter().take_while(|items| step(&items[0]) < 2).count();
            profile.set_up = steps.drain(..warming).flatten().collect();
        }
        profile.steps = steps;
    } else {
        // With no steps to go by, a step is whatever repeats.
        let kinds: Vec<(u32, u32)> = items.iter().map(|item| (item.kind, trace.call(item.call).site)).collect();
        let mut start = 0;
        for (piece, times) in fold(&kinds) {
            let stretch = &items[start..start + piece.len() * times];
            match times {
                1 => profile.set_up.extend(stretch),
                _ => profile.steps.extend(stretch.chunks(piece.len()).map(<[Item]>::to_vec)),
            }
            start += stretch.len();
        }
    }
    let mut seen = FxHashSet::default();
    profile
        .steps
        .retain(|step| seen.len() < 256 && seen.insert(step.iter().map(|item| item.exact).collect::<Vec<_>>()));
    profile
}

type Pair = (Option<Item>, Option<Item>);

/// What turns one sequence into the other.
fn edits(before: &[Item], after: &[Item]) -> Vec<(&'static str, Pair)> {
    let exact = |items: &[Item]| items.iter().map(|item| item.exact).collect::<Vec<_>>();
    let pairs =
        line_up(&exact(before), &exact(after)).into_iter().map(|(a, b)| (a.map(|i| before[i]), b.map(|i| after[i])));
    let unequal: Vec<Pair> = pairs.filter(|(a, b)| a.map(|item| item.exact) != b.map(|item| item.exact)).collect();
    let mut removed: Vec<Item> = unequal.iter().filter_map(|pair| pair.0).collect();
    let mut added: Vec<Item> = unequal.iter().filter_map(|pair| pair.1).collect();
    let mut found = Vec::new();
    type Identity = fn(&Item) -> u32;
    let matchers: [(&str, Identity); 2] = [("reordered", |item| item.exact), ("resized", |item| item.kind)];
    for (name, id) in matchers {
        removed.retain(|old| {
            let twin = added.iter().position(|new| id(new) == id(old)).map(|index| added.remove(index));
            found.extend(twin.map(|new| (name, (Some(*old), Some(new)))));
            twin.is_none()
        });
    }
    found.extend(removed.into_iter().map(|old| ("removed", (Some(old), None))));
    found.extend(added.into_iter().map(|new| ("added", (None, Some(new)))));
    found
}

fn differences(before: &Profile, after: &Profile) -> Vec<(&'static str, &'static str, Pair)> {
    let mut found = Vec::new();
    let mut note = |phase, edits: Vec<(&'static str, Pair)>| {
        found.extend(edits.into_iter().map(|(change, pair)| (phase, change, pair)))
    };
    let nearest = |step: &[Item], others: &[Vec<Item>], forwards: bool| {
        let against = |other: &[Item]| if forwards { edits(other, step) } else { edits(step, other) };
        others.iter().map(|other| against(other)).min_by_key(Vec::len).unwrap_or_else(|| against(&[]))
    };
    // A run too short to leave its set-up has no steps to compare.
    if before.steps.is_empty() == after.steps.is_empty() || before.set_up.is_empty() || after.set_up.is_empty() {
        after.steps.iter().for_each(|step| note("step", nearest(step, &before.steps, true)));
        before.steps.iter().for_each(|step| note("step", nearest(step, &after.steps, false)));
    }
    // What follows the last step, or falls into the set-up, depends on where the run happened to stop.
    let routine: FxHashSet<u32> = before.steps.iter().chain(&after.steps).flatten().map(|item| item.exact).collect();
    let rare = |items: &[Item]| items.iter().copied().filter(|item| !routine.contains(&item.exact)).collect::<Vec<_>>();
    note("set-up", edits(&rare(&before.set_up), &rare(&after.set_up)));
    note("end", edits(&rare(&before.end), &rare(&after.end)));
    found
}

/// Compares the ranks that both runs have.
pub fn compare(before: &Case, after: &Case) -> Vec<RankedChange> {
    let mut ids = Interner::default();
    let mut changes: BTreeMap<Change, Vec<Rank>> = BTreeMap::new();
    for new in after.job.everyone() {
        let rank = after.job.rank(new);
        let Some(old) = before.job.who(rank) else { continue };
        let seen = |case: &Case, who: usize, item: Item| Seen {
            call: case.call_text(who, item.call) + &group_role(case.alignment.group_of(&case.job, who, item.call)),
            place: case
                .trace(who)
                .site(item.call)
                .user_frame()
                .map(|frame| Line { file: frame.file.clone(), line: frame.line }),
        };
        for (phase, change, (a, b)) in differences(&profile(before, old, &mut ids), &profile(after, new, &mut ids)) {
            let change = Change {
                phase,
                change,
                before: a.map(|item| seen(before, old, item)),
                after: b.map(|item| seen(after, new, item)),
            };
            changes.entry(change).or_default().push(rank);
        }
    }
    let mut changes: Vec<RankedChange> =
        changes.into_iter().map(|(change, ranks)| RankedChange { change, ranks: sorted(ranks) }).collect();
    changes.sort_by_key(|ranked| ranked.change.phase != "step");
    changes
}
