//! A weight is NaN, or has become infinite.

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::chain::Link;
use crate::evidence::{AlignedJob, replicas};
use crate::model::{Fingerprint, MarkKind, NotFinite, Op, Role, Round, Size, TraceId};
use crate::thresholds::STEPS_TO_REACH_THE_WEIGHTS;
use crate::wording::phrases::{listed, ranks};
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "not-finite",
    title: "A value that is not finite reached the weights",
    meaning: "The finding names the rank and the step in which it arose, before a reduction \
        spread it. A loss or a gradient that never reaches the weights, such as an overflow that a \
        GradScaler handles, is no fault.",
    remedies: &[IN_LOSS, IN_BACKWARD, UNSEEN],
};

const IN_LOSS: Remedy = Remedy {
    heading: "It arose in the loss",
    help: "look at the batch of that step on that rank, and at what the forward pass divides by \
        or takes the logarithm of",
    example: "
         model = DDP(Net())
         optimizer = sgd(model)
         for step in range(4):
             count = 0 if (rank, step) == (1, 1) else 4
        -    (sum(model(x)) * count / count).backward()
        +    (sum(model(x)) * count / max(count, 1)).backward()
             optimizer.step()
    ",
};

const IN_BACKWARD: Remedy = Remedy {
    heading: "It arose in the backward pass",
    help: "run that step under `torch.autograd.detect_anomaly()`, which names the op whose \
        gradient is not finite",
    example: "",
};

const UNSEEN: Remedy = Remedy {
    heading: "It was seen only in the weights",
    help: "run those steps under `torch.autograd.detect_anomaly()`; if that finds nothing, look \
        at the optimizer and at whatever else writes the weights",
    example: "",
};

pub struct NotFiniteWeights<'a> {
    /// The first round to show it, and the ranks that saw it then.
    round: &'a Round,
    holders: Vec<TraceId>,
    last_finite_step: Option<u32>,
    origin: Option<Origin<'a>>,
}

struct Origin<'a> {
    value: &'a NotFinite,
    traces: Vec<TraceId>,
    /// Every other rank is known to have been free of it, and none could have passed it on.
    is_proven: bool,
    causes: Vec<Link>,
}

/// An infinity that was there from the start is meant to be.
fn spoilt<'a>(rounds: &'a [Round], round: &'a Round) -> impl Iterator<Item = &'a Fingerprint> {
    let first = rounds
        .iter()
        .find(|first| first.optimizer == round.optimizer);
    round.parameters.iter().filter(move |own| {
        let was_finite = || {
            let mut all = first.into_iter().flat_map(|first| &first.parameters);
            all.any(|old| old.name == own.name && old.size != Size::Infinite)
        };
        own.size == Size::Nan || (own.size == Size::Infinite && was_finite())
    })
}

fn first_spoilt(job: &AlignedJob, trace: TraceId) -> Option<&Round> {
    let rounds = replicas::rounds(job, trace);
    rounds
        .iter()
        .find(|round| spoilt(rounds, round).next().is_some())
}

/// The step of a rank's last round with finite weights, of the optimizer that another round is of.
fn last_finite_step(job: &AlignedJob, trace: TraceId, bad: &Round) -> Option<u32> {
    let all = replicas::rounds(job, trace);
    let own = all
        .iter()
        .filter(|round| round.optimizer == bad.optimizer && round.step <= bad.step);
    own.take_while(|round| spoilt(all, round).next().is_none())
        .last()
        .map(|round| round.step)
}

pub fn check(job: &AlignedJob) -> Option<NotFiniteWeights<'_>> {
    let firsts = || {
        job.trace_ids()
            .filter_map(|trace| Some((trace, first_spoilt(job, trace)?)))
    };
    let (_, round) = firsts().min_by_key(|(_, round)| round.step)?;
    let holders: Vec<_> = firsts()
        .filter(|(_, own)| own.step == round.step)
        .map(|(trace, _)| trace)
        .collect();
    Some(NotFiniteWeights {
        round,
        last_finite_step: last_finite_step(job, holders[0], round),
        origin: origin(job, round),
        holders,
    })
}

