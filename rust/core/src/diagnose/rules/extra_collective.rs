//! Some ranks issued a collective that the others never did.

use crate::diagnose::shared::subject;
use crate::diagnose::symptoms::absence::{Absence, Idle};
use crate::diagnose::symptoms::leftover::Unanswered;
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::chain::Link;
use crate::model::CallRef;
use crate::wording::phrases::others;
use crate::wording::{Page, Remedy, calls, control_flow, sides};

pub const PAGE: Page = Page {
    kind: "extra-collective",
    title: "Some ranks issued a collective that the others never did",
    meaning: "The others finished, or left the loop or the branch that holds the call. For a send \
        that no one received and nothing waited on, this is a warning.",
    remedies: &[control_flow::NO_LINK, UNRECEIVED_SEND],
};

const UNRECEIVED_SEND: Remedy = Remedy {
    heading: "A send is never received",
    help: "receive this message on its peer, or do not send it",
    example: "",
};

pub struct ExtraCollective<'a> {
    case: Case<'a>,
    causes: Vec<Link>,
}

enum Case<'a> {
    OthersFinished(&'a Absence<'a>, &'a Blame),
    OthersWentPast(&'a Absence<'a>, &'a Blame),
    OthersAreIdle(&'a Idle<'a>),
    NotWaitedFor(&'a Unanswered),
    UnreceivedSend(CallRef),
}

pub fn check<'a>(
    job: &AlignedJob,
    Symptom { kind, history, .. }: &'a Symptom,
) -> Option<ExtraCollective<'a>> {
    let (case, causes) = match kind {
        Kind::Finished(absence, blame) if blame.is_against_calls() => (
            Case::OthersFinished(absence, blame),
            causes::between(history, blame),
        ),
        Kind::GonePast(absence, blame) => (
            Case::OthersWentPast(absence, blame),
            causes::between(history, blame),
        ),
        Kind::Idle(idle) if idle.blame.is_against_calls() => {
            (Case::OthersAreIdle(idle), idle.causes(history))
        }
        Kind::Unanswered(call) if call.blame.is_against_calls() => (
            Case::NotWaitedFor(call),
            causes::between(history, &call.blame),
        ),
        Kind::UnreceivedSend(send) => (Case::UnreceivedSend(*send), causes::on_stack(job, &[send])),
        _ => return None,
    };
    Some(ExtraCollective { case, causes })
}

impl Describe for ExtraCollective<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let draft = match self.case {
            Case::OthersFinished(absence, blame) => {
                let summary = format!(
                    "{} issued {} after {} had finished",
                    subject(job, blame),
                    absence.op(job),
                    others(job, &blame.rest)
                );
                absence.draft_finished(job, &summary, blame, &control_flow::NO_LINK)
            }
            Case::OthersWentPast(absence, blame) => {
                let summary = format!(
                    "{} issued {} where {} had gone on without it",
                    subject(job, blame),
                    absence.op(job),
                    others(job, &blame.rest)
                );
                let mut draft = absence.draft(job, &summary, blame, &control_flow::NO_LINK);
                let whereabouts = |trace| sides::whereabouts(job, trace);
                draft
                    .sides
                    .extend(sides::grouped(job, &absence.absent, whereabouts));
                draft
            }
            Case::OthersAreIdle(idle) => {
                let summary = format!(
                    "{} issued {}, and no other rank did",
                    subject(job, &idle.blame),
                    idle.absence.op(job)
                );
                idle.draft(job, &summary, &control_flow::NO_LINK)
            }
            Case::NotWaitedFor(call) => call.draft(job, &control_flow::NO_LINK),
            Case::UnreceivedSend(send) => Draft {
                suspects: vec![job.rank(send)],
                collective: calls::collective(job, send),
                sides: vec![sides::side(job, &[send], calls::text(job, send))],
                ..Draft::warning(
                    format!(
                        "rank {} sent a message that was never received",
                        job.rank(send)
                    ),
                    &UNRECEIVED_SEND,
                )
            },
        };
        Draft {
            causes: self.causes,
            ..draft
        }
        .with_help_from_chain(job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Severity, Status};
    use crate::testing::Scenario;

    #[test]
    fn one_rank_with_a_call_too_many_is_the_culprit() {
        for odd in ["barrier barrier blocked", "barrier all_reduce finished"] {
            Scenario::new(&[odd, "barrier finished", "barrier finished"]).blames(&PAGE, &[0]);
        }
    }

    #[test]
    fn a_send_that_nothing_receives_is_a_warning() {
        Scenario::new(&["send(root=1) finished", "finished"])
            .suspects(&PAGE, &[0])
            .rated(Severity::Warning, Status::Ok)
            .advises(&UNRECEIVED_SEND);
    }

    #[test]
    fn a_receive_may_take_any_source() {
        Scenario::new(&[
            "recv recv(root=2) recv finished",
            "send(root=0) finished",
            "send(root=0) send(root=0) finished",
        ])
        .is_ok_without(&PAGE);
    }
}
