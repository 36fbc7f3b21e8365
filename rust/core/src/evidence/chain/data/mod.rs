//! Follows what a statement reads back to where it was written, until that depends on an earlier
//! decision on which the sides differed.

mod calls;

use rustc_hash::FxHashSet;

use super::comparison::{Comparison, Match, Pair, SIDES, Side, SplitId};
use super::execution::{ROOT, StepId, ids};
use super::habits::goes_round;
use super::variables::Start;
use crate::model::{CallRef, InTrace, Op, Value};
use crate::syntax::{Kind, Path, WriteKind};

// These bound the search. Each variable that is followed costs a pass over both executions.
const MOST_STEPS_SCANNED: usize = 40_000_000;
const MOST_VARIABLES: usize = 400;
const MOST_DEPTH: usize = 24;
const MOST_PAIRED_WRITES: usize = 3;

/// How a difference got from one link to the link before.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Carrier {
    Variable(String),
    /// The function that returned it.
    Result(String),
    /// It is what a `with` around the call entered.
    Context(String),
}

#[derive(Clone, Debug)]
pub enum Source {
    /// Only one side wrote it, on its own way from this split.
    Decided(SplitId, Carrier),
    /// Both wrote it here, by a conditional expression that tested different values.
    Chosen(Pair, Carrier),
    /// Both wrote it here, and are known to have written different values.
    Written(Pair, Carrier),
    /// It is known to differ, and the record has no write of it.
    Lost,
}

/// Nearest to the symptom first.
type Trail = Vec<Source>;

pub struct DataWalk<'c, 'a> {
    comparison: &'c Comparison<'a>,
    /// For each side, the steps before this were followed by a run of the symptom that went well.
    harmless_before: Pair,
    followed: FxHashSet<(Pair, Path, bool)>,
    depth: usize,
}

impl Comparison<'_> {
    pub fn values(&self, side: Side, step: StepId) -> &[(crate::model::Text, Value)] {
        let execution = self.executions[side];
        let values =
            self.logs[side].values_at(&execution.place(step), execution.steps[step].position);
        values.map_or(&[], |values| &values.named)
    }

    /// `None` if that was not recorded.
    fn differs(&self, pair: Pair, path: &Path) -> Option<bool> {
        let name = path.to_string();
        let value = |side: Side| {
            Some(
                self.values(side, pair[side])
                    .iter()
                    .find(|(own, _)| **own == name)?
                    .1,
            )
        };
        value(0)?.differs_from(value(1)?)
    }

    fn is_own_rank(&self, pair: Pair, path: &Path) -> bool {
        SIDES.into_iter().all(|side| {
            let rank = (
                path.to_string().into(),
                Value::Int(self.job.rank(self.points[side]).into()),
            );
            self.values(side, pair[side]).contains(&rank)
        })
    }

    /// Whether all that a statement tests is known to have been equal.
    pub fn tested_alike(&self, pair: Pair) -> bool {
        let tested = &self.executions[0].statement(pair[0]).tested;
        !tested.is_empty()
            && tested
                .iter()
                .all(|path| self.differs(pair, path) == Some(false))
    }
}

impl<'c, 'a> DataWalk<'c, 'a> {
    pub fn new(comparison: &'c Comparison<'a>, symptom: Pair) -> Self {
        let harmless_before = SIDES.map(|side| {
            let (execution, since) = (comparison.executions[side], comparison.since[side]);
            let previous = execution.earlier_runs(symptom[side]).next();
            let went_on = execution
                .is_running(symptom[side], since)
                .then_some(since.next);
            previous.max(went_on).unwrap_or(ROOT)
        });
        Self {
            comparison,
            harmless_before,
            followed: FxHashSet::default(),
            depth: 0,
        }
    }

    /// Why a decision came out differently.
    pub fn behind_decision(&mut self, pair: Pair) -> Trail {
        let statement = self.comparison.executions[0].statement(pair[0]);
        let paths = match statement.kind {
            _ if statement.tested.is_empty() => {
                [&statement.reads[..], &statement.receivers].concat()
            }
            Kind::Branch | Kind::Loop => [&statement.tested[..], &statement.receivers].concat(),
            _ => statement.tested.clone(),
        };
        let trail = self.behind(pair, &paths);
        if has_decision(&trail) || statement.kind != Kind::Loop {
            return trail;
        }
        // What a loop goes over was worked out before its first turn.
        let execution = self.comparison.executions[0];
        let turns = execution
            .earlier_runs(pair[0])
            .take_while(|&step| goes_round(execution, step));
        let first = turns
            .last()
            .and_then(|first| self.comparison.pair_of(0, first));
        first
            .map(|first| self.returned_to(first))
            .filter(has_decision)
            .unwrap_or(trail)
    }

    /// Why the same call was given different arguments. What it was called on counts only if it was
    /// given nothing else.
    pub fn behind_arguments(&mut self, pair: Pair) -> Trail {
        let statement = self.comparison.executions[0].statement(pair[0]);
        self.behind(
            pair,
            if statement.reads.is_empty() {
                &statement.receivers
            } else {
                &statement.reads
            },
        )
    }

