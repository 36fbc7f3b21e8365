//! Finds the decision on which the divergent call depends: the first place at which two executions
//! parted and then communicated differently. A branch whose ways meet again with no call is none.

use std::cmp::Reverse;

use indexmap::IndexMap;

use super::comparison::{Comparison, Match, Pair, SIDES, Side, Split, SplitId};
use super::execution::{ROOT, StepId, ids};
use crate::model::{CallId, CallRef, InTrace, State};
use crate::syntax::Kind;
use crate::thresholds::REPEATS_FOR_A_BASELINE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fork {
    /// The sides went on to different statements.
    After(SplitId),
    /// Both ran one statement, and it communicated differently.
    Within(Pair),
}

pub struct Divergence {
    pub fork: Fork,
    /// The calls that each side made on its own way.
    pub calls: [Vec<CallRef>; 2],
}

/// What the first side did about communication, against the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Skipped(CallRef),
    Added(CallRef),
    /// Each way has calls of its own.
    Exchanged,
}

impl Comparison<'_> {
    pub fn steps_of(&self, fork: Fork) -> Pair {
        match fork {
            Fork::After(split) => self.splits[split].at,
            Fork::Within(pair) => pair,
        }
    }

    pub fn fork_of(&self, split: SplitId) -> Fork {
        if self.splits[split].is_within_step {
            Fork::Within(self.splits[split].at)
        } else {
            Fork::After(split)
        }
    }

    /// The first divergence that bears on the calls in which the two sides stand.
    pub fn divergence(&self) -> Option<Divergence> {
        let standing: Vec<CallRef> = self
            .points
            .iter()
            .filter_map(|point| point.call())
            .collect();
        let channel = |call: CallRef| {
            (
                self.job.group_of(call).id,
                self.job.call(call).is_transfer(),
            )
        };
        self.divergences(|call| {
            standing
                .iter()
                .any(|&other| channel(other) == channel(call))
        })
        .into_iter()
        .find(|divergence| {
            !self.divides_roles(divergence) && !self.was_so_in_healthy_steps(divergence)
        })
    }

    /// Earliest first.
    pub fn divergences(&self, counts: impl Fn(CallRef) -> bool) -> Vec<Divergence> {
        let mut by_fork: IndexMap<Fork, [Vec<CallRef>; 2]> = IndexMap::new();
        for side in SIDES {
            for call in self.calls_since_anchor(side).filter(|&call| counts(call)) {
                if let Some(fork) = self.fork_before(side, self.executions[side].maker(call.call)) {
                    by_fork.entry(fork).or_default()[side].push(call);
                }
            }
        }
        let all = by_fork
            .into_iter()
            .map(|(fork, calls)| Divergence { fork, calls });
        let mut timed: Vec<_> = all
            .filter_map(|divergence| Some((self.began_to_differ(&divergence)?, divergence)))
            .collect();
        // At one time, a function decides before its caller, and a statement before what follows
        // it.
        timed.sort_by_key(|(time, divergence)| {
            (
                *time,
                Reverse(self.steps_of(divergence.fork)[0]),
                matches!(divergence.fork, Fork::After(_)),
            )
        });
        timed
            .into_iter()
            .map(|(_, divergence)| divergence)
            .collect()
    }

    fn calls_since_anchor(&self, side: Side) -> impl Iterator<Item = CallRef> {
        let made_by = |position: usize| {
            self.logs[side]
                .call_positions
                .raw
                .partition_point(|&own| own as usize <= position)
        };
        let first = if self.since[side].running == ROOT {
            0
        } else {
            made_by(self.since[side].position)
        };
        let trace = self.points[side].trace();
        let calls = (first..made_by(self.until[side].position))
            .map(move |index| CallRef::new(trace, CallId::new(index)));
        calls.filter(|&call| {
            !self.job.is_by_other_thread(call) && self.job.call(call).state != State::Rejected
        })
    }

    fn fork_before(&self, side: Side, step: StepId) -> Option<Fork> {
        let fork = match self.matches[side][step] {
            Match::Apart(split) => self.fork_of(split),
            _ => Fork::Within(self.pair_of(side, step)?),
        };
        Some(fork).filter(|&fork| self.steps_of(fork)[0] != ROOT)
    }

    /// How many steps the first side had begun. `None` if the sides' calls are alike, or one side
    /// just has not got as far.
    fn began_to_differ(&self, Divergence { fork, calls }: &Divergence) -> Option<StepId> {
        let op = |call: &CallRef| self.job.call(call.to_owned()).op();
        match *fork {
            Fork::After(split) => {
                let are_alike = calls[0].iter().map(op).eq(calls[1].iter().map(op));
                let split = &self.splits[split];
                let stands_apart =
                    |side: Side| split.alone[side].contains(&self.until[side].running);
                (!are_alike || SIDES.into_iter().any(stands_apart)).then_some(split.alone[0].start)
            }
            Fork::Within(pair) => {
                let alike = self.count_alike(calls);
                let is_behind =
                    |side: Side| calls[side].len() == alike && self.is_running(side, pair[side]);
                if SIDES.into_iter().any(is_behind) {
                    return None;
                }
                SIDES
                    .into_iter()
                    .filter_map(|side| self.time_of(side, *calls[side].get(alike)?))
                    .min()
            }
        }
    }

    /// How many of the first calls came by the same way through a library.
    pub fn count_alike(&self, calls: &[Vec<CallRef>; 2]) -> usize {
        let functions = |call: CallRef| self.job.stack(call).iter().map(|frame| &frame.function);
        let are_alike = |&(&a, &b): &(&CallRef, &CallRef)| {
            self.job.call(a).op() == self.job.call(b).op() && functions(a).eq(functions(b))
        };
        calls[0].iter().zip(&calls[1]).take_while(are_alike).count()
    }

    fn time_of(&self, side: Side, call: CallRef) -> Option<StepId> {
        let begun = self.executions[side]
            .at_call(self.logs[side], call.call)
            .next;
        let last_pair = ids(ROOT..begun)
            .rev()
            .find_map(|step| self.pair_of(side, step))?;
        Some(last_pair[0] + 1)
    }

    /// Stages that warm up unequally part at the same loop in every step, and come together again.
    fn was_so_in_healthy_steps(&self, divergence: &Divergence) -> bool {
        let execution = self.executions[0];
        let now = self.steps_of(divergence.fork)[0];
        let is_earlier = |split: &&Split| {
            split.at[0] < now
                && split.met_again
                && execution.is_at(split.at[0], &execution.place(now))
        };
        let mut calls = divergence.calls.iter().flatten();
        calls.all(|&call| self.job.call(call).is_transfer())
            && execution.statement(now).kind == Kind::Loop
            && self.splits.iter().filter(is_earlier).count() >= REPEATS_FOR_A_BASELINE
    }

    /// The decision by which the second side left out the collective that the first stands in, and
    /// from which it has gone on.
    pub fn skip_of_collective(&self) -> Option<Divergence> {
        let call = self.points[0].call()?;
        let divergence = self.divergences(|own| own == call).into_iter().next()?;
        let Fork::After(split) = divergence.fork else {
            return None;
        };
        let (theirs, at) = (self.executions[1], self.splits[split].at[1]);
        let has_returned = !theirs.activation(at).steps.contains(&self.until[1].running);
        let has_left = theirs.outward(self.until[1].running).all(|step| {
            !theirs.activation(step).steps.contains(&at)
                || !theirs.statement(at).holds(theirs.steps[step].line)
        });
        let is_loop = theirs.statement(at).kind == Kind::Loop;
        (has_returned || (has_left && !is_loop)).then_some(divergence)
    }

    /// The stages of a pipeline always run different code, whose transfers are meant for each
    /// other.
    fn divides_roles(&self, divergence: &Divergence) -> bool {
        let own = self.calls_of_statement(divergence).concat();
        let pair = self.steps_of(divergence.fork);
        let never_varies = |side: Side| {
            let execution = self.executions[side];
            let next = |step| execution.after(step).map(|next| execution.steps[next].line);
            let place = execution.place(pair[side]);
            let runs: Vec<_> = ids(ROOT + 1..self.until[side].next)
                .filter(|&step| execution.is_at(step, &place))
                .map(next)
                .collect();
            runs.len() >= REPEATS_FOR_A_BASELINE
                && runs.iter().flatten().all(|&line| Some(line) == runs[0])
        };
        let is_loop = self.executions[0].statement(pair[0]).kind == Kind::Loop;
        !is_loop
            && !own.is_empty()
            && own.iter().all(|&call| self.job.call(call).is_transfer())
            && SIDES.into_iter().all(never_varies)
    }

    /// The steps that one side ran alone inside the deciding statement, such as the body of an
    /// `if`.
    fn inside(&self, split: SplitId, side: Side) -> impl Iterator<Item = StepId> {
        let (split, execution) = (&self.splits[split], self.executions[side]);
        let statement = execution.statement(split.at[side]);
        let later = execution.onward(split.at[side]).skip(1);
        later.take_while(move |step| {
            split.alone[side].contains(step)
                && (statement.kind == Kind::Unknown || statement.holds(execution.steps[*step].line))
        })
    }

    fn calls_of_statement(&self, Divergence { fork, calls }: &Divergence) -> [Vec<CallRef>; 2] {
        let Fork::After(split) = *fork else {
            return calls.clone();
        };
        SIDES.map(|side| {
            let execution = self.executions[side];
            let end = self
                .inside(split, side)
                .last()
                .map_or(ROOT, |last| execution.steps[last].end);
            calls[side]
                .iter()
                .copied()
                .filter(|call| execution.maker(call.call) < end)
                .collect()
        })
    }

    /// The step at which a side left the deciding statement by a jump or an exception, and so
    /// passed over what follows it.
    pub fn exit(&self, split: SplitId, side: Side) -> Option<StepId> {
        let (execution, at) = (self.executions[side], self.splits[split].at[side]);
        let tidies_up = |step: &StepId| execution.steps[*step].leaves_with;
        let last = self
            .inside(split, side)
            .filter(|step| !tidies_up(step))
            .last()
            .unwrap_or(at);
        let jumps =
            execution.statement(last).jump.is_some() && !self.is_running(side, last) && last != at;
        let is_loop = execution.statement(at).kind == Kind::Loop;
        [at, last]
            .into_iter()
            .find(|&step| self.raised(side, step).is_some())
            .or((jumps && !is_loop).then_some(last))
    }

    pub fn effect(&self, divergence: &Divergence) -> Effect {
        let mut own = self.calls_of_statement(divergence);
        match divergence.fork {
            Fork::Within(_) => {
                let alike = self.count_alike(&own);
                for calls in &mut own {
                    calls.drain(..alike);
                }
            }
            // The calls are then those that one side jumped over.
            Fork::After(split) if own.iter().all(Vec::is_empty) => {
                own = SIDES.map(|side| {
                    divergence.calls[side]
                        .iter()
                        .copied()
                        .filter(|_| self.exit(split, side).is_none())
                        .collect()
                });
            }
            Fork::After(_) => {}
        }
        match (own[0].first(), own[1].first()) {
            (None, Some(&call)) => Effect::Skipped(call),
            (Some(&call), None) => Effect::Added(call),
            _ => Effect::Exchanged,
        }
    }

    /// The step in which both sides stand, if it is one.
    pub fn common_step(&self) -> Option<Pair> {
        let running = self.until.map(|moment| moment.running);
        self.pair_of(0, running[0])
            .filter(|&pair| pair == running && pair[0] != ROOT)
    }
}
