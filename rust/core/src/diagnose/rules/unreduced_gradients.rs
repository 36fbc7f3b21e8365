//! An optimizer stepped on DDP's parameters, though no collective had touched their latest
//! gradients.

use std::mem::take;

use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::chain::{self, Link};
use crate::evidence::{AlignedJob, SharedHistory, drift};
use crate::model::{
    CallRef, Event, EventLog, InTrace, Mark, MarkId, MarkKind, Op, Point, Purpose, Trace, TraceId,
    total_elements,
};
use crate::thresholds::{LARGEST_SCALAR, MODEL_PARTS_FOR_RESYNC};
use crate::wording::phrases::{plural, ranks};
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "unreduced-gradients",
    title: "An optimizer stepped on gradients that DDP had not reduced",
    meaning: "Each rank then applies its own gradient, and the replicas drift apart with no \
        error. This is a warning, and an error once their weights are seen to differ. It is not \
        raised where the job reduces gradients or averages parameters itself, or has a \
        communication hook.",
    remedies: &[BYPASSED, SWITCHED_OFF, ON_SOME_RANKS],
};

const BYPASSED: Remedy = Remedy {
    heading: "The forward pass went round DDP",
    help: "call the DDP wrapper, not `model.module`",
    example: "
         model = DDP(Net())
         optimizer = sgd(model)
         for step in range(4):
        -    sum(model.module(x * rank)).backward()
        +    sum(model(x * rank)).backward()
             optimizer.step()
    ",
};

const SWITCHED_OFF: Remedy = Remedy {
    heading: "DDP ran the forward pass, and reduced nothing",
    help: "run the last forward and backward pass before each step outside `no_sync()`",
    example: "",
};

const ON_SOME_RANKS: Remedy = Remedy {
    heading: "The other ranks did reduce",
    help: "every rank must run the backward pass that synchronises; to leave a batch out, \
        decide so on all ranks together, or run backward on a finite loss with a weight of 0",
    example: "",
};

pub struct UnreducedGradients<'a> {
    traces: Vec<TraceId>,
    /// The rank that did it first, and all its steps of this kind.
    first: TraceId,
    steps: Vec<Step<'a>>,
    /// Why it differed from a rank that reduced, if one did.
    chain: Option<Vec<Link>>,
    /// The line of a forward pass that went round DDP.
    bypass: Option<Link>,
}

struct Step<'a> {
    mark: &'a Mark,
    position: usize,
    backward: (MarkId, &'a Mark),
    went_through_ddp: bool,
    /// The job reduced more than a scalar by itself, as it would with compressed gradients.
    reduced_something: bool,
}

pub fn check(job: &AlignedJob) -> Option<UnreducedGradients<'_>> {
    job.world_size.filter(|&size| size > 1)?;
    let all = job.traces.iter_enumerated();
    let mut found: Vec<_> = all
        .map(|(id, trace)| (id, unreduced_steps(trace)))
        .collect();
    found.retain(|(_, steps)| !steps.is_empty());
    let traces: Vec<_> = found.iter().map(|(trace, _)| *trace).collect();
    let (first, steps) = found
        .into_iter()
        .min_by_key(|(_, steps)| steps[0].mark.step)?;
    let step = steps[0].mark.step;
    if (steps[0].reduced_something && !drift::drifted_after(job, step))
        || drift::came_together_after(job, step)
    {
        return None;
    }
    let chain = chain(job, &traces, first, &steps[0]);
    let bypass = Some(&steps[0])
        .filter(|step| !step.went_through_ddp)
        .and_then(|step| chain::of_bypass(job, first, step.backward.0));
    Some(UnreducedGradients {
        traces,
        first,
        steps,
        chain,
        bypass,
    })
}

/// The ranks are compared at the reduction that the others made, and the next call of the first.
fn chain(job: &AlignedJob, traces: &[TraceId], first: TraceId, step: &Step) -> Option<Vec<Link>> {
    let others = job.trace_ids().filter(|trace| !traces.contains(trace));
    let reduction = |trace: TraceId| {
        let mut calls = job.trace(trace).calls();
        let found = calls.find(|call| {
            call.step == step.mark.step
                && matches!(call.site().purpose, Some(Purpose::DdpBucket { .. }))
        });
        Some(Point::Call(CallRef::new(trace, found?.id)))
    };
    let rest: Vec<Point> = others.filter_map(reduction).collect();
    let log = job.log(first).filter(|_| !rest.is_empty())?;
    let next = job
        .trace(first)
        .calls()
        .find(|call| log.position(call.id) > step.position);
    let own = next.map_or(first.point(), |call| {
        Point::Call(CallRef::new(first, call.id))
    });
    let history = SharedHistory::new(job, rest.iter().copied().chain([own]));
    let links = causes::between(&history, &Blame::against(vec![own], rest));
    Some(causes::chain(&links).cloned().collect())
}

