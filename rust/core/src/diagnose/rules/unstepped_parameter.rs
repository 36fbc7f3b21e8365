//! A parameter gets gradients and no step changes it, or an optimizer steps with no gradient at all.

use indexmap::IndexMap;

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::{AlignedJob, replicas};
use crate::model::{Fingerprint, Round, TensorRole, TraceId, When};
use crate::report::Severity;
use crate::thresholds::CHECKS_FOR_A_HABIT;
use crate::wording::phrases::listed;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "unstepped-parameter",
    title: "What gets a gradient is not what the optimizer steps",
    meaning: "An optimizer keeps the tensors that it was given. If the model gets others later, from \
        sharding, a new head or an adapter, they are never trained. It is an error if the steps \
        change nothing at all, and a warning if they leave a part out. If they leave out most of \
        the model, which is one way to freeze it, it is a note.",
    remedies: &[REPLACED, LEFT_OUT, NO_GRADIENT],
};

const REPLACED: Remedy = Remedy {
    heading: "The optimizer holds parameters that were replaced",
    help: "build the optimizer last, after all that shards the model or replaces a part of it",
    example: "
         net = Net()
        -optimizer = sgd(net)
         net.text = nn.Linear(8, 4)
        +optimizer = sgd(net)
         model = DDP(net)
         for step in range(4):
             sum(model(x)).backward()
             optimizer.step()
    ",
};

const LEFT_OUT: Remedy = Remedy {
    heading: "The optimizer was not given it",
    help: "give it to the optimizer; or, if it is not to be trained, call `requires_grad_(False)` on \
        it, which also saves its gradient",
    example: "",
};

const NO_GRADIENT: Remedy = Remedy {
    heading: "Nothing has a gradient at the step",
    help: "call `zero_grad` before `backward` or after `step`, and not between them; and see that \
        the loss depends on what the optimizer holds",
    example: "",
};

/// One tensor over a rank's rounds.
struct History<'a> {
    first: &'a Fingerprint,
    round: &'a Round,
    checks: usize,
    gradients: usize,
    is_stepped: bool,
    has_changed: bool,
    was_frozen: bool,
}

pub struct UnsteppedParameter<'a> {
    trace: TraceId,
    round: &'a Round,
    unstepped: Vec<&'a Fingerprint>,
    /// What the optimizer holds, no module does, and never has a gradient.
    replaced: usize,
    severity: Severity,
    traces: Vec<TraceId>,
}

fn histories(job: &AlignedJob, trace: TraceId) -> Vec<History<'_>> {
    let mut all: IndexMap<(u32, bool), History> = IndexMap::new();
    for round in replicas::rounds(job, trace)
        .iter()
        .filter(|round| round.when == When::Step)
    {
        for own in round
            .tensors
            .iter()
            .filter(|own| !own.role.is_buffer() && own.hashes.is_none())
        {
            let fresh = History {
                first: own,
                round,
                checks: 0,
                gradients: 0,
                is_stepped: false,
                has_changed: false,
                was_frozen: own.role == TensorRole::Fixed,
            };
            let history = all.entry((own.track, round.is_whole)).or_insert(fresh);
            history.checks += usize::from(own.role != TensorRole::Fixed);
            history.gradients +=
                usize::from(own.gradient.is_some() && own.role != TensorRole::Fixed);
            history.is_stepped |= own.role.is_stepped();
            history.has_changed |= own.weights.distance(&history.first.weights) > 0.0;
        }
    }
    all.into_values().collect()
}

