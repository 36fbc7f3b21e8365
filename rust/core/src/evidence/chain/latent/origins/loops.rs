//! Follows the number of a loop's turns, and of the items that a container or a generator has.

use super::{Aspect, Origin, Origins};
use crate::evidence::chain::execution::{ROOT, StepId, ids};
use crate::evidence::chain::latent::stakes::within;
use crate::evidence::chain::variables::{Start, Writes};
use crate::syntax::{Jump, Statement, WriteKind};

fn yields(statement: &Statement) -> bool {
    statement.returns && statement.jump.is_none()
}

impl Origins<'_> {
    pub(super) fn of_turns(&mut self, header: StepId) -> Option<Origin> {
        let execution = self.rank.execution;
        let (statement, syntax) = (
            execution.statement(header),
            &execution.activation(header).syntax,
        );
        if statement.writes.is_empty() {
            return self.of_decision(header);
        }
        // A loop that may end before its iterator does is not as long as that.
        let leaves = |own: &Statement| matches!(own.jump, Some(Jump::Break | Jump::Return));
        let may_end_sooner = statement.calls(|name| ["zip", "islice"].contains(&name))
            || within(syntax, statement, statement.line..=statement.body_end).any(leaves);
        let is_iterator = |&first: &StepId| {
            execution
                .function(first)
                .is_some_and(|own| own.name == "__iter__")
                || self.yield_in(first).is_some()
        };
        let iterator = execution.callees(header, header + 1).find(is_iterator);
        if iterator.is_some() && may_end_sooner {
            return None;
        }
        iterator
            .and_then(|first| self.of_items(first))
            .or_else(|| self.of_flow(header, &statement.flow, Aspect::Length))
    }

    /// The step at which the activation that began with `first` handed out an item.
    pub(super) fn yield_in(&self, first: StepId) -> Option<StepId> {
        let execution = self.rank.execution;
        execution
            .onward(first)
            .filter(|&own| yields(execution.statement(own)))
            .last()
    }

    /// How many items the function that began with `first` gives.
    pub(super) fn of_items(&mut self, first: StepId) -> Option<Origin> {
        let execution = self.rank.execution;
        let Some(last) = self.yield_in(first) else {
            return self.of_result(first, None, Aspect::Length);
        };
        let (place, around) = (execution.place(last), &execution.statement(last).loops);
        let headers = around.iter().rev().filter_map(|&line| {
            let header = place.with_number(line);
            ids(ROOT + 1..last)
                .rev()
                .find(|&own| execution.is_at(own, &header))
        });
        let (syntax, scope) = (
            &execution.activation(last).syntax,
            execution.statement(last).scope,
        );
        let ends = |own: &Statement| {
            own.scope == scope && matches!(own.jump, Some(Jump::Break | Jump::Return))
        };
        let skips = |own: &Statement| {
            own.scope == scope && (yields(own) || own.jump == Some(Jump::Continue))
        };
        // One that goes on until it has enough makes up for what it skips.
        let is_while = |&line: &u32| {
            syntax
                .statement(line)
                .is_some_and(|own| own.writes.is_empty())
        };
        let makes_up =
            around.iter().any(is_while) || syntax.statements_in(1..=u32::MAX).iter().any(ends);
        self.of_control(first, last, &|own| ends(own) || (skips(own) && !makes_up))
            .or_else(|| {
                let headers: Vec<StepId> = self.may_scan(last).then(|| headers.collect())?;
                headers.into_iter().find_map(|header| self.of_turns(header))
            })
    }

    /// A dictionary that began empty, and has only keys that are the rank's own.
    pub(super) fn of_keys(&mut self, writes: &Writes) -> Option<Origin> {
        let execution = self.rank.execution;
        let (&(made, _), later) = writes.steps.split_last()?;
        if writes.start != Start::Replaced || !execution.statement(made).flow.is_empty_mapping {
            return None;
        }
        let mut keyed: Vec<StepId> = later
            .iter()
            .filter(|&&(step, kind)| {
                kind == WriteKind::Updates && !execution.statement(step).keys.is_empty()
            })
            .map(|&(step, _)| step)
            .collect();
        keyed.sort_by_key(|&step| execution.steps[step].line);
        keyed.dedup_by_key(|step| execution.steps[*step].line);
        let of_key = |step: StepId| {
            let mut keys = execution.statement(step).keys.iter();
            keys.find_map(|key| self.of_path(step, key, Aspect::Value))
        };
        keyed
            .into_iter()
            .map(of_key)
            .collect::<Option<Vec<_>>>()?
            .pop()
    }
}
