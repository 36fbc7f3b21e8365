//! Compares what two runs communicate in a step. Times, hosts, line numbers and the number of steps
//! do not count.

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::sequences::{fold, line_up};
use super::{AlignedJob, GroupRole, Outcome};
use crate::model::{CallRef, Interner, Op, Purpose, Role, Tensor, TraceId, UNKNOWN, ValueId};

/// DDP rebuilds its buckets in the second step, so the first two belong to the set-up.
const WARM_UP_STEPS: u32 = 2;
const MOST_KINDS_OF_STEP: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Phase {
    Step,
    End,
    SetUp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Edit {
    Added,
    Removed,
    Reordered,
    Resized,
}

/// One rank's call in the earlier run, the later run, or both.
pub struct Change {
    pub phase: Phase,
    pub edit: Edit,
    pub before: Option<CallRef>,
    pub after: Option<CallRef>,
}

/// What makes two calls the same in different runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Description<'a> {
    op: Op,
    group: GroupRole<'a>,
    root: Option<u32>,
    reduce_op: &'a str,
    purpose: Option<&'a Purpose>,
    sizes: &'a [Tensor],
}

/// A call, with numbers that mean the same in both runs.
#[derive(Clone, Copy)]
struct Item {
    call: CallRef,
    without_sizes: ValueId,
    exact: ValueId,
}

/// One rank's communication, with each distinct kind of step once.
#[derive(Default)]
struct Schedule {
    set_up: Vec<Item>,
    steps: Vec<Vec<Item>>,
    end: Vec<Item>,
}

type Numbers<'a> = Interner<ValueId, Description<'a>>;

/// Compares the ranks that both runs have.
pub fn between(before: &AlignedJob, after: &AlignedJob) -> Vec<Change> {
    let (mut numbers, mut changes) = (Numbers::default(), Vec::new());
    for new in after.trace_ids() {
        let Some(old) = before.trace_of(after.rank(new)) else {
            continue;
        };
        changes.extend(compare(
            &schedule(before, old, &mut numbers),
            &schedule(after, new, &mut numbers),
        ));
    }
    changes
}

/// For each rank, the first call that the two runs made differently. A run that only has fewer
/// steps does not part from the other.
pub fn divergences(before: &AlignedJob, after: &AlignedJob) -> Vec<[CallRef; 2]> {
    let mut numbers = Numbers::default();
    let divergence = |new: TraceId| {
        let runs = [(before, before.trace_of(after.rank(new))?), (after, new)];
        if runs
            .iter()
            .any(|(job, trace)| job.trace(trace).limits.lacks_start)
        {
            return None;
        }
        let calls = runs.map(|(job, trace)| items(job, trace, &mut numbers));
        let index = calls[0]
            .iter()
            .zip(&calls[1])
            .position(|(old, new)| old.exact != new.exact)?;
        let rests = calls.each_ref().map(|items| exact(&items[index..]));
        let is_only_shorter = |run: usize| {
            runs[run].0.outcome(runs[run].1) == Outcome::Finished
                && rests[1 - run].ends_with(&rests[run])
                && rests[1 - run].len() > rests[run].len() + 1
        };
        (!is_only_shorter(0) && !is_only_shorter(1)).then(|| calls.map(|items| items[index].call))
    };
    after.trace_ids().filter_map(divergence).collect()
}

/// The ranks that are known not to have reached the end of their program.
pub fn cut_short(job: &AlignedJob) -> Vec<TraceId> {
    let is_known = |trace: TraceId| job.log(trace).is_some() || job.is_hung(trace);
    job.trace_ids()
        .filter(|&trace| job.outcome(trace) != Outcome::Finished && is_known(trace))
        .collect()
}

/// Both runs finished, or the same ranks were cut short after equally many calls.
pub fn end_alike(before: &AlignedJob, after: &AlignedJob) -> bool {
    let ends = |job: &AlignedJob| -> Vec<_> {
        cut_short(job)
            .into_iter()
            .map(|trace| (job.rank(trace), job.trace(trace).calls().len()))
            .collect()
    };
    ends(before) == ends(after)
}

fn describe(job: &AlignedJob, call: CallRef) -> Description<'_> {
    let (signature, site) = (job.call(call).signature(), job.call(call).site());
    // The sizes of pickled objects and of routed tokens follow the data, not the program.
    let follows_data = signature.op == Op::AllToAll
        || site
            .stack
            .iter()
            .any(|frame| frame.is(Role::ObjectCollective));
    Description {
        op: signature.op,
        group: GroupRole::of(job.group_of(call)),
        root: signature.root,
        reduce_op: &signature.reduce_op,
        purpose: site.purpose.as_ref(),
        sizes: if follows_data {
            &[]
        } else {
            signature.payload()
        },
    }
}

fn items<'a>(job: &'a AlignedJob, trace: TraceId, numbers: &mut Numbers<'a>) -> Vec<Item> {
    let mut known = FxHashMap::default();
    let mut items = Vec::new();
    for view in job
        .trace(trace)
        .calls()
        .filter(|call| !call.op().is_creation())
    {
        let call = CallRef::new(trace, view.id);
        let (without_sizes, exact) = *known.entry(view.identity()).or_insert_with(|| {
            let description = describe(job, call);
            (
                numbers.id(Description {
                    sizes: &[],
                    ..description
                }),
                numbers.id(description),
            )
        });
        items.push(Item {
            call,
            without_sizes,
            exact,
        });
    }
    items
}

