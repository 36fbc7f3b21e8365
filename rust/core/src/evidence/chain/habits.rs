//! What a rank did at a decision, against what it had done there before.

use rustc_hash::FxHashMap;

use super::comparison::{Comparison, Side};
use super::control::Divergence;
use super::execution::{Execution, ROOT, StepId, ids};
use crate::evidence::baseline::Baseline;
use crate::evidence::{AlignedJob, SharedHistory};
use crate::model::{CallRef, EventLog, InTrace, Job, Line, Point, TraceId, sorted};
use crate::syntax::Kind;
use crate::thresholds::{PEERS_OF_A_NEW_WAY, REPEATS_FOR_A_BASELINE};

const MOST_NEW_WAYS_TRIED: usize = 16;

/// How one run of a statement came out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Raised,
    /// For a decision within the statement: whether it made a call.
    Communicated(bool),
    /// The line that came next, if any did.
    Went(Option<u32>),
    Plain,
}

fn way(execution: &Execution, log: &EventLog, step: StepId) -> Way {
    let statement = execution.statement(step);
    match statement.kind {
        _ if execution.steps[step].raised.is_some() => Way::Raised,
        _ if statement.in_line.is_some() => {
            Way::Communicated(execution.calls_within(log, step).next().is_some())
        }
        Kind::Branch | Kind::Unknown => {
            Way::Went(execution.after(step).map(|next| execution.steps[next].line))
        }
        _ => Way::Plain,
    }
}

impl Comparison<'_> {
    pub fn baseline(&self, side: Side, step: StepId) -> Baseline {
        let (execution, log) = (self.executions[side], self.logs[side]);
        let statement = execution.statement(step);
        if statement.kind == Kind::Loop && execution.steps[step].raised.is_none() {
            return in_loop(execution, step);
        }
        let (now, mut earlier) = (
            way(execution, log, step),
            execution.earlier_runs(step).peekable(),
        );
        if earlier.peek().is_none() {
            Baseline::Unknown
        } else if earlier.any(|step| way(execution, log, step) == now) {
            Baseline::Matches
        } else {
            Baseline::Deviates
        }
    }
}

pub fn goes_round(execution: &Execution, header: StepId) -> bool {
    execution.after(header).is_some_and(|next| {
        execution
            .statement(header)
            .body_holds(execution.steps[next].line)
    })
}

/// Every loop ends, so what counts is after how many turns.
fn in_loop(execution: &Execution, header: StepId) -> Baseline {
    let recorded = execution.gap.map_or(ROOT, |gap| gap.next);
    let earlier = execution
        .earlier_runs(header)
        .take_while(|&step| step >= recorded);
    let latest_first: Vec<bool> = earlier.map(|step| goes_round(execution, step)).collect();
    let mut lengths = latest_first.split(|&went_on| !went_on).map(<[bool]>::len);
    let turns_so_far = lengths.next().unwrap_or(0);
    match sorted(lengths)[..] {
        [usual] if goes_round(execution, header) == (turns_so_far < usual) => Baseline::Matches,
        [_] => Baseline::Deviates,
        _ => Baseline::Unknown,
    }
}

/// A decision that a rank made in a new way, and that changed its calls.
pub struct Departure<'a> {
    /// With the time before.
    pub comparison: Comparison<'a>,
    pub divergence: Divergence,
}

impl Departure<'_> {
    pub fn step(&self) -> StepId {
        self.comparison.steps_of(self.divergence.fork)[0]
    }

    pub fn place(&self) -> Line {
        self.comparison.executions[0].place(self.step())
    }
}

/// The latest before a point. It needs no other rank to run the same code.
pub fn departure<'a>(history: &SharedHistory<'a>, point: Point) -> Option<Departure<'a>> {
    let job = history.job;
    // An extra call can take the place of the last one that the ranks seem to agree on, and in a
    // run of equal calls any of them may be the one that is missing.
    let agreed = history.agreed.iter();
    let mut agreed = agreed.map_while(|&agreed| history.call(point, agreed));
    let recent = agreed.next().and_then(|mut later| {
        agreed.find(|&earlier| !is_repeat(job, earlier, std::mem::replace(&mut later, earlier)))
    });
    let span = recent.map_or(0, |call| history.position(call))..history.position(point);
    let execution = job.execution(point)?;
    let mut candidates = new_ways(execution, job.log(point)?);
    candidates.extend(new_lengths(execution));
    candidates.retain(|[now, _]| span.contains(&execution.steps[*now].position));
    candidates.sort_unstable();
    candidates
        .into_iter()
        .rev()
        .take(MOST_NEW_WAYS_TRIED)
        .filter(|&[now, _]| !did_all_the_same(job, point, now))
        .find_map(|steps| {
            let comparison = Comparison::with_own_past(job, point, steps)?;
            let first = comparison.divergences(|_| true).into_iter().next();
            let divergence =
                first.filter(|divergence| comparison.steps_of(divergence.fork) == steps)?;
            Some(Departure {
                comparison,
                divergence,
            })
        })
}

