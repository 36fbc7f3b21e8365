//! What each rank is doing, where the files hold its stack or its last error and no record of its
//! calls. Two stacks also show which branches only one of them is inside, and which values differ.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use super::chain::{Action, Held, Link, LinkKind, Way};
use super::{AlignedJob, Outcome};
use crate::model::{
    Frame, Movement, Op, Text, TraceId, Value, Watch, is_in_backward, is_in_torch, is_loading_data,
    waits_for_ranks,
};
use crate::syntax::source_lines;
use crate::thresholds::LONGEST_DELIBERATE_SLEEP_SECONDS;

const MOST_VALUES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankState {
    /// It waits for other ranks, or did until it gave up. `Op::Other` is a call that has no name.
    Waits(Op),
    /// Unfinished work on its GPU holds it up, which may be a collective.
    WaitsForDevice,
    /// It spins at one line, as a rank does that waits for a collective on its GPU.
    MayWait,
    /// It stands still, and not in a collective.
    BlockedOutsideCollective,
    Working,
    Unknown,
}

impl AlignedJob {
    pub fn rank_state(&self, id: TraceId) -> RankState {
        let (trace, stack) = (self.trace(id), self.stack(id));
        let in_call = waits_for_ranks(stack);
        if self.outcome(id) == Outcome::LostPeers {
            let timed_out_in = trace.calls().next().map(crate::model::CallView::op);
            return RankState::Waits(timed_out_in.or(in_call).unwrap_or(Op::Other));
        }
        match (&trace.watch, in_call) {
            _ if trace.ending.is_some() || stack.is_empty() => RankState::Unknown,
            (_, None) if self.waits_for_device(id) && !is_in_backward(stack) => {
                RankState::WaitsForDevice
            }
            (Some(watch), _) => self.as_watched(stack, watch),
            (None, Some(op)) => RankState::Waits(op),
            (None, None) if is_loading_data(stack) => RankState::BlockedOutsideCollective,
            (None, None) => RankState::MayWait,
        }
    }

    fn as_watched(&self, stack: &[Frame], watch: &Watch) -> RankState {
        let code = Some(&stack[0])
            .filter(|frame| frame.user)
            .and_then(|frame| self.code_at(frame));
        let sleeps_on = code.and_then(seconds_of_sleep).is_some_and(|seconds| {
            (watch.seconds..=LONGEST_DELIBERATE_SLEEP_SECONDS).contains(&seconds)
        });
        let computes = watch.is_busy && !watch.uses_nccl;
        // Only torch's own objects have a `wait` with no Python frame.
        let waits_for_work = code.is_some_and(|code| code.contains(".wait()"));
        match watch.movement {
            _ if watch.is_frozen => RankState::BlockedOutsideCollective,
            Movement::Moving => RankState::Working,
            Movement::Circling => RankState::BlockedOutsideCollective,
            Movement::Still => match waits_for_ranks(stack) {
                Some(op) => RankState::Waits(op),
                None if waits_for_work || (is_in_torch(stack) && !computes) => {
                    RankState::Waits(Op::Other)
                }
                None if watch.uses_nccl && watch.is_running && !is_loading_data(stack) => {
                    RankState::MayWait
                }
                None if sleeps_on || (computes && !stack[0].user) => RankState::Working,
                None => RankState::BlockedOutsideCollective,
            },
        }
    }

    fn code_at(&self, frame: &Frame) -> Option<&str> {
        source_lines(self.source_text(&frame.file)?).nth((frame.line as usize).checked_sub(1)?)
    }

    /// Whether `tracediff attach` saw it get no further for as long as it watched.
    pub fn was_seen_still(&self, id: TraceId) -> bool {
        self.trace(id).watch.as_ref().is_some_and(|watch| {
            self.rank_state(id) != RankState::Working
                && self
                    .log(id)
                    .is_none_or(|log| log.last_progress < watch.began)
        })
    }
}

/// A sleep that outlasts the watch may end just after it.
fn seconds_of_sleep(code: &str) -> Option<f64> {
    static SLEEP: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\bsleep\(([0-9.]+)\)").expect("the pattern is valid"));
    SLEEP.captures(code)?[1].parse().ok()
}

fn user_frames(job: &AlignedJob, trace: TraceId) -> impl Iterator<Item = (usize, &Frame)> {
    job.stack(trace)
        .iter()
        .enumerate()
        .rev()
        .filter(|(_, frame)| frame.user)
}