fn of_rank(job: &AlignedJob, trace: TraceId) -> Option<UnsteppedParameter<'_>> {
    let all = histories(job, trace);
    let steady = || all.iter().filter(|own| own.checks >= CHECKS_FOR_A_HABIT);
    // Such copies are written back, and in half precision a small step may change nothing.
    if all.iter().any(|own| {
        own.first.role == TensorRole::Loose && own.gradients > 0 && own.first.elements > 1
    }) {
        return None;
    }
    let is_unstepped =
        |own: &&History| own.gradients == own.checks && !own.is_stepped && !own.has_changed;
    let unstepped: Vec<&History> = steady().filter(is_unstepped).collect();
    let is_idle = |own: &&History| own.is_stepped && own.gradients == 0 && !own.has_changed;
    let replaced = steady()
        .filter(is_idle)
        .filter(|own| own.first.role == TensorRole::Loose)
        .count();
    let elements = |all: &mut dyn Iterator<Item = &History>| {
        all.map(|own| own.first.elements as f64).sum::<f64>()
    };
    let trained = elements(
        &mut all
            .iter()
            .filter(|own| own.has_changed || own.is_stepped && own.gradients > 0),
    );
    let has_backward = job
        .log(trace)?
        .marks
        .iter()
        .any(|mark| matches!(mark.kind, crate::model::MarkKind::Backward(_)));
    let (first, severity) = match unstepped.first() {
        Some(first) if trained == 0.0 => (*first, Severity::Error),
        // What was unfrozen is meant to be trained.
        Some(first)
            if replaced > 0
                || first.was_frozen
                || elements(&mut unstepped.iter().copied()) < trained =>
        {
            (*first, Severity::Warning)
        }
        Some(first) => (*first, Severity::Note),
        None => (
            steady()
                .find(is_idle)
                .filter(|_| trained == 0.0 && has_backward)?,
            Severity::Warning,
        ),
    };
    Some(UnsteppedParameter {
        trace,
        round: first.round,
        unstepped: unstepped.iter().map(|own| own.first).collect(),
        replaced,
        severity,
        traces: Vec::new(),
    })
}

pub fn check(job: &AlignedJob) -> Option<UnsteppedParameter<'_>> {
    let all: Vec<_> = job
        .trace_ids()
        .filter_map(|trace| of_rank(job, trace))
        .collect();
    let traces = all.iter().map(|found| found.trace).collect();
    all.into_iter()
        .min_by_key(|found| found.severity)
        .map(|found| UnsteppedParameter { traces, ..found })
}

impl Describe for UnsteppedParameter<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let names: Vec<&str> = self.unstepped.iter().map(|own| &*own.name).collect();
        let mut causes = causes::of_lines([&self.round.filled_at]);
        causes.extend(causes::of_lines(
            self.unstepped.first().map(|own| &own.made_at),
        ));
        let (summary, remedy) = if names.is_empty() {
            causes.splice(..0, causes::of_step(job, self.trace, self.round.step));
            (
                "the optimizer's steps change nothing, since none of its parameters has a gradient"
                    .into(),
                &NO_GRADIENT,
            )
        } else {
            let verb = if names.len() == 1 {
                "gets gradients, and no optimizer steps it"
            } else {
                "get gradients, and no optimizer steps them"
            };
            (
                format!("{} {verb}", listed(&names, 3)),
                if self.replaced > 0 {
                    &REPLACED
                } else {
                    &LEFT_OUT
                },
            )
        };
        let replaced = (self.replaced > 0).then(|| {
            format!(
                "the optimizer holds {} that no module has any longer",
                crate::wording::phrases::plural(self.replaced, "parameter")
            )
        });
        Draft {
            suspects: job.ranks(&self.traces),
            step: Some(self.round.step),
            details: Vec::from_iter(replaced),
            causes,
            ..Draft::new(self.severity, summary, remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn a_parameter_that_something_else_changes_is_no_fault() {
        let job = |values: [u32; 3]| {
            let rounds = (0..).zip(values).map(|(step, value)| {
                format!("weights(step={step},role=unstepped,hash={value},gradient=1) step ")
            });
            Scenario::new(&[rounds.collect::<String>() + "finished"])
        };
        job([1, 1, 1]).finds(&PAGE).advises(&LEFT_OUT);
        job([1, 2, 3]).is_ok_without(&PAGE);
    }
}