/// Whether other ranks came to the same run of this statement, and all did as this one did. What
/// every rank does is no cause, however new it is.
fn did_all_the_same(job: &AlignedJob, point: Point, step: StepId) -> bool {
    let outcome = |trace: TraceId, place: &Line, count: usize| {
        let (execution, log) = (job.execution(trace)?, job.log(trace)?);
        let mut runs = ids(ROOT + 1..execution.end.next).filter(|&own| execution.is_at(own, place));
        let own = runs.nth(count).filter(|_| execution.gap.is_none())?;
        Some(way(execution, log, own))
    };
    let Some(execution) = job.execution(point) else {
        return false;
    };
    let (own, place, count) = (
        point.trace(),
        execution.place(step),
        execution.earlier_runs(step).count(),
    );
    let mut peers: Vec<TraceId> = job.trace_ids().filter(|&trace| trace != own).collect();
    peers.sort_by_key(|peer| peer.index().abs_diff(own.index()));
    let peers = peers.into_iter().take(PEERS_OF_A_NEW_WAY);
    if execution.statement(step).kind == Kind::Loop {
        // Stages may go round unequally often by design, so it is the change that is compared.
        let run = |execution: &Execution, step| {
            execution
                .earlier_runs(step)
                .filter(|&own| !goes_round(execution, own))
                .count()
        };
        let change =
            |execution: &Execution, step| (run(execution, step), goes_round(execution, step));
        let has_changed_too = |peer| {
            let theirs = job.execution(peer)?;
            let mut changes = new_lengths(theirs)
                .into_iter()
                .filter(|&[now, _]| theirs.is_at(now, &place));
            Some(changes.any(|[now, _]| change(theirs, now) == change(execution, step)))
        };
        let changed: Vec<bool> = peers.filter_map(has_changed_too).collect();
        return !changed.is_empty() && !changed.contains(&false);
    }
    let ways: Vec<Way> = peers
        .filter_map(|peer| outcome(peer, &place, count))
        .collect();
    !ways.is_empty()
        && ways
            .iter()
            .all(|&theirs| Some(theirs) == outcome(own, &place, count))
}

/// Each header at which a loop ended earlier or went on longer than it always had, with the header
/// of the same turn the time before.
fn new_lengths(execution: &Execution) -> Vec<[StepId; 2]> {
    #[derive(Default)]
    struct Seen {
        /// The headers of the last whole run, and how many runs in a row were as long.
        last: Vec<StepId>,
        repeats: usize,
        varies: bool,
        current: Vec<StepId>,
    }
    let mut seen: FxHashMap<(&str, u32), Seen> = FxHashMap::default();
    let mut found = Vec::new();
    let first = execution.gap.map_or(ROOT + 1, |gap| gap.next);
    for step in
        ids(first..execution.end.next).filter(|&step| execution.statement(step).kind == Kind::Loop)
    {
        let seen = seen
            .entry((&execution.activation(step).file, execution.steps[step].line))
            .or_default();
        let (goes_on, turn) = (goes_round(execution, step), seen.current.len());
        let has_ended = !goes_on && !execution.is_running(step, execution.end);
        let was_last = turn + 1 == seen.last.len();
        let is_new = if was_last { goes_on } else { has_ended };
        if is_new && seen.repeats >= REPEATS_FOR_A_BASELINE && !seen.varies {
            found.extend(seen.last.get(turn).map(|&before| [step, before]));
        }
        seen.current.push(step);
        if has_ended {
            seen.varies |= seen.repeats > 0 && !was_last;
            seen.last = std::mem::take(&mut seen.current);
            seen.repeats += 1;
        }
    }
    found
}

fn is_repeat(job: &Job, earlier: CallRef, later: CallRef) -> bool {
    let (a, b) = (job.call(earlier), job.call(later));
    earlier.call + 1 == later.call && a.identity() == b.identity() && a.step == b.step
}

/// Each step that came out as its statement never had, with the run before it.
fn new_ways(execution: &Execution, log: &EventLog) -> Vec<[StepId; 2]> {
    #[derive(Default)]
    struct Seen {
        ways: Vec<Way>,
        runs: usize,
        last: Option<StepId>,
    }
    let mut seen: FxHashMap<(&str, u32), Seen> = FxHashMap::default();
    let mut found = Vec::new();
    for step in ids(ROOT + 1..execution.end.next) {
        let seen = seen
            .entry((&execution.activation(step).file, execution.steps[step].line))
            .or_default();
        let now = way(execution, log, step);
        if !seen.ways.contains(&now) {
            seen.ways.push(now);
            found.extend(
                seen.last
                    .filter(|_| seen.runs >= REPEATS_FOR_A_BASELINE)
                    .map(|before| [step, before]),
            );
        }
        (seen.runs, seen.last) = (seen.runs + 1, Some(step));
    }
    found
}
