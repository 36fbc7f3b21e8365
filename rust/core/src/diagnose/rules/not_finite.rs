//! A weight is NaN, or has become infinite.

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::not_finite::{self, Origin, Spoilt};
use crate::model::Size;
use crate::report::Severity;
use crate::wording::phrases::listed;
use crate::wording::{Page, Remedy, numbers};

pub const PAGE: Page = Page {
    kind: "not-finite",
    title: "A value that is not finite reached the weights",
    meaning: "The finding names the rank and the step in which it arose, before a reduction \
        spread it. If the weights are finite at the end, because the job dropped the gradient or \
        went back to earlier weights, it is a note. An overflow of the gradients that a GradScaler \
        handles is not reported.",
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
    spoilt: Option<Spoilt<'a>>,
    origin: Option<Origin<'a>>,
}

pub fn check(job: &AlignedJob) -> Option<NotFiniteWeights<'_>> {
    let spoilt = not_finite::in_weights(job);
    let origin = match &spoilt {
        Some(spoilt) => not_finite::origin_of(job, spoilt),
        None if not_finite::skipped_steps(job).is_some() => return None,
        None => Some(not_finite::first_bad_loss(job)?),
    };
    Some(NotFiniteWeights { spoilt, origin })
}

impl Describe for NotFiniteWeights<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let held = self.spoilt.as_ref().map(|Spoilt { tensors, round, .. }| {
            let names: Vec<&str> = tensors.iter().map(|own| &*own.name).collect();
            let value = numbers::not_finite(tensors[0].size == Size::Nan);
            format!(
                "{} held {value} {}",
                listed(&names, 3),
                numbers::moment(round)
            )
        });
        let has_recovered = self
            .spoilt
            .as_ref()
            .is_none_or(|spoilt| spoilt.has_recovered);
        let severity = if has_recovered {
            Severity::Note
        } else {
            Severity::Error
        };
        let recovery =
            has_recovered.then(|| "the weights were finite at the last check".to_owned());
        let Some(origin) = self.origin else {
            let since = self
                .spoilt
                .as_ref()
                .and_then(|spoilt| spoilt.last_finite_step);
            let since =
                since.map(|step| format!("the weights were still finite before step {step}"));
            return Draft {
                suspects: job.ranks(self.spoilt.iter().flat_map(|spoilt| &spoilt.traces)),
                details: since.into_iter().chain(recovery).collect(),
                ..Draft::new(severity, held.unwrap_or_default(), &UNSEEN)
            };
        };
        let remedy = if origin.value.parameter.is_none() {
            &IN_LOSS
        } else {
            &IN_BACKWARD
        };
        let accused = job.ranks(&origin.traces);
        let (culprits, suspects) = if origin.is_proven {
            (accused, Vec::new())
        } else {
            (Vec::new(), accused)
        };
        Draft {
            culprits,
            suspects,
            step: Some(origin.value.step),
            details: held
                .map(|held| format!("it reached the weights: {held}"))
                .into_iter()
                .chain(recovery)
                .collect(),
            causes: causes::of_frame(origin.backward_call(job)),
            ..Draft::new(severity, numbers::origin(job, &origin), remedy)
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
