//! A rank's GPU stopped finishing work.

use crate::align::Wait;
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::model::CallRef;
use crate::wording::phrases::{agreeing, ranks};
use crate::wording::{Page, Remedy, calls, sides};

pub const PAGE: Page = Page {
    kind: "device-stuck",
    title: "A rank's GPU stopped finishing work",
    meaning: "Its peers finished a collective that needs every member, so it took part; yet it \
        never saw that call end. Or, with TORCH_NCCL_ENABLE_TIMING=1, it never began a call that \
        its peers did. Only a Flight Recorder shows either.",
    remedies: &[FIX, FROM_A_LOG],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "look for a CUDA error or a device-side assert in these ranks' logs, and for Xid \
        messages in their hosts' `dmesg`; if there are Xid messages, take those GPUs out of use",
    example: "",
};

const FROM_A_LOG: Remedy = Remedy {
    heading: "From a log",
    help: "the ranks may have made different calls at that position, of which only some could end, \
        and a log cannot rule that out: rerun under `tracediff run`, which compares them",
    example: "",
};

pub struct DeviceStuck<'a> {
    /// For each such rank, the call that its peers finished and it did not.
    lost: Vec<CallRef>,
    culprits: Vec<CallRef>,
    suspects: Vec<CallRef>,
    wait: &'a Wait,
}

pub fn check<'a>(job: &AlignedJob, symptom: &'a Symptom) -> Option<DeviceStuck<'a>> {
    let Kind::DeviceStopped(absence) = &symptom.kind else {
        return None;
    };
    let lost: Vec<CallRef> = absence
        .absent
        .iter()
        .filter_map(|&trace| job.call_its_device_stopped_at(trace))
        .collect();
    let (culprits, suspects) = lost
        .iter()
        .partition(|&&call| !is_logged(job, call) && is_beyond_doubt(job, call));
    Some(DeviceStuck {
        lost,
        culprits,
        suspects,
        wait: absence.wait,
    })
}

/// A log has too little of a call to rule out that the peers' was of another size.
fn is_logged(job: &AlignedJob, lost: CallRef) -> bool {
    job.trace(lost).shows().only_failures
}

/// A collective that only a few members finish may be a link's fault. Peers that ran on leave no
/// such doubt.
fn is_beyond_doubt(job: &AlignedJob, lost: CallRef) -> bool {
    let (members, seq) = (&job.group_of(lost).members, job.call(lost).seq);
    let finished = members
        .iter()
        .filter(|member| member.completed >= seq)
        .count();
    job.waits.lost[lost.trace].is_none()
        || finished >= members.len() - finished
        || members.iter().any(|member| member.completed > seq)
}

impl Describe for DeviceStuck<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let (lost, gpus) = (ranks(job, &self.lost), agreeing(&self.lost, "GPU", "GPUs"));
        let (summary, remedy) = if is_logged(job, self.lost[0]) {
            (
                format!("{lost} timed out in a collective that other ranks got past"),
                &FROM_A_LOG,
            )
        } else {
            (format!("the {gpus} of {lost} stopped finishing work"), &FIX)
        };
        let is_unbegun = |call: CallRef| job.waits.lost[call.trace].is_none();
        let mut sides = sides::grouped(job, &self.lost, |call| {
            if is_unbegun(call) {
                format!(
                    "issued {}, which its GPU never began",
                    calls::text(job, call)
                )
            } else {
                format!(
                    "never finished {}, which its peers did",
                    calls::text(job, call)
                )
            }
        });
        let peers = if is_unbegun(self.lost[0]) {
            "began"
        } else {
            "went on, to wait in"
        };
        let went_on = format!("{peers} {}", calls::with_group(job, self.wait.first()));
        sides.push(sides::with_wait(job, &self.wait.waiters, went_on));
        Draft {
            culprits: job.ranks(self.culprits),
            suspects: job.ranks(self.suspects),
            collective: calls::collective(job, self.lost[0]),
            sides,
            causes: causes::on_stack(job, &self.lost),
            ..Draft::error(summary, remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn its_peers_finished_what_it_did_not() {
        let ahead = "all_reduce all_reduce all_reduce(pending)";
        Scenario::of_dumps(&[
            ahead,
            ahead,
            "all_reduce all_reduce(pending) all_reduce(pending)",
        ])
        .blames(&PAGE, &[2]);
    }
}
