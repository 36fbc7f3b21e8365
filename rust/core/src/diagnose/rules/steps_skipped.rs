//! Step after step is skipped because of values that are not finite, so training has stopped.

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::not_finite::{self, Skipped};
use crate::wording::{Page, Remedy, numbers};

pub const PAGE: Page = Page {
    kind: "steps-skipped",
    title: "The job skips every step, since its gradients are not finite",
    meaning: "A GradScaler, or a guard of your own, skips a step whose gradients are not finite. If \
        that goes on to the end, the job runs and learns nothing. The finding names the rank on \
        which the values arose.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "a smaller loss scale does not cure this: look at that rank's batches from that step on, and \
        at what overflows in the forward pass",
    example: "
         model, scaler = DDP(Net()), torch.amp.GradScaler('cpu', init_scale=1.0)
         optimizer = sgd(model)
         for step in range(12):
             optimizer.zero_grad()
             count = 0 if rank == 1 and step > 1 else 4
        -    scaler.scale(sum(model(x / count))).backward()
        +    scaler.scale(sum(model(x / max(count, 1)))).backward()
             scaler.step(optimizer)
             scaler.update()
    ",
};

pub struct StepsSkipped<'a>(Skipped<'a>);

pub fn check(job: &AlignedJob) -> Option<StepsSkipped<'_>> {
    not_finite::skipped_steps(job).map(StepsSkipped)
}

impl Describe for StepsSkipped<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let Skipped { origin, passes } = self.0;
        let summary = format!("from step {} on, every step was skipped", origin.value.step);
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
            details: vec![
                numbers::origin(job, &origin),
                format!(
                    "{passes} backward passes were not finite, and the weights did not change again"
                ),
            ],
            causes: causes::of_frame(origin.backward_call(job)),
            ..Draft::error(summary, &FIX)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn a_few_skipped_steps_are_no_fault_and_many_are() {
        let job = |passes: u32| {
            let skipped = (1..=passes).map(|step| {
                format!("backward(w) nan(step={step}) all_reduce(size=100) backward_end ")
            });
            let start = "backward(w) all_reduce(size=100) backward_end weights(step=0,hash=1) step";
            Scenario::new(&vec![
                format!(
                    "{start} {} finished",
                    skipped.collect::<String>()
                );
                2
            ])
        };
        job(12).finds(&PAGE);
        job(2).is_ok_without(&PAGE);
    }
}
