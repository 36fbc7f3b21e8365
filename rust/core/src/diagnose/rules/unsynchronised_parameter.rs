//! An optimizer steps a parameter beside synchronised ones, and nothing synchronises it.

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::drift::{self, Drift, Proof};
use crate::wording::phrases::listed;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "unsynchronised-parameter",
    title: "Nothing synchronises one of the optimizer's parameters",
    meaning: "DDP and FSDP reduce only the gradients of what the model held when it was wrapped, so \
        each rank trains its own copy of any other parameter. This is a warning. It is raised once \
        the copies differ, for a parameter that was added to the model later, or that began equal \
        on all ranks, and not as a matrix of zeros, and shares an optimizer with synchronised ones.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "make it part of the model before DDP or FSDP wraps that, or all-reduce its gradient yourself",
    example: "
         net = Net()
        +net.scale = nn.Parameter(torch.ones(()))
        +net.register_forward_hook(lambda net, _, losses: [net.scale * sum(losses)])
         model = DDP(net)
        -net.scale = nn.Parameter(torch.ones(()))
        -net.register_forward_hook(lambda net, _, losses: [net.scale * sum(losses)])
         optimizer = sgd(model)
         for step in range(3):
             sum(model(x * rank)).backward()
             optimizer.step()
    ",
};

pub struct UnsynchronisedParameter<'a>(Drift<'a>);

pub fn check(job: &AlignedJob) -> Option<UnsynchronisedParameter<'_>> {
    let mut drifts = drift::all(job).into_iter();
    drifts
        .find(|drift| drift.proof == Proof::BesideReplicas)
        .map(UnsynchronisedParameter)
}

impl Describe for UnsynchronisedParameter<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let summary = format!(
            "nothing synchronises {}, so each rank trains its own copy",
            listed(&self.0.names, 3)
        );
        let first = self.0.agreed.as_ref().unwrap_or(&self.0.check);
        let mut causes = causes::of_lines([&first.tensor().made_at, &first.round().filled_at]);
        causes.extend(causes::of_step(job, first.0[0].trace, first.round().step));
        Draft {
            suspects: job.ranks(first.traces()),
            step: Some(first.round().step),
            causes,
            ..Draft::warning(summary, &FIX)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn only_copies_that_differ_are_a_fault() {
        let job = |hashes: [u32; 2]| {
            Scenario::new(&hashes.map(|hash| {
                format!("weights(step=0,holders=added,hash={hash},gradient={hash}) step finished")
            }))
        };
        job([1, 2]).suspects(&PAGE, &[0, 1]);
        job([1, 1]).is_ok_without(&PAGE);
    }
}