fn schedule<'a>(job: &'a AlignedJob, trace: TraceId, numbers: &mut Numbers<'a>) -> Schedule {
    let items = items(job, trace, numbers);
    let has_steps = job.log(trace).map_or_else(
        || items.iter().any(|item| job.call(item.call).step != UNKNOWN),
        |log| log.optimizer_steps > 0,
    );
    let mut schedule = if has_steps {
        by_steps(job, trace, &items)
    } else {
        by_repeats(job, &items)
    };
    let mut seen = FxHashSet::default();
    schedule
        .steps
        .retain(|step| seen.len() < MOST_KINDS_OF_STEP && seen.insert(exact(step)));
    schedule
}

fn by_steps(job: &AlignedJob, trace: TraceId, items: &[Item]) -> Schedule {
    let step = |item: &Item| job.call(item.call).step;
    let mut steps: Vec<Vec<Item>> = items
        .chunk_by(|a, b| step(a) == step(b))
        .map(<[Item]>::to_vec)
        .collect();
    let Some(log) = job.log(trace) else {
        return Schedule {
            steps,
            ..Schedule::default()
        };
    };
    let end = steps
        .pop_if(|last| step(&last[0]) == log.optimizer_steps)
        .unwrap_or_default();
    let warming = steps
        .iter()
        .take_while(|items| step(&items[0]) < WARM_UP_STEPS)
        .count();
    Schedule {
        set_up: steps.drain(..warming).flatten().collect(),
        steps,
        end,
    }
}

/// With no steps to go by, a step is whatever repeats.
fn by_repeats(job: &AlignedJob, items: &[Item]) -> Schedule {
    let kinds: Vec<_> = items
        .iter()
        .map(|item| (item.without_sizes, job.call(item.call).site))
        .collect();
    let (mut schedule, mut start) = (Schedule::default(), 0);
    for (piece, times) in fold(&kinds) {
        let stretch = &items[start..start + piece.len() * times];
        match times {
            1 => schedule.set_up.extend(stretch),
            _ => schedule
                .steps
                .extend(stretch.chunks(piece.len()).map(<[Item]>::to_vec)),
        }
        start += stretch.len();
    }
    schedule
}

fn exact(items: &[Item]) -> Vec<u32> {
    items.iter().map(|item| item.exact.raw()).collect()
}

fn compare(before: &Schedule, after: &Schedule) -> Vec<Change> {
    let mut changes = Vec::new();
    // A run too short to leave its set-up has no steps to compare.
    if before.steps.is_empty() == after.steps.is_empty()
        || before.set_up.is_empty()
        || after.set_up.is_empty()
    {
        for new in &after.steps {
            changes.extend(fewest(&before.steps, |old| edits(Phase::Step, old, new)));
        }
        for old in &before.steps {
            changes.extend(fewest(&after.steps, |new| edits(Phase::Step, old, new)));
        }
    }
    // What follows the last step, or falls into the set-up, depends on where the run happened to
    // stop.
    let routine: FxHashSet<ValueId> = before
        .steps
        .iter()
        .chain(&after.steps)
        .flatten()
        .map(|item| item.exact)
        .collect();
    let rare = |items: &[Item]| -> Vec<Item> {
        items
            .iter()
            .copied()
            .filter(|item| !routine.contains(&item.exact))
            .collect()
    };
    changes.extend(edits(
        Phase::SetUp,
        &rare(&before.set_up),
        &rare(&after.set_up),
    ));
    changes.extend(edits(Phase::End, &rare(&before.end), &rare(&after.end)));
    changes
}

/// The changes against the most similar of some steps.
fn fewest(steps: &[Vec<Item>], against: impl Fn(&[Item]) -> Vec<Change>) -> Vec<Change> {
    steps
        .iter()
        .map(|step| against(step))
        .min_by_key(Vec::len)
        .unwrap_or_else(|| against(&[]))
}

/// What turns one sequence into the other.
fn edits(phase: Phase, before: &[Item], after: &[Item]) -> Vec<Change> {
    let (mut removed, mut added) = (Vec::new(), Vec::new());
    for (old, new) in line_up(&exact(before), &exact(after)) {
        let (old, new) = (
            old.map(|index| before[index]),
            new.map(|index| after[index]),
        );
        if old.map(|item| item.exact) != new.map(|item| item.exact) {
            removed.extend(old);
            added.extend(new);
        }
    }
    let change = |edit, old: Option<Item>, new: Option<Item>| Change {
        phase,
        edit,
        before: old.map(|item| item.call),
        after: new.map(|item| item.call),
    };
    let mut changes = Vec::new();
    for edit in [Edit::Reordered, Edit::Resized] {
        let number = |item: &Item| {
            if edit == Edit::Reordered {
                item.exact
            } else {
                item.without_sizes
            }
        };
        removed.retain(|old| {
            let twin = added
                .iter()
                .position(|new| number(new) == number(old))
                .map(|index| added.remove(index));
            changes.extend(twin.map(|new| change(edit, Some(*old), Some(new))));
            twin.is_none()
        });
    }
    changes.extend(
        removed
            .into_iter()
            .map(|old| change(Edit::Removed, Some(old), None)),
    );
    changes.extend(
        added
            .into_iter()
            .map(|new| change(Edit::Added, None, Some(new))),
    );
    changes
}
