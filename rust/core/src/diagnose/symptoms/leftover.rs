//! Ranks finished, but some call never got its counterpart. Nothing waited for it, so nothing hung.

use super::{AccountedFor, Kind, Symptom};
use crate::align::{Presence, open_calls};
use crate::diagnose::Blame;
use crate::evidence::{AlignedJob, Outcome, SharedHistory, largest_first};
use crate::model::{CallRef, Op, TraceId, points};

pub struct Unanswered {
    pub issued: Vec<CallRef>,
    pub absent: Vec<TraceId>,
    pub blame: Blame,
}

pub fn find<'a>(job: &'a AlignedJob, _: &AccountedFor) -> Option<Symptom<'a>> {
    if !job.outcomes.contains(&Outcome::Finished) {
        return None;
    }
    let open = open_calls(job, &job.alignment);
    let finished = job.trace_ids().filter(|&trace| has_finished(job, trace));
    let mut calls = finished.flat_map(|trace| {
        open[trace]
            .iter()
            .map(move |&call| CallRef::new(trace, call))
    });
    calls.find_map(|call| match job.call(call).op() {
        // Listening for a message that never comes, and making a group that goes unused, do no
        // harm.
        Op::Recv | Op::Init | Op::NewGroup | Op::Split => None,
        Op::Send => unreceived(job, call),
        _ => unanswered(job, call),
    })
}

fn has_finished(job: &AlignedJob, trace: TraceId) -> bool {
    job.outcome(trace) == Outcome::Finished && !job.may_have_gone_on(trace)
}

fn unreceived(job: &AlignedJob, send: CallRef) -> Option<Symptom<'_>> {
    let peer = job.trace_of(
        job.group_of(send)
            .ranks
            .get(job.call(send).signature().root?)?,
    )?;
    has_finished(job, peer).then(|| {
        Symptom::new(
            Kind::UnreceivedSend(send),
            SharedHistory::new(job, [send]),
            Vec::new(),
        )
    })
}

fn unanswered(job: &AlignedJob, call: CallRef) -> Option<Symptom<'_>> {
    let (group, mut issued, mut absent) = (job.group_of(call), Vec::new(), Vec::new());
    for rank in group.ranks.iter() {
        match job.alignment.presence(job, group, rank, job.call(call).seq) {
            Presence::Issued(call) => issued.push(call),
            Presence::Absent(peer) if has_finished(job, peer) => absent.push(peer),
            _ => {}
        }
    }
    if absent.is_empty() || issued.is_empty() {
        return None;
    }
    let sides = largest_first([points(&issued), points(&absent)]);
    let history = SharedHistory::new(job, sides.concat());
    let unanswered = Unanswered {
        issued,
        absent,
        blame: Blame::decide(&history, &sides, 0),
    };
    Some(Symptom {
        sides,
        ..Symptom::new(Kind::Unanswered(unanswered), history, Vec::new())
    })
}
