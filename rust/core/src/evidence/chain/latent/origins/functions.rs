//! Follows a value into and out of the user's functions.

use super::{Aspect, Origin, Origins, Source, part_for};
use crate::evidence::chain::execution::StepId;
use crate::syntax::{Field, Flow, Jump, Path, Statement};

/// A library calls these with a batch.
const BATCH_TAKERS: [&str; 5] = [
    "compute_loss",
    "forward",
    "test_step",
    "training_step",
    "validation_step",
];

impl Origins<'_> {
    /// The first step of the function of the user's that a step called by a name.
    pub(super) fn call_of(&self, step: StepId, callee: &str) -> Option<StepId> {
        let execution = self.rank.execution;
        let name = callee.rsplit('.').next()?;
        let is_called = |&first: &StepId| {
            execution.function(first).is_some_and(|own| {
                own.name == name
                    || (["forward", "__call__"].contains(&&*own.name)
                        && execution
                            .invocation(first)
                            .is_none_or(|call| call.function == name))
            })
        };
        execution.callees(step, step + 1).filter(is_called).last()
    }

    /// The first step of the function of the user's whose result is the value of an expression.
    pub fn returned_by(&self, step: StepId, flow: &Flow) -> Option<StepId> {
        self.call_of(step, flow.callees.first()?)
    }

    /// The first step of each function of the user's that an expression calls.
    pub fn called_by(&self, step: StepId, flow: &Flow) -> Vec<StepId> {
        crate::model::sorted(
            flow.callees
                .iter()
                .filter_map(|callee| self.call_of(step, callee)),
        )
    }

    /// The first step of a function that ran under an attribute's name, without being called.
    pub(super) fn property(&self, reader: StepId, name: &str) -> Option<StepId> {
        let execution = self.rank.execution;
        let is_it = |&first: &StepId| {
            execution
                .function(first)
                .is_some_and(|own| own.name == name)
        };
        let first = execution.callees(reader, reader + 1).find(is_it);
        first.filter(|_| !execution.statement(reader).calls(|called| called == name))
    }

    /// What the function that began with `first` returned, or the part of it that a target takes.
    pub(super) fn of_result(
        &mut self,
        first: StepId,
        target: Option<(&Statement, &Path)>,
        aspect: Aspect,
    ) -> Option<Origin> {
        let execution = self.rank.execution;
        let last = execution
            .onward(first)
            .filter(|&own| execution.statement(own).returns)
            .last()?;
        let flow = &execution.statement(last).flow;
        let flow = target.map_or(Some(flow), |(assignment, path)| {
            part_for(flow, assignment, path)
        })?;
        if self.shares(last, true) {
            return None;
        }
        let returns = |own: &Statement| {
            let is_plain = own.flow.values.is_empty() && own.flow.callees.is_empty();
            own.jump == Some(Jump::Return) && (aspect == Aspect::Value || is_plain)
        };
        self.of_flow(last, flow, aspect).or_else(|| {
            let after_sharing = execution
                .onward(first)
                .filter(|&own| self.shares(own, false))
                .last()
                .unwrap_or(first);
            self.of_control(after_sharing, last, &returns)
                .filter(|_| matches!(aspect, Aspect::Value | Aspect::Presence))
        })
    }

    pub(super) fn of_parameter(
        &mut self,
        step: StepId,
        path: &Path,
        aspect: Aspect,
    ) -> Option<Origin> {
        let execution = self.rank.execution;
        let (caller, function) = (execution.activation(step).caller, execution.function(step)?);
        let argument = execution.argument(step, &path.name);
        let mut given = execution
            .statement(caller)
            .invocations
            .iter()
            .flat_map(|call| &call.arguments);
        // A parameter with a default need not be in the dictionary.
        if let Some(dictionary) = given.find_map(|own| own.unpacked.as_ref())
            && argument.is_none_or(|own| own.unpacked.is_some())
            && !execution.is_self(step, &path.name)
        {
            let mut entry = dictionary.clone();
            entry.fields.push(Field::Key(path.name.clone()));
            let is_given = aspect == Aspect::Value && !function.optional.contains(&path.name);
            return is_given.then(|| self.of_path(caller, &entry, aspect))?;
        }
        match argument {
            Some(argument) if argument.path.is_some() => {
                self.of_path(caller, argument.path.as_ref()?, aspect)
            }
            Some(argument) if aspect == Aspect::Size || !self.shares(caller, true) => {
                self.of_flow(caller, &argument.flow, aspect)
            }
            Some(_) => None,
            None => {
                let index = function
                    .parameters
                    .iter()
                    .position(|name| *name == path.name)?;
                let is_batch = BATCH_TAKERS.contains(&&*function.name)
                    && index == 1 + usize::from(function.name == "compute_loss");
                let is_own = || self.reads_own_batch(caller) == Some(true);
                (aspect == Aspect::Value && is_batch && is_own())
                    .then(|| self.here(execution.activation(step).steps.start, Source::Batch))
            }
        }
    }
}
