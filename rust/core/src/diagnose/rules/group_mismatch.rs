//! Ranks made different groups in the same call of `new_group`.

use crate::diagnose::shared::subject;
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::chain::Link;
use crate::model::CallRef;
use crate::report::Side;
use crate::wording::phrases::others;
use crate::wording::{Page, Remedy, calls, sides};

pub const PAGE: Page = Page {
    kind: "group-mismatch",
    title: "Ranks made different groups in the same call of `new_group`",
    meaning: "torch names groups by counting calls of `new_group`, so ranks that count \
        differently look for each other under different names. It is reported only where a rank \
        is held up by such a group, or uses one. A group that NCCL makes by a split does not hang, \
        but lacks the members that asked for another.",
    remedies: &[FIX],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "call `new_group` for every group on every rank, members or not, in the same order",
    example: "
         for members in ([0, 1], [0, 1, 2]):
        -    if rank in members:
        -        dist.new_group(members)
        +    dist.new_group(members)
         dist.barrier()
    ",
};

pub struct GroupMismatch<'a> {
    sides: &'a [Vec<CallRef>],
    blame: Blame<CallRef>,
    causes: Vec<Link>,
}

pub fn check<'a>(job: &AlignedJob, symptom: &'a Symptom) -> Option<GroupMismatch<'a>> {
    let Kind::DisputedGroup(dispute) = &symptom.kind else {
        return None;
    };
    let blame = Blame::decide(&symptom.history, &dispute.sides, job.missing_ranks().len());
    Some(GroupMismatch {
        sides: &dispute.sides,
        causes: causes::between(&symptom.history, &blame),
        blame,
    })
}

impl Describe for GroupMismatch<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let subject = subject(job, &self.blame);
        let summary = if self.blame.is_tie {
            format!("{subject} passed different members to new_group")
        } else {
            format!(
                "{subject} passed other members to new_group than {} did",
                others(job, &self.blame.rest)
            )
        };
        Draft {
            sides: self.sides.iter().map(|side| made_as(job, side)).collect(),
            causes: self.causes,
            ..Draft::error(summary, &FIX).blaming(job, &self.blame)
        }
    }
}

fn made_as(job: &AlignedJob, side: &[CallRef]) -> Side {
    let text = format!(
        "{} as group {}",
        calls::text(job, side[0]),
        calls::title(job.group_of(side[0]))
    );
    sides::with_wait(job, side, text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn a_rank_that_asks_for_other_members() {
        let (usual, odd) = (
            "new_group(group=1,pending) blocked",
            "new_group(group=2,name=1,pending) blocked",
        );
        Scenario::new(&[usual, usual, odd])
            .groups(&[&[0, 1, 2][..], &[1, 2]])
            .blames(&PAGE, &[2]);
    }

    #[test]
    fn groups_that_hold_no_one_up_are_no_fault() {
        Scenario::new(&[
            "new_group(group=1) finished",
            "new_group(group=2,name=1) finished",
        ])
        .groups(&[[0], [1]])
        .is_ok_without(&PAGE);
    }
}