/// The branches and loops that only one side is inside, in the function in which their stacks part.
pub fn branches_apart(job: &AlignedJob, sides: [&[TraceId]; 2]) -> Vec<Link> {
    let mut pairs = user_frames(job, sides[0][0]).zip(user_frames(job, sides[1][0]));
    let parted = pairs.find(|((_, a), (_, b))| a != b);
    let Some(((_, a), (_, b))) =
        parted.filter(|((_, a), (_, b))| a.file == b.file && a.function == b.function)
    else {
        return Vec::new();
    };
    let syntax = job.syntax(&a.file);
    let around = |frame: &Frame| {
        let own = syntax.statement(frame.line);
        let guards = std::iter::successors(own.and_then(|own| own.guard), |&line| {
            syntax.statement(line)?.guard.filter(|&outer| outer < line)
        });
        let loops = own
            .iter()
            .flat_map(|own| own.loops.iter().rev().map(|&line| (line, LinkKind::Loop)));
        guards
            .map(|line| (line, LinkKind::Branch))
            .chain(loops)
            .collect::<Vec<_>>()
    };
    let (frames, blocks) = ([a, b], [around(a), around(b)]);
    let link = |&(line, kind): &(u32, LinkKind)| {
        let statement = syntax.statement(line)?;
        let action = |side: usize| match statement.holds(frames[side].line) {
            true if kind == LinkKind::Branch
                && frames.iter().all(|frame| statement.holds(frame.line)) =>
            {
                Action::Found(statement.body_holds(frames[side].line))
            }
            is_inside => Action::StoodInside(is_inside),
        };
        let ways = [0, 1].map(|side| Way::new(sides[side].to_vec(), action(side)));
        let is_same = statement.holds(a.line) == statement.holds(b.line)
            && (kind == LinkKind::Loop
                || statement.body_holds(a.line) == statement.body_holds(b.line));
        (!is_same).then(|| Link {
            ways: ways.into(),
            ..Link::new(a.place().with_number(line), kind)
        })
    };
    let mut links: Vec<Link> = blocks.iter().flatten().filter_map(link).collect();
    links.dedup_by_key(|link| link.at.line);
    links
}

/// The depth and the name of its function, and its own name.
type Variable<'a> = (usize, &'a Text, &'a Text);

/// The counters and flags that split some ranks in two, in the functions that all are in. If `odd`
/// is not empty, they are those that set it apart.
pub fn values_apart(job: &AlignedJob, traces: &[TraceId], odd: &[TraceId]) -> Vec<Held> {
    let mut held: BTreeMap<Variable, Vec<(Value, TraceId)>> = BTreeMap::new();
    for &trace in traces {
        let Some(watch) = &job.trace(trace).watch else {
            return Vec::new();
        };
        for (depth, (index, frame)) in user_frames(job, trace).enumerate() {
            for (name, value) in watch.values.get(index).into_iter().flatten() {
                held.entry((depth, &frame.function, name))
                    .or_default()
                    .push((*value, trace));
            }
        }
    }
    let split = |((_, _, name), all): (Variable, Vec<(Value, TraceId)>)| {
        let is_rank = all
            .iter()
            .all(|&(value, trace)| value == Value::Int(job.rank(trace).into()));
        let is_plain = all
            .iter()
            .all(|(value, _)| matches!(value, Value::Int(_) | Value::Bool(_) | Value::None));
        let first = all
            .iter()
            .find(|(_, trace)| odd.contains(trace))
            .unwrap_or(&all[0])
            .0;
        let (ours, theirs): (Vec<_>, Vec<_>) =
            all.iter().copied().partition(|&(value, _)| value == first);
        let is_two_sided =
            theirs.iter().all(|&(value, _)| value == theirs[0].0) && !theirs.is_empty();
        let sides = [ours, theirs].map(|side| Held {
            name: name.clone(),
            value: side.first().map_or(Value::Unknown, |&(value, _)| value),
            traces: side.iter().map(|&(_, trace)| trace).collect(),
        });
        let fits = odd.is_empty() || sides[0].traces == odd;
        (all.len() == traces.len() && is_plain && !is_rank && is_two_sided && fits).then_some(sides)
    };
    held.into_iter()
        .rev()
        .filter_map(split)
        .take(MOST_VALUES)
        .flatten()
        .collect()
}
