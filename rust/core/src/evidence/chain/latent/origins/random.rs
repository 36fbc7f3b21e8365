//! Says whether random numbers are each rank's own.

use super::{Aspect, Origins};
use crate::evidence::chain::execution::{ROOT, StepId, ids};
use crate::evidence::chain::latent::sources;
use crate::model::Role;
use crate::syntax::{Argument, Flow, WriteKind};

impl Origins<'_> {
    /// Whether the generator was never seeded, or was seeded by the rank.
    pub(super) fn draws_alone(&mut self, step: StepId, callee: &str, flow: &Flow) -> bool {
        let execution = self.rank.execution;
        let Some(generator) = sources::generator_of(callee) else {
            let object = flow.values.iter().find(|path| {
                callee
                    .strip_prefix(&path.to_string())
                    .is_some_and(|rest| rest.starts_with('.'))
            });
            let made = object.and_then(|path| {
                execution
                    .writes(step, path)
                    .steps
                    .into_iter()
                    .find(|&(_, kind)| kind == WriteKind::Replaces)
            });
            return made.is_some_and(|(write, _)| {
                let own = &execution.statement(write).flow;
                let is_unseeded = execution
                    .statement(write)
                    .invocations
                    .iter()
                    .all(|call| call.arguments.is_empty());
                own.callees
                    .iter()
                    .any(|callee| sources::makes_generator(callee))
                    && (is_unseeded || self.of_flow(write, own, Aspect::Rank).is_some())
            });
        };
        let seeds = |&own: &StepId| {
            execution
                .statement(own)
                .flow
                .callees
                .iter()
                .any(|callee| sources::seeds(callee, generator))
        };
        // A helper of the user's may seed only some generators.
        let mut seedings = ids(ROOT + 1..step)
            .rev()
            .filter(seeds)
            .filter(|&own| execution.callees(own, own + 1).next().is_none());
        match self.may_scan(step).then(|| seedings.next()) {
            Some(Some(seeding)) => self
                .of_flow(seeding, &execution.statement(seeding).flow, Aspect::Rank)
                .is_some(),
            Some(None) => !self.may_be_seeded_unseen(),
            None => false,
        }
    }

    /// A generator of torch's that was never seeded is the same on all ranks.
    pub(super) fn is_seeded_by_rank(&mut self, step: StepId, generator: &Argument) -> bool {
        let execution = self.rank.execution;
        let writes = generator
            .path
            .iter()
            .flat_map(|path| execution.writes(step, path).steps);
        let mut steps = std::iter::once(step).chain(writes.map(|(write, _)| write));
        let seeding = steps.find_map(|own| {
            let mut calls = execution.statement(own).invocations.iter();
            let call = calls.find(|call| call.function == "manual_seed")?;
            Some((own, call.arguments.first()?))
        });
        seeding.is_some_and(|(own, seed)| self.of_flow(own, &seed.flow, Aspect::Rank).is_some())
    }

    fn may_be_seeded_unseen(&self) -> bool {
        let sites = &self.rank.job.trace(self.rank.trace).stream.sites;
        sites.iter().any(|site| {
            site.is_within(Role::TransformersTrainer) || site.is_within(Role::Lightning)
        })
    }
}