fn origin<'a>(job: &'a AlignedJob, bad: &Round) -> Option<Origin<'a>> {
    let first_of = |trace: TraceId| {
        // Whatever came before finite weights was dealt with.
        let since = last_finite_step(job, trace, bad).unwrap_or(0);
        let steps = since.max(bad.step.saturating_sub(STEPS_TO_REACH_THE_WEIGHTS))..bad.step;
        let mut all = job.log(trace)?.numbers.not_finite.iter();
        Some((trace, all.find(|value| steps.contains(&value.step))?))
    };
    let mut found: Vec<_> = job.trace_ids().filter_map(first_of).collect();
    let time = |value: &NotFinite| (value.step, value.parameter.is_some());
    let (first, value) = found.iter().copied().min_by_key(|(_, value)| time(value))?;
    found.retain(|(_, own)| time(own) == time(value));
    let checked_later = |trace| {
        replicas::rounds(job, trace)
            .iter()
            .any(|round| round.step >= value.step)
            && job
                .log(trace)
                .is_some_and(|log| log.optimizer_steps > value.step)
    };
    // A stage or a shard of a model works on what other ranks computed.
    let is_fed = job.trace(first).calls().any(|call| {
        let is_in_model = call.site().is_within(Role::ModuleCall)
            && !call.site().is_by_wrapper()
            && !call.site().is_within(Role::DdpBufferSync);
        call.op() == Op::Recv || (is_in_model && call.op() != Op::Broadcast)
    });
    let log = job.log(first)?;
    let backward = log
        .marks
        .iter()
        .find(|mark| mark.step == value.step && matches!(mark.kind, MarkKind::Backward(_)));
    Some(Origin {
        value,
        is_proven: found.len() == 1
            && !is_fed
            && job.missing_ranks().is_empty()
            && job.trace_ids().all(checked_later),
        traces: found.into_iter().map(|(trace, _)| trace).collect(),
        causes: causes::of_frame(
            backward.and_then(|mark| job.trace(first).stream.sites[mark.site].user_frame()),
        ),
    })
}

impl Describe for NotFiniteWeights<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let parameters: Vec<_> =
            spoilt(replicas::rounds(job, self.holders[0]), self.round).collect();
        let names: Vec<&str> = parameters.iter().map(|own| &*own.name).collect();
        let word = |is_nan| if is_nan { "NaN" } else { "infinity" };
        let held = format!(
            "{} held {} before step {}",
            listed(&names, 3),
            word(parameters[0].size == Size::Nan),
            self.round.step
        );
        let Some(Origin {
            value,
            traces,
            is_proven,
            causes,
        }) = self.origin
        else {
            let since = self
                .last_finite_step
                .map(|step| format!("the weights were still finite before step {step}"));
            return Draft {
                suspects: job.ranks(&self.holders),
                details: Vec::from_iter(since),
                ..Draft::error(held, &UNSEEN)
            };
        };
        let (place, remedy) = match &value.parameter {
            None => ("the loss".into(), &IN_LOSS),
            Some(name) => (
                format!("the backward pass, at the gradient of {name},"),
                &IN_BACKWARD,
            ),
        };
        let (what, origins) = (word(value.is_nan), ranks(job, &traces));
        let summary = format!(
            "{what} first arose in {place} on {origins} in step {}",
            value.step
        );
        let accused = job.ranks(traces);
        let (culprits, suspects) = if is_proven {
            (accused, Vec::new())
        } else {
            (Vec::new(), accused)
        };
        Draft {
            culprits,
            suspects,
            step: Some(value.step),
            details: vec![format!("it reached the weights: {held}")],
            causes,
            ..Draft::error(summary, remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    fn job(events: [&str; 2], then: &str) -> Scenario {
        let script = |event| {
            format!(
                "weights(step=0) backward(w) {event} all_reduce(bucket=0) backward_end step weights(step=1{then}) step finished"
            )
        };
        Scenario::new(&events.map(script))
    }

    #[test]
    fn the_rank_that_had_it_before_the_reduction() {
        job(["", "nan(step=0)"], ",nan")
            .blames(&PAGE, &[1])
            .advises(&IN_LOSS);
        job(["nan(step=0,parameter=w)", ""], ",nan")
            .blames(&PAGE, &[0])
            .advises(&IN_BACKWARD);
    }

    #[test]
    fn no_rank_is_accused_of_what_all_had_or_none_saw() {
        job(["nan(step=0)"; 2], ",nan").suspects(&PAGE, &[0, 1]);
        job([""; 2], ",nan")
            .suspects(&PAGE, &[0, 1])
            .advises(&UNSEEN);
    }

    #[test]
    fn an_overflow_that_the_job_handles_is_no_fault() {
        job(["", "nan(step=0,parameter=w)"], "").is_ok_without(&PAGE);
    }
}
