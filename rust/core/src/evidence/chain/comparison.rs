//! Pairs the steps of two executions that are at the same place in the program: the same statement,
//! in the same turn of each loop, called from steps that are paired too. What is left over belongs
//! to a split.

use std::cmp::Ordering;
use std::ops::Range;

use index_vec::{IndexVec, index_vec};

use super::execution::{Execution, Moment, ROOT, StepId, ids};
use crate::evidence::{AlignedJob, SharedHistory};
use crate::model::{CallRef, EventLog, InTrace, Point};
use crate::syntax::Kind;

/// How many functions one side may call before the two are looked for again.
const MOST_CALLEES_SKIPPED: usize = 16;
const MOST_ANCHORS: usize = 50_000;

/// An index into a pair. The first side is the one under suspicion.
pub type Side = usize;
pub const SIDES: [Side; 2] = [0, 1];
pub type Pair = [StepId; 2];

index_vec::define_index_type! {
    pub struct SplitId = u32;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match {
    /// The other side's record has nothing to say about it.
    Unknown,
    Paired(StepId),
    Apart(SplitId),
}

/// A step that both sides ran, and what each then ran alone.
pub struct Split {
    pub at: Pair,
    pub alone: [Range<StepId>; 2],
    /// The step called different functions. Otherwise it led to different statements.
    pub is_within_step: bool,
    pub met_again: bool,
}

pub struct Comparison<'a> {
    pub job: &'a AlignedJob,
    pub points: [Point; 2],
    pub executions: [&'a Execution; 2],
    pub logs: [&'a EventLog; 2],
    pub matches: [IndexVec<StepId, Match>; 2],
    pub splits: IndexVec<SplitId, Split>,
    /// The last moment at which the sides were known to be at one place.
    pub since: [Moment; 2],
    pub until: [Moment; 2],
}

const START: Moment = Moment {
    position: 0,
    running: ROOT,
    next: StepId::from_usize_unchecked(1),
};

impl<'a> Comparison<'a> {
    /// Compares two ranks up to their points. Each agreed call that they made from one place is an
    /// anchor, from which the pairing starts afresh.
    pub fn between(history: &SharedHistory<'a>, points: [Point; 2]) -> Option<Self> {
        let job = history.job;
        let mut comparison = Self::empty(job, points)?;
        let agreed = history.agreed.iter().take(MOST_ANCHORS).rev();
        let calls = agreed.filter_map(|&agreed| {
            Some([
                history.call(points[0], agreed)?,
                history.call(points[1], agreed)?,
            ])
        });
        let mut anchors: Vec<_> = calls.filter_map(|calls| comparison.anchor(calls)).collect();
        let end = SIDES.map(|side| comparison.moment(side));
        anchors.retain(|anchor| {
            SIDES
                .iter()
                .all(|&side| anchor[side].position < end[side].position)
        });
        anchors.push(end);
        let gaps = comparison.executions.map(|execution| execution.gap);
        if SIDES
            .iter()
            .all(|&side| gaps[side].is_some() || !job.trace(points[side]).limits.lacks_start)
        {
            let before_gap =
                |side: Side| gaps[side].filter(|gap| gap.position < anchors[0][side].position);
            comparison.pair_from(
                [START; 2],
                SIDES.map(|side| before_gap(side).unwrap_or(anchors[0][side])),
            );
        }
        comparison.pair_along(&anchors);
        Some(comparison)
    }

    /// Compares what a rank did from a step on with what it did after an earlier run of that step.
    pub fn with_own_past(job: &'a AlignedJob, point: Point, steps: Pair) -> Option<Self> {
        let mut comparison = Self::empty(job, [point; 2])?;
        let (execution, log) = (comparison.executions[0], comparison.logs[0]);
        let starts = steps.map(|step| execution.at_start_of(step));
        let call_before = |start: Moment| {
            let count = log
                .call_positions
                .raw
                .partition_point(|&position| (position as usize) < start.position);
            Some(CallRef::new(point.trace(), count.checked_sub(1)?.into()))
        };
        let earlier = call_before(starts[0])
            .zip(call_before(starts[1]))
            .filter(|(now, then)| now != then);
        let earlier = earlier.and_then(|calls| comparison.anchor(calls.into()));
        let turns = comparison.separate_turns(steps);
        let is_in_turn = |anchor: &[Moment; 2]| {
            turns.is_none_or(|turns| {
                SIDES
                    .iter()
                    .all(|&side| turns[side].position < anchor[side].position)
            })
        };
        let anchors: Vec<_> = turns
            .into_iter()
            .chain(earlier.filter(is_in_turn))
            .chain([starts, [comparison.moment(0), starts[0]]])
            .collect();
        comparison.pair_along(&anchors);
        Some(comparison)
    }

    /// Where the turns began of the outermost loop that two steps are in different turns of.
    fn separate_turns(&self, steps: Pair) -> Option<[Moment; 2]> {
        let execution = self.executions[0];
        let turns = steps.map(|step| {
            let around = execution.outward(step).flat_map(|step| {
                std::iter::successors(execution.turn_of(step), |&turn| execution.turn_of(turn))
            });
            around.collect::<Vec<_>>()
        });
        let (&now, &then) = turns[0]
            .iter()
            .rev()
            .zip(turns[1].iter().rev())
            .find(|(now, then)| now != then)?;
        self.is_same_statement([now, then])
            .then(|| [now, then].map(|turn| execution.at_start_of(turn)))
    }

    fn empty(job: &'a AlignedJob, points: [Point; 2]) -> Option<Self> {
        let executions = [job.execution(points[0])?, job.execution(points[1])?];
        Some(Self {
            job,
            points,
            executions,
            logs: [job.log(points[0])?, job.log(points[1])?],
            matches: executions.map(|execution| index_vec![Match::Unknown; execution.steps.len()]),
            splits: IndexVec::new(),
            since: [START; 2],
            until: [START; 2],
        })
    }

    pub fn is_with_own_past(&self) -> bool {
        self.points[0].trace() == self.points[1].trace()
    }

    pub fn moment(&self, side: Side) -> Moment {
        let execution = self.executions[side];
        self.points[side].call().map_or(execution.end, |call| {
            execution.at_call(self.logs[side], call.call)
        })
    }

    fn anchor(&self, calls: [CallRef; 2]) -> Option<[Moment; 2]> {
        let [ours, theirs] = calls.map(|call| self.job.call(call).site());
        let moments =
            SIDES.map(|side| self.executions[side].at_call(self.logs[side], calls[side].call));
        let steps = moments.map(|moment| moment.running);
        let by_traced_thread = calls.iter().all(|&call| !self.job.is_by_other_thread(call));
        (steps[0] != ROOT
            && self.is_same_statement(steps)
            && ours.has_same_user_frames(theirs)
            && by_traced_thread)
            .then_some(moments)
    }

    fn is_same_statement(&self, [ours, theirs]: Pair) -> bool {
        self.executions[1].is_at(theirs, &self.executions[0].place(ours))
    }

    /// The pair that a step is in.
    pub fn pair_of(&self, side: Side, step: StepId) -> Option<Pair> {
        match self.matches[side][step] {
            Match::Paired(other) if side == 0 => Some([step, other]),
            Match::Paired(other) => Some([other, step]),
            _ => None,
        }
    }

    /// Whether a side was still in a step when the comparison ends.
    pub fn is_running(&self, side: Side, step: StepId) -> bool {
        self.executions[side].is_running(step, self.until[side])
    }

    /// Where an exception reached a step, since the last anchor.
    pub fn raised(&self, side: Side, step: StepId) -> Option<usize> {
        let span = self.since[side].position..self.until[side].position;
        self.executions[side].steps[step]
            .raised
            .filter(|position| span.contains(position))
    }

    fn pair_along(&mut self, anchors: &[[Moment; 2]]) {
        for ends in anchors.windows(2) {
            self.pair_from(ends[0], ends[1]);
        }
    }

    /// Pairs the rest of the running step, then of its function, and so on outwards.
    fn pair_from(&mut self, since: [Moment; 2], until: [Moment; 2]) {
        (self.since, self.until) = (since, until);
        let (mut pair, mut callees) = (
            since.map(|moment| moment.running),
            since.map(|moment| moment.next),
        );
        while self.is_same_statement(pair) {
            self.pair_step(pair, callees);
            if pair[0] == ROOT {
                break;
            }
            self.pair_rest(pair);
            let activations = SIDES.map(|side| self.executions[side].activation(pair[side]));
            pair = activations.map(|activation| activation.caller);
            callees = activations.map(|activation| activation.steps.end);
        }
    }

    /// Pairs two steps, and the functions that they call from `from` on.
    fn pair_step(&mut self, pair: Pair, from: Pair) {
        self.matches[0][pair[0]] = Match::Paired(pair[1]);
        self.matches[1][pair[1]] = Match::Paired(pair[0]);
        let callees = SIDES.map(|side| -> Vec<StepId> {
            let all = self.executions[side].callees(pair[side], from[side]);
            all.take_while(|&first| first < self.until[side].next)
                .collect()
        });
        let mut rest = [&callees[0][..], &callees[1][..]];
        while rest.iter().any(|callees| !callees.is_empty()) {
            let skipped = self.next_common(rest);
            let counts = skipped.unwrap_or(rest.map(<[StepId]>::len));
            let is_behind = |side: Side| {
                rest[side].is_empty()
                    && self.is_running(side, pair[side])
                    && self.points[side].call().is_none()
            };
            if counts != [0, 0] && !SIDES.into_iter().any(is_behind) {
                let alone = SIDES.map(|side| match rest[side][..counts[side]] {
                    [] => pair[side] + 1..pair[side] + 1,
                    [first, ..] => {
                        first
                            ..self.executions[side]
                                .activation(rest[side][counts[side] - 1])
                                .steps
                                .end
                    }
                });
                self.add(Split {
                    at: pair,
                    alone,
                    is_within_step: true,
                    met_again: skipped.is_some(),
                });
            }
            if skipped.is_none() {
                break;
            }
            let first = SIDES.map(|side| rest[side][counts[side]]);
            self.pair_step(first, first.map(|step| step + 1));
            self.pair_rest(first);
            rest = SIDES.map(|side| &rest[side][counts[side] + 1..]);
        }
    }

    /// How many callees of each side come before the nearest that they have in common.
    fn next_common(&self, [ours, theirs]: [&[StepId]; 2]) -> Option<[usize; 2]> {
        let mut nearest_first =
            (0..=MOST_CALLEES_SKIPPED).flat_map(|sum| (0..=sum).map(move |own| [own, sum - own]));
        nearest_first.find(|&[own, other]| {
            ours.get(own)
                .zip(theirs.get(other))
                .is_some_and(|(&a, &b)| self.is_same_statement([a, b]))
        })
    }

    /// Pairs what follows two paired steps in their functions.
    fn pair_rest(&mut self, mut pair: Pair) {
        let mut cursors = SIDES
            .map(|side| Cursor::after(self.executions[side], pair[side], self.until[side].next));
        loop {
            let agree_on_raising =
                self.raised(0, pair[0]).is_some() == self.raised(1, pair[1]).is_some();
            let stops_here =
                |side: Side| cursors[side].step.is_none() && self.is_running(side, pair[side]);
            if agree_on_raising
                && (SIDES.into_iter().any(stops_here)
                    || cursors.iter().all(|cursor| cursor.step.is_none()))
            {
                return;
            }
            let starts = SIDES.map(|side| self.executions[side].steps[pair[side]].end);
            let met = Cursor::meet(&mut cursors);
            if met != Some(starts) || !agree_on_raising {
                let ends = met.unwrap_or(
                    SIDES.map(|side| self.executions[side].activation(pair[side]).steps.end),
                );
                self.add(Split {
                    at: pair,
                    alone: SIDES.map(|side| starts[side]..ends[side]),
                    is_within_step: false,
                    met_again: met.is_some(),
                });
            }
            let Some(met) = met else {
                return;
            };
            pair = met;
            self.pair_step(pair, pair.map(|step| step + 1));
            cursors.iter_mut().for_each(Cursor::advance);
        }
    }

    fn add(&mut self, mut split: Split) {
        for side in SIDES {
            split.alone[side].end = split.alone[side].end.min(self.until[side].next);
        }
        if self.may_be_only_muted(&split) {
            return;
        }
        for side in SIDES {
            for step in ids(split.alone[side].clone()) {
                self.matches[side][step] = Match::Apart(self.splits.next_idx());
            }
        }
        self.splits.push(split);
    }

    /// A rank that has stopped recording a hot line seems to jump over it.
    fn may_be_only_muted(&self, split: &Split) -> bool {
        SIDES.into_iter().any(|side| {
            let execution = self.executions[side];
            let first = ids(split.alone[side].clone()).take(1);
            let mut steps = first.chain((!split.is_within_step).then_some(split.at[side]));
            steps.any(|step| {
                let (file, statement) =
                    (&execution.activation(step).file, execution.statement(step));
                let mut muted = self.logs.iter().flat_map(|log| &log.muted);
                muted.any(|line| statement.header().contains(&line.line) && line.file == *file)
            })
        })
    }
}

/// Goes through the steps of one activation, and knows each one's index: the turn of each loop
/// around it, and then its line. Indices only grow, so two activations can be merged like sorted
/// lists.
struct Cursor<'a> {
    execution: &'a Execution,
    step: Option<StepId>,
    limit: StepId,
    /// Each loop's line and turn, outermost first.
    turns: Vec<(u32, u32)>,
}

impl<'a> Cursor<'a> {
    fn after(execution: &'a Execution, step: StepId, limit: StepId) -> Self {
        let turns = execution
            .statement(step)
            .loops
            .iter()
            .map(|&line| (line, 0))
            .collect();
        let mut cursor = Self {
            execution,
            step: Some(step),
            limit,
            turns,
        };
        cursor.advance();
        cursor
    }

    fn advance(&mut self) {
        self.step = self
            .step
            .and_then(|step| self.execution.after(step))
            .filter(|&step| step < self.limit);
        let Some(statement) = self.step.map(|step| self.execution.statement(step)) else {
            return;
        };
        let still_in = self
            .turns
            .iter()
            .zip(&statement.loops)
            .take_while(|((line, _), other)| line == *other)
            .count();
        self.turns.truncate(still_in);
        if let Some((_, turn)) = self
            .turns
            .last_mut()
            .filter(|_| statement.kind == Kind::Loop && still_in == statement.loops.len())
        {
            *turn += 1;
        }
        self.turns
            .extend(statement.loops[still_in..].iter().map(|&line| (line, 0)));
    }

    /// Lines are doubled, so that the end of a `with` falls between two.
    fn index(&self, step: StepId) -> impl Iterator<Item = u64> {
        let line = match &self.execution.steps[step] {
            own if own.leaves_with => 2 * u64::from(self.execution.statement(step).end) + 1,
            own => 2 * u64::from(own.line),
        };
        let turns = self
            .turns
            .iter()
            .flat_map(|&(line, turn)| [2 * u64::from(line), turn.into()]);
        turns.chain([line])
    }

    /// Moves both on to the first index that they share.
    fn meet([ours, theirs]: &mut [Self; 2]) -> Option<Pair> {
        loop {
            let pair = [ours.step?, theirs.step?];
            match ours.index(pair[0]).cmp(theirs.index(pair[1])) {
                Ordering::Less => ours.advance(),
                Ordering::Greater => theirs.advance(),
                Ordering::Equal => return Some(pair),
            }
        }
    }
}
