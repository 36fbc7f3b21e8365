//! Follows an expression to the variables and the calls that it is made from.

use super::{Aspect, Origin, Origins, Source};
use crate::evidence::chain::execution::StepId;
use crate::evidence::chain::latent::sources;
use crate::evidence::chain::variables::Start;
use crate::model::MarkKind;
use crate::syntax::{Flow, InLine, Kind, Path, Statement, Strided};

/// How many names an array is followed through.
const MOST_VIEWS: usize = 2;

fn is_constructor(callee: &str) -> bool {
    let name = callee.rsplit('.').next().unwrap_or(callee);
    name.starts_with(char::is_uppercase) && !name.ends_with("Tensor")
}

impl Origins<'_> {
    pub(super) fn of_flow(&mut self, step: StepId, flow: &Flow, aspect: Aspect) -> Option<Origin> {
        let mut any = |paths: &[Path], aspect| {
            paths
                .iter()
                .find_map(|path| self.of_path(step, path, aspect))
        };
        match aspect {
            Aspect::Length | Aspect::Size => any(&flow.counts, Aspect::Value)
                .or_else(|| any(&flow.lengths, aspect))
                .or_else(|| self.of_selection(step, flow))
                .or_else(|| {
                    let mut makers = flow.makers.iter();
                    makers.find_map(|name| self.of_items(self.call_of(step, name)?))
                }),
            Aspect::Presence => match self.returned_by(step, flow) {
                Some(first) => self.of_result(first, None, aspect),
                None => None,
            },
            Aspect::Rank => any(&flow.values, aspect).or_else(|| {
                flow.callees
                    .iter()
                    .any(|callee| sources::names_the_rank(callee))
                    .then(|| self.here(step, Source::Rank))
            }),
            Aspect::Value => {
                if let Some(returned) = self.returned_by(step, flow) {
                    let (own, inner) = (
                        self.of_result(returned, None, aspect),
                        flow.callees.len() > 1,
                    );
                    return own.or_else(|| {
                        self.of_calls(step, flow)
                            .filter(|_| inner && !self.shares(step, false))
                    });
                }
                if flow
                    .callees
                    .first()
                    .is_some_and(|own| own.ends_with("DistributedSampler"))
                {
                    let is_read = self.rank.execution.statement(step).in_line == Some(InLine::Loop);
                    return is_read.then(|| self.here(step, Source::Batch));
                }
                // An object that was made from local data need not have a local attribute.
                if flow.callees.first().is_some_and(|own| is_constructor(own))
                    && !flow
                        .callees
                        .iter()
                        .any(|callee| sources::of_machine(callee).is_some())
                {
                    return None;
                }
                self.of_calls(step, flow)
                    .or_else(|| self.of_operands(step, flow))
            }
        }
    }

    fn of_operands(&mut self, step: StepId, flow: &Flow) -> Option<Origin> {
        let called = self.called_by(step, flow);
        // What is given to a function that shares it comes back agreed.
        if !called.is_empty() && self.shares(step, false) {
            return None;
        }
        let is_over_batches = self.rank.execution.statement(step).in_line == Some(InLine::Loop)
            && self.reads_own_batch(step) == Some(true);
        if is_over_batches {
            return Some(self.here(step, Source::Batch));
        }
        if flow.reads_gradient && self.is_before_reduction(step) {
            return Some(self.here(step, Source::Gradient));
        }
        if flow.lookups.iter().any(|(table, index)| {
            sources::names_the_rank(&index.to_string()) && self.is_array(step, table, MOST_VIEWS)
        }) {
            return Some(self.here(step, Source::Row));
        }
        let read = [
            (&flow.values, Aspect::Value),
            (&flow.measured, Aspect::Length),
            (&flow.optional, Aspect::Presence),
        ];
        let mut paths = read
            .into_iter()
            .flat_map(|(paths, aspect)| paths.iter().map(move |path| (path, aspect)));
        paths
            .find_map(|(path, aspect)| self.of_path(step, path, aspect))
            .or_else(|| {
                called
                    .into_iter()
                    .find_map(|first| self.of_result(first, None, Aspect::Value))
            })
            .or_else(|| self.as_seen(step, flow).filter(|_| flow.is_mask))
    }

    /// Whether the rank has made no call from the start of its last backward pass to a step.
    fn is_before_reduction(&self, step: StepId) -> bool {
        let (execution, Some(log)) = (self.rank.execution, self.rank.job.log(self.rank.trace))
        else {
            return false;
        };
        let mut passes = log
            .marks
            .iter_enumerated()
            .filter(|(_, mark)| matches!(mark.kind, MarkKind::Backward(_)));
        let last = passes.rfind(|&(id, _)| execution.marked[id] < step);
        last.is_some_and(|(id, _)| {
            let since = execution.marked[id]..execution.steps[step].end;
            !log.call_positions
                .indices()
                .any(|call| since.contains(&execution.maker(call)))
        })
    }

    /// A list by rank is mostly a table of roles, and an array is data.
    fn is_array(&self, reader: StepId, path: &Path, depth: usize) -> bool {
        let execution = self.rank.execution;
        let writes = execution.writes(reader, path);
        let (Start::Replaced, Some(&(write, _))) = (writes.start, writes.steps.last()) else {
            return false;
        };
        let flow = &execution.statement(write).flow;
        flow.callees
            .iter()
            .any(|callee| sources::makes_array(callee))
            || (depth > 0
                && flow
                    .values
                    .first()
                    .is_some_and(|own| self.is_array(write, own, depth - 1)))
    }

    fn of_selection(&mut self, step: StepId, flow: &Flow) -> Option<Origin> {
        let execution = self.rank.execution;
        let made_by = |path: &Path| {
            execution
                .writes(step, path)
                .steps
                .first()
                .map(|&(write, _)| execution.statement(write))
        };
        if let Some(Strided {
            data,
            start,
            stride,
        }) = flow.strided.as_deref()
        {
            // Data that was cut or sized to fit divides among any number of ranks.
            let fits = |own: &Statement| {
                own.flow.divides
                    || own.kind == Kind::Branch
                    || stride.values.iter().any(|path| own.reads.contains(path))
                    || stride
                        .callees
                        .iter()
                        .any(|callee| own.flow.callees.contains(callee))
            };
            let is_fitted = stride.values.iter().any(|path| data.contains(path))
                || data
                    .iter()
                    .filter_map(made_by)
                    .any(|own| fits(own) || own.reads.iter().filter_map(made_by).any(fits));
            return self
                .of_flow(step, start, Aspect::Rank)
                .filter(|_| !is_fitted)
                .map(|_| self.here(step, Source::Shard));
        }
        let masks: Vec<&Path> = flow
            .indices
            .iter()
            .filter(|path| made_by(path).is_some_and(|own| own.flow.is_mask))
            .collect();
        masks
            .into_iter()
            .find_map(|mask| self.of_path(step, mask, Aspect::Value))
    }

    fn of_calls(&mut self, step: StepId, flow: &Flow) -> Option<Origin> {
        let generator = self
            .rank
            .execution
            .statement(step)
            .invocations
            .iter()
            .flat_map(|call| &call.arguments)
            .find(|own| own.keyword.as_deref() == Some("generator"));
        let source = flow.callees.iter().find_map(|callee| {
            let is_own_draw = sources::is_draw(callee)
                && match generator {
                    Some(given) => self.is_seeded_by_rank(step, given),
                    None => self.draws_alone(step, callee, flow),
                };
            sources::of_machine(callee).or(is_own_draw.then_some(Source::Random))
        });
        source.map(|source| self.here(step, source))
    }
}
