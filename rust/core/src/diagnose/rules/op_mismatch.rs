//! Members of a group issued different collectives at the same position.

use crate::diagnose::symptoms::Symptom;
use crate::diagnose::symptoms::mismatch::Disagreement;
use crate::diagnose::{Describe, Draft};
use crate::evidence::{AlignedJob, SharedHistory};
use crate::model::{CallRef, Difference, MarkKind, Role};
use crate::wording::{Page, control_flow};

pub const PAGE: Page = Page {
    kind: "op-mismatch",
    title: "Members of a group issued different collectives at the same position",
    meaning: "Each waits for the others to join its own call, so the job hangs or the backend \
        aborts. Calls of one op count as different where they come from unrelated lines and their \
        arguments differ. The help below follows from the finding's chain, and other kinds of \
        finding give it too.",
    remedies: control_flow::REMEDIES,
};

pub struct OpMismatch<'a> {
    disagreement: Disagreement<'a>,
    evaluates_through_ddp: bool,
}

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<OpMismatch<'a>> {
    let disagreement = symptom.disagreement_on(Difference::Op)?;
    let evaluates_through_ddp = disagreement
        .calls
        .sides
        .iter()
        .any(|side| syncs_buffers_to_evaluate(&symptom.history, side[0]));
    Some(OpMismatch {
        disagreement,
        evaluates_through_ddp,
    })
}

/// Only forward passes that track gradients are marked.
fn syncs_buffers_to_evaluate(history: &SharedHistory, call: CallRef) -> bool {
    history.job.call(call).site().is_within(Role::DdpBufferSync)
        && history
            .last_stretch(call)
            .is_some_and(|last| last.count_marks(|kind| kind == MarkKind::Forward) == 0)
}

impl Describe for OpMismatch<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let draft =
            self.disagreement
                .draft(job, "which collective comes next", &control_flow::NO_LINK);
        if !self.evaluates_through_ddp {
            return draft.with_help_from_chain(job);
        }
        let detail =
            "the broadcast is DDP's, which sends the model's buffers before a forward pass";
        Draft {
            details: vec![detail.into()],
            remedy: &control_flow::EVALUATES_THROUGH_DDP,
            ..draft
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn two_ranks_without_a_past_are_a_tie() {
        Scenario::new(&["all_reduce blocked", "barrier blocked"]).suspects(&PAGE, &[0, 1]);
    }

    #[test]
    fn of_two_ranks_the_one_that_left_its_baseline_is_the_culprit() {
        let past = "all_reduce all_gather all_reduce all_gather all_reduce";
        Scenario::new(&[
            format!("{past} all_gather blocked"),
            format!("{past} barrier blocked"),
        ])
        .blames(&PAGE, &[1])
        .says("rank 1 disagreed with rank 0 on which collective comes next");
    }

    #[test]
    fn a_majority_outweighs_a_baseline() {
        let scripts = ["barrier", "all_reduce", "barrier"]
            .map(|last| format!("all_reduce all_reduce all_reduce {last} blocked"));
        Scenario::new(&scripts).blames(&PAGE, &[1]);
    }

    #[test]
    fn a_branch_that_only_prints_is_no_cause() {
        let source = "if rank == 0:\n    print(step)\nall_reduce(x)\n";
        Scenario::new(&[
            "1>2 2>3 barrier blocked",
            "1>3 all_reduce blocked",
            "1>3 all_reduce blocked",
        ])
        .source(source)
        .blames(&PAGE, &[0])
        .at_line(3);
    }

    #[test]
    fn a_break_skips_the_collective() {
        let source = concat!(
            "for step in steps:\n",
            "    if loss < goal:\n",
            "        break\n",
            "    all_reduce(x)\n",
            "barrier()\n",
        );
        let (going_on, stopping) = ("1>2 2>4 all_reduce blocked", "1>2 2>3 3>5 barrier blocked");
        Scenario::new(&[going_on, going_on, stopping])
            .source(source)
            .blames(&PAGE, &[2])
            .at_line(2)
            .advises(&control_flow::SKIPPED_CALL);
    }

    #[test]
    fn a_caught_exception_points_at_its_handler() {
        let source = "try:\n    load()\n    all_reduce(x)\nexcept OSError:\n    barrier()\n";
        let (usual, catching) = (
            "1>2 2>3 all_reduce blocked",
            "1>2 throw(OSError) 2>4 4>5 barrier blocked",
        );
        Scenario::new(&[usual, catching, usual])
            .source(source)
            .blames(&PAGE, &[1])
            .at_line(4)
            .advises(&control_flow::CAUGHT_EXCEPTION);
    }
}
