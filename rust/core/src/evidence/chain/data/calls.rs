//! Follows a value through a call: into an argument, out of a result, or by way of a context or a callback.

use super::{Carrier, DataWalk, Source, Trail, has_decision};
use crate::evidence::chain::comparison::{Match, Pair, SIDES, Side, SplitId};
use crate::evidence::chain::execution::{StepId, ids};
use crate::syntax::{Argument, Path, WriteKind};

const MOST_CALLEES: usize = 8;

impl DataWalk<'_, '_> {
    /// Where a function of the user's made the value that a step assigned to `path`.
    pub(super) fn behind_returned_value(&mut self, pair: Pair, path: &Path) -> Trail {
        let execution = self.comparison.executions[0];
        let assignment = execution.statement(pair[0]);
        let source = || {
            let first = execution.callees(pair[0], pair[0] + 1).last()?;
            let last = execution
                .onward(first)
                .filter(|&step| execution.statement(step).returns)
                .last()?;
            let returned = execution.statement(last);
            // Targets are listed from the last to the first.
            let index = assignment
                .writes
                .iter()
                .rev()
                .position(|write| write.path == *path)?;
            let is_plain = assignment.invocations.len() == 1
                && returned.invocations.is_empty()
                && returned.operands.is_empty();
            (is_plain && returned.reads.len() == assignment.writes.len()).then_some((
                self.comparison.pair_of(0, last)?,
                returned.reads.get(index)?,
            ))
        };
        source().map_or(Trail::new(), |(at, value)| self.follow(at, value, true))
    }

    /// A `with` around a call can change what a library does in it, as `no_sync` does.
    pub(super) fn behind_context(&mut self, pair: Pair) -> Trail {
        let (comparison, execution) = (self.comparison, self.comparison.executions[0]);
        // A context in which the same line has run before, with no harm, explains nothing.
        let before = execution.earlier_runs(pair[0]).next();
        let headers = execution
            .outward(pair[0])
            .flat_map(|step| execution.enclosing_withs(step))
            .filter(|&header| before < Some(header));
        for header in headers
            .filter_map(|step| comparison.pair_of(0, step))
            .collect::<Vec<_>>()
        {
            let trail = self.behind_statement(header);
            if has_decision(&trail) {
                return trail;
            }
            let statement = execution.statement(header[0]);
            let written = statement
                .reads
                .iter()
                .chain(&statement.receivers)
                .filter_map(|path| {
                    let &(step, _) = execution.writes(header[0], path).steps.first()?;
                    Some((comparison.pair_of(0, step)?, path.to_string()))
                });
            let mut choices = [(header, "with".to_owned())].into_iter().chain(written);
            let may_differ = |(at, _): &(Pair, String)| {
                execution.statement(at[0]).chooses && !comparison.tested_alike(*at)
            };
            if let Some((at, name)) = choices.find(may_differ) {
                return vec![Source::Chosen(at, Carrier::Context(name))];
            }
        }
        Trail::new()
    }

    pub(super) fn passed_to(&mut self, step: StepId, parameter: &Path, differs: bool) -> Trail {
        let execution = self.comparison.executions[0];
        let Some(caller) = self
            .comparison
            .pair_of(0, execution.activation(step).caller)
        else {
            return Trail::new();
        };
        match (
            execution.invocation(step),
            execution.argument(step, &parameter.name),
        ) {
            (
                _,
                Some(Argument {
                    path: Some(path), ..
                }),
            ) if differs && !self.comparison.is_own_rank(caller, path) => {
                self.follow(caller, path, true)
            }
            (_, Some(argument)) => self.behind(caller, &argument.reads),
            _ => self.behind_statement(caller),
        }
    }

    /// Follows what the user's own functions gave back to a step.
    pub(super) fn returned_to(&mut self, pair: Pair) -> Trail {
        let comparison = self.comparison;
        let execution = comparison.executions[0];
        let callees = execution
            .callees(pair[0], pair[0] + 1)
            .filter_map(|first| comparison.pair_of(0, first));
        let callees: Vec<Pair> = callees.collect();
        for first in callees.into_iter().rev().take(MOST_CALLEES) {
            let returns = SIDES.map(|side| {
                let execution = comparison.executions[side];
                execution
                    .onward(first[side])
                    .filter(|&step| {
                        execution.statement(step).returns && !comparison.is_running(side, step)
                    })
                    .last()
            });
            let carrier = Carrier::Result(
                execution
                    .function(first[0])
                    .map_or(String::new(), |function| function.name.clone()),
            );
            let one_sided = SIDES
                .into_iter()
                .filter_map(|side| Some((side, returns[side]?)));
            let trail = self.decided(one_sided, &carrier, false).or_else(|| {
                let pair = comparison.pair_of(0, returns[0]?)?;
                self.chosen(pair, &carrier, false)
                    .or_else(|| Some(self.behind_statement(pair)))
            });
            if let Some(trail) = trail.filter(has_decision) {
                return trail;
            }
        }
        Trail::new()
    }

    /// A callback can also steer its library through the objects that it is given.
    pub(super) fn set_by_callbacks(&mut self, pair: Pair) -> Trail {
        let comparison = self.comparison;
        let mut found: Vec<(SplitId, Side, StepId, &Path)> = Vec::new();
        for side in SIDES {
            let execution = comparison.executions[side];
            for step in ids(pair[side] + 1..execution.steps[pair[side]].end) {
                let Match::Apart(split) = comparison.matches[side][step] else {
                    continue;
                };
                let is_of_library = |path: &&Path| {
                    let is_parameter = execution
                        .function(step)
                        .is_some_and(|function| function.parameters.contains(&path.name));
                    is_parameter
                        && execution.invocation(step).is_none()
                        && path.fields.len() > usize::from(execution.is_self(step, &path.name))
                };
                let assigned = execution
                    .statement(step)
                    .writes
                    .iter()
                    .filter(|write| write.kind != WriteKind::CallsMethod);
                found.extend(
                    assigned
                        .map(|write| &write.path)
                        .find(is_of_library)
                        .map(|path| (split, side, step, path)),
                );
            }
        }
        found.sort_by_key(|&(split, ..)| split);
        let mut latest_first = found.into_iter().rev().take(MOST_CALLEES);
        latest_first
            .find_map(|(_, side, step, path)| {
                self.decided(
                    [(side, step)].into_iter(),
                    &Carrier::Variable(path.to_string()),
                    false,
                )
            })
            .unwrap_or_default()
    }
}