    /// Why a library that both sides called went different ways.
    pub fn behind_library(&mut self, pair: Pair) -> Trail {
        let handed_over = self.set_by_callbacks(pair);
        if !handed_over.is_empty() {
            return handed_over;
        }
        let trail = self.behind_statement(pair);
        if has_decision(&trail) {
            return trail;
        }
        Some(self.behind_context(pair))
            .filter(has_decision)
            .unwrap_or(trail)
    }

    fn behind_statement(&mut self, pair: Pair) -> Trail {
        let statement = self.comparison.executions[0].statement(pair[0]);
        self.behind(pair, &[&statement.reads[..], &statement.receivers].concat())
    }

    /// What is known to differ explains a difference, and the rest is then not followed.
    fn behind(&mut self, pair: Pair, paths: &[Path]) -> Trail {
        if self.depth == MOST_DEPTH {
            return Trail::new();
        }
        let comparison = self.comparison;
        let that_are = |known| {
            paths
                .iter()
                .filter(move |path| comparison.differs(pair, path) == known)
        };
        self.depth += 1;
        let mut trails: Vec<Trail> = Vec::new();
        for path in that_are(Some(true)).filter(|path| !comparison.is_own_rank(pair, path)) {
            trails.push(self.follow(pair, path, true));
        }
        if that_are(Some(true)).next().is_none() || comparison.is_with_own_past() {
            let mut trail = self.returned_to(pair);
            for path in that_are(None) {
                if trail.is_empty() {
                    trail = self.follow(pair, path, false);
                }
            }
            trails.push(trail);
        }
        self.depth -= 1;
        trails
            .into_iter()
            .rev()
            .max_by_key(|trail| (has_decision(trail), !trail.is_empty()))
            .unwrap_or_default()
    }

    /// `differs` says that the values are known to. If they are not, only a decision is worth a
    /// link.
    fn follow(&mut self, reader: Pair, path: &Path, differs: bool) -> Trail {
        let comparison = self.comparison;
        let most = MOST_VARIABLES.min(MOST_STEPS_SCANNED / comparison.executions[0].steps.len());
        if self.followed.len() >= most || !self.followed.insert((reader, path.clone(), differs)) {
            return Trail::new();
        }
        let carrier = Carrier::Variable(path.to_string());
        let mut writes = SIDES.map(|side| comparison.executions[side].writes(reader[side], path));
        let was_shared = SIDES.map(|side| self.last_shared(side, reader[side], path));
        for side in SIDES {
            // A method may change any attribute, so it explains only one that is known to differ.
            let is_vague = |kind| {
                kind == WriteKind::CallsMethod
                    && !path.fields.is_empty()
                    && !differs
                    && comparison.executions[side]
                        .statement(reader[side])
                        .reads
                        .contains(path)
            };
            let execution = comparison.executions[side];
            let may_only_read = |step: StepId, kind| {
                kind == WriteKind::CallsMethod
                    && !differs
                    && !execution.statement(step).calls_mutator()
                    && execution.callees(step, step + 1).next().is_none()
            };
            writes[side].steps.retain(|&(step, kind)| {
                !is_vague(kind)
                    && !may_only_read(step, kind)
                    && (differs || Some(step) > was_shared[side])
            });
        }
        let one_sided = SIDES.into_iter().flat_map(|side| {
            writes[side]
                .steps
                .iter()
                .map(move |&(step, _)| (side, step))
        });
        if let Some(trail) = self.decided(one_sided, &carrier, differs) {
            return trail;
        }
        let paired = writes[0]
            .steps
            .iter()
            .filter_map(|&(step, _)| comparison.pair_of(0, step));
        let mut written = None;
        for pair in paired.take(MOST_PAIRED_WRITES) {
            if let Some(trail) = self.chosen(pair, &carrier, differs) {
                return trail;
            }
            let mut deeper = self.behind_statement(pair);
            if differs && !has_decision(&deeper) {
                let returned = self.behind_returned_value(pair, path);
                if !returned.is_empty() {
                    return returned;
                }
                deeper = self.behind_only_input(pair).unwrap_or(deeper);
            }
            let is_assigned = writes[0]
                .steps
                .iter()
                .any(|&(step, kind)| step == pair[0] && kind != WriteKind::CallsMethod);
            let statement = comparison.executions[0].statement(pair[0]);
            let is_constant = statement.reads.is_empty() && statement.invocations.is_empty();
            let is_shown = differs
                && is_assigned
                && !is_constant
                && statement.kind != Kind::Loop
                && !self.may_have_been_filled(pair, reader, path);
            let own = is_shown.then(|| Source::Written(pair, carrier.clone()));
            let trail: Trail = own.into_iter().chain(deeper).collect();
            if has_decision(&trail) {
                return trail;
            }
            written = written.or(differs.then_some(trail));
        }
        match writes[0].start {
            Start::Passed(step) if was_shared[0].is_none() => {
                Some(self.passed_to(step, path, differs))
                    .filter(|trail| differs || has_decision(trail))
                    .unwrap_or_default()
            }
            Start::NotRecorded
                if differs && written.is_none() && comparison.executions[0].gap.is_some() =>
            {
                vec![Source::Lost]
            }
            _ => written.unwrap_or_default(),
        }
    }