fn unreduced_steps(trace: &Trace) -> Vec<Step<'_>> {
    let is_judged =
        |log: &&EventLog| !log.setup.comm_hook && log.graphs.iter().any(|graph| graph.replicated);
    let Some(log) = trace.log.as_deref().filter(is_judged) else {
        return Vec::new();
    };
    let (mut steps, mut unreduced, mut went_through_ddp) = (Vec::new(), None, false);
    // The elements of the last such step, and those that the job has reduced by itself since any
    // step.
    let (mut stepped, mut averaged) = (None, 0u64);
    let is_model =
        |averaged: u64, elements| averaged.saturating_mul(MODEL_PARTS_FOR_RESYNC) >= elements;
    for (position, event) in log.events.iter().enumerate() {
        match *event {
            Event::Call(id) if matches!(trace.call(id).op(), Op::AllReduce | Op::ReduceScatter) => {
                let elements = total_elements(trace.call(id).signature().payload());
                if trace.call(id).site().purpose.is_some() {
                    unreduced = None;
                } else if elements > LARGEST_SCALAR {
                    averaged = averaged.saturating_add(elements);
                }
                // Local SGD steps alone on purpose, and then averages as much data as the model
                // holds.
                if stepped.is_some_and(|stepped| is_model(averaged, stepped)) {
                    return Vec::new();
                }
            }
            Event::Mark(id) => match (&log.marks[id], log.marks[id].kind) {
                (_, MarkKind::Forward) => went_through_ddp = true,
                (mark, MarkKind::Backward(graph)) if log.graphs[graph].replicated => {
                    unreduced = Some((id, mark));
                }
                (
                    mark,
                    MarkKind::Step {
                        replicated_elements: elements @ 1..,
                    },
                ) => {
                    let (averaged, went_through_ddp) =
                        (take(&mut averaged), take(&mut went_through_ddp));
                    if let Some(backward) =
                        unreduced.take().filter(|_| !is_model(averaged, elements))
                    {
                        steps.push(Step {
                            mark,
                            position,
                            backward,
                            went_through_ddp,
                            reduced_something: averaged > 0,
                        });
                        stepped = Some(elements);
                    }
                }
                _ => {}
            },
            _ => {}
        }
    }
    steps
}

impl Describe for UnreducedGradients<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let (step, is_every_rank) = (&self.steps[0], self.traces.len() == job.traces.len());
        let subject = if is_every_rank {
            "every rank".into()
        } else {
            ranks(job, &self.traces)
        };
        let number = step.mark.step;
        let summary = format!(
            "{subject} stepped the optimizer on gradients that DDP had not reduced, first in step \
                {number}"
        );
        let remedy = match (step.went_through_ddp, &self.chain) {
            (false, _) => &BYPASSED,
            (true, Some(_)) => &ON_SOME_RANKS,
            (true, None) => &SWITCHED_OFF,
        };
        let place = |mark: &Mark| {
            causes::of_frame(job.trace(self.first).stream.sites[mark.site].user_frame())
        };
        let (count, named) = (plural(self.steps.len(), "step"), job.ranks(self.traces));
        let (culprits, suspects) = if is_every_rank {
            (Vec::new(), named)
        } else {
            (named, Vec::new())
        };
        let draft = Draft {
            culprits,
            suspects,
            step: Some(number),
            details: vec![format!(
                "this happened in {count} on rank {}",
                job.rank(self.first)
            )],
            causes: [
                self.chain.unwrap_or_default(),
                Vec::from_iter(self.bypass),
                place(step.backward.1),
                place(step.mark),
            ]
            .concat(),
            ..Draft::warning(summary, remedy)
        };
        draft.error_if_replicas_parted(job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn a_step_with_no_reduction_before_it() {
        Scenario::new(&["backward(weight) backward_end all_reduce 1>6 step finished"; 2])
            .suspects(&PAGE, &[0, 1])
            .at_line(1)
            .advises(&BYPASSED);
    }

    #[test]
    fn a_metric_beside_them_hides_nothing() {
        let script = |hash| {
            format!(
                "forward backward(weight) backward_end all_reduce(size=2) step weights(step=1,hash={hash}) step finished"
            )
        };
        Scenario::new(&[1, 2].map(script))
            .suspects(&PAGE, &[0, 1])
            .advises(&SWITCHED_OFF);
    }

    #[test]
    fn reducing_by_hand_and_averaging_afterwards_are_no_fault() {
        for rest in ["all_reduce(size=100) step", "step all_reduce(size=100)"] {
            Scenario::new(&vec![
                format!(
                    "backward(weight) backward_end {rest} finished"
                );
                2
            ])
            .is_ok_without(&PAGE);
        }
    }
}
