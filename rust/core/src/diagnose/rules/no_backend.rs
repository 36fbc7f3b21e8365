//! A tensor is on a device for which its group has no backend.

use crate::diagnose::symptoms::Symptom;
use crate::diagnose::symptoms::failure::FailedRanks;
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::{CallRef, Ending, Frame, Role, TorchError, Unranked, torch_error};
use crate::report::Side;
use crate::wording::{Page, Remedy, calls, sides};

pub const PAGE: Page = Page {
    kind: "no-backend",
    title: "A tensor is on a device for which its group has no backend",
    meaning: "torch says `No backend type associated with device type cpu`. Where all ranks fail \
        alike, none is blamed.",
    remedies: &[FIX, IN_TORCHMETRICS],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "move the tensor to the GPU first, or give the group a CPU backend too: \
        `backend=\"cpu:gloo,cuda:nccl\"`",
    example: r#"
        -group = dist.new_group(backend="cuda:gloo")
        +group = dist.new_group(backend="cpu:gloo,cuda:gloo")
         dist.all_reduce(x, group=group)
    "#,
};

const IN_TORCHMETRICS: Remedy = Remedy {
    heading: "In torchmetrics",
    help: "keep the metric's state on the GPU (`metric.to(device)`, and no `compute_on_cpu`), or \
        give it `process_group=dist.new_group(backend=\"gloo\")`, or start with \
        `backend=\"cpu:gloo,cuda:nccl\"`",
    example: r#"
         from torchmetrics import MeanMetric
        -metric = MeanMetric(process_group=dist.new_group(backend="cuda:gloo"))
        +metric = MeanMetric(process_group=dist.new_group(backend="gloo"))
         metric.update(x)
         metric.compute()
    "#,
};

pub enum NoBackend<'a> {
    Ranked(FailedRanks<'a>),
    Unranked(&'a Unranked),
}

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<NoBackend<'a>> {
    let ranked = symptom
        .failure_with(lacked_a_backend)
        .map(NoBackend::Ranked);
    ranked.or_else(|| {
        symptom
            .unranked_with(|ending| lacked_a_backend(Some(ending)))
            .map(NoBackend::Unranked)
    })
}

fn lacked_a_backend(ending: Option<&Ending>) -> bool {
    ending.and_then(|ending| torch_error(ending.message())) == Some(TorchError::NoBackend)
}

impl Describe for NoBackend<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        const WHAT: &str = "passed a tensor to a group that has no backend for its device";
        let failed = match self {
            Self::Ranked(failed) => failed,
            Self::Unranked(process) => return process.draft(job, WHAT, remedy(&process.stack)),
        };
        let first = failed.failure.failed[0];
        if let Some((call, reason)) = job.log(first).and_then(|log| log.rejections.last()) {
            with_call(job, failed, CallRef::new(first, *call), reason)
        } else {
            failed.draft(job, WHAT, remedy(job.stack(first)))
        }
    }
}

fn remedy(stack: &[Frame]) -> &'static Remedy {
    if stack.iter().any(|frame| frame.is(Role::Torchmetrics)) {
        &IN_TORCHMETRICS
    } else {
        &FIX
    }
}

fn with_call(job: &AlignedJob, failed: FailedRanks, refused: CallRef, reason: &str) -> Draft {
    let call = job.call(refused);
    let (device, group) = (
        &call.signature().device,
        calls::title(job.group_of(refused)),
    );
    let summary = format!(
        "{} passed a {device} tensor to group {group}, which has no backend for that device",
        failed.subject(job)
    );
    let text = format!(
        "{} on {device}: {}",
        calls::text(job, refused),
        sides::reason(reason)
    );
    let alike = failed
        .failure
        .failed
        .iter()
        .filter(|&trace| lacked_a_backend(job.trace(trace).ending.as_ref()));
    Draft {
        summary,
        collective: calls::collective(job, refused),
        sides: vec![Side {
            ranks: job.ranks(alike),
            ..sides::side(job, &[refused], text)
        }],
        details: vec![format!(
            "the group's backends are {}",
            job.trace(refused).groups[call.group].backend
        )],
        ..failed.draft(job, "", remedy(job.stack(refused)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    const REFUSED: &str = "all_reduce(rejected) raised(No_backend_type_associated)";

    #[test]
    fn ranks_that_all_fail_alike_are_not_blamed() {
        Scenario::new(&[REFUSED; 2])
            .suspects(&PAGE, &[0, 1])
            .advises(&FIX);
    }

    #[test]
    fn a_metric_gets_help_of_its_own() {
        Scenario::new(&[
            &format!("in(torchmetrics/metric.py,sync) {REFUSED}"),
            "all_reduce lost_peers",
        ])
        .blames(&PAGE, &[0])
        .advises(&IN_TORCHMETRICS);
    }
}