    /// A result that differs, of a statement that reads one variable and calls nothing.
    fn behind_only_input(&mut self, pair: Pair) -> Option<Trail> {
        let statement = self.comparison.executions[0].statement(pair[0]);
        let is_pure = statement.invocations.is_empty()
            && statement
                .writes
                .iter()
                .all(|write| write.kind == WriteKind::Replaces);
        match &statement.reads[..] {
            [only] if is_pure && !self.comparison.is_own_rank(pair, only) => {
                Some(self.follow(pair, only, true))
            }
            _ => None,
        }
    }

    /// Whether a container was handed to a function between a write and a read of it.
    fn may_have_been_filled(&self, write: Pair, reader: Pair, path: &Path) -> bool {
        let (comparison, name) = (self.comparison, path.to_string());
        SIDES.into_iter().any(|side| {
            let execution = comparison.executions[side];
            let is_container = comparison
                .values(side, reader[side])
                .iter()
                .any(|(own, value)| **own == name && matches!(value, Value::Length(_)));
            let invocations = ids(execution.steps[write[side]].end..reader[side])
                .flat_map(|step| &execution.statement(step).invocations);
            is_container
                && invocations
                    .flat_map(|invocation| &invocation.arguments)
                    .any(|argument| argument.path.as_ref() == Some(path))
        })
    }

    /// The last step that gave a variable to a collective, which made it equal on the ranks.
    fn last_shared(&self, side: Side, reader: StepId, path: &Path) -> Option<StepId> {
        let Comparison {
            job,
            points,
            executions,
            logs,
            ..
        } = self.comparison;
        let (execution, first) = (
            executions[side],
            executions[side].activation(reader).steps.start,
        );
        let shares = |call| {
            matches!(
                job.call(CallRef::new(points[side].trace(), call)).op(),
                Op::AllReduce | Op::Broadcast
            )
        };
        execution
            .onward(first)
            .take_while(|&step| step < reader)
            .filter(|&step| {
                let statement = execution.statement(step);
                let mut arguments = statement
                    .invocations
                    .iter()
                    .filter_map(|invocation| invocation.arguments.first());
                statement.writes.is_empty()
                    && arguments.any(|argument| argument.path.as_ref() == Some(path))
                    && execution.calls_within(logs[side], step).any(shares)
            })
            .last()
    }

    /// The last differing branch that contains any of `steps`.
    fn decided(
        &mut self,
        steps: impl Iterator<Item = (Side, StepId)>,
        carrier: &Carrier,
        differs: bool,
    ) -> Option<Trail> {
        let comparison = self.comparison;
        let splits = steps.filter_map(|(side, step)| match comparison.matches[side][step] {
            Match::Apart(split) => Some(split),
            _ => None,
        });
        let split = crate::model::sorted(splits)
            .into_iter()
            .rfind(|&split| differs || !self.was_harmless(split))?;
        let mut trail = vec![Source::Decided(split, carrier.clone())];
        trail.extend(self.behind_decision(comparison.splits[split].at));
        Some(trail)
    }

    fn chosen(&mut self, pair: Pair, carrier: &Carrier, differs: bool) -> Option<Trail> {
        let (comparison, execution) = (self.comparison, self.comparison.executions[0]);
        let statement = Some(execution.statement(pair[0])).filter(|statement| statement.chooses)?;
        let tested_apart = |pair: Pair| {
            statement
                .tested
                .iter()
                .any(|path| comparison.differs(pair, path) == Some(true))
        };
        let earlier = execution
            .earlier_runs(pair[0])
            .filter(|&step| step < self.harmless_before[0]);
        let mut earlier = earlier
            .take(MOST_PAIRED_WRITES)
            .filter_map(|step| comparison.pair_of(0, step));
        if !tested_apart(pair) || (!differs && earlier.any(tested_apart)) {
            return None;
        }
        // A function that was given the choice may have decided by it.
        let mut trail = self.returned_to(pair);
        trail.push(Source::Chosen(pair, carrier.clone()));
        trail.extend(self.behind_decision(pair));
        Some(trail)
    }

    /// Whether the sides had parted at the same line before, and nothing came of it.
    fn was_harmless(&self, split: SplitId) -> bool {
        let (execution, splits) = (self.comparison.executions[0], &self.comparison.splits);
        let place = execution.place(splits[split].at[0]);
        let earlier = |step: StepId| step < self.harmless_before[0].min(splits[split].at[0]);
        splits
            .iter()
            .any(|other| earlier(other.at[0]) && execution.is_at(other.at[0], &place))
    }
}

fn has_decision(trail: &Trail) -> bool {
    trail
        .iter()
        .any(|source| matches!(source, Source::Decided(..) | Source::Chosen(..)))
}
