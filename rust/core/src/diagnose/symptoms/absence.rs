//! A chain of waits ends at ranks that wait for no one: they finished, they are stuck, or their
//! device is.

use std::cmp::{Ordering, Reverse};

use super::{AccountedFor, Kind, Symptom};
use crate::align::Wait;
use crate::diagnose::{Blame, causes};
use crate::evidence::baseline::{Baseline, by_previous_call};
use crate::evidence::chain::{self, Link, LinkKind};
use crate::evidence::{AlignedJob, Outcome, SharedHistory, timeouts};
use crate::model::{CallRef, Ending, GroupId, Op, Point, TraceId, points};

pub struct Absence<'a> {
    /// Never empty.
    pub absent: Vec<TraceId>,
    /// The call that they should have reached first.
    pub wait: &'a Wait,
}

/// The files do not say what the absent ranks were doing, only that they had nothing in flight.
pub struct Idle<'a> {
    pub absence: Absence<'a>,
    pub blame: Blame,
    /// The absent ranks would be the culprits, if their files showed all that they can wait in.
    pub points_to_absent: bool,
}

impl Idle<'_> {
    /// What set the ranks apart, and then the last call that an absent rank made.
    pub fn causes(&self, history: &SharedHistory) -> Vec<Link> {
        let first = self.absence.absent[0];
        let last_call = history
            .job
            .trace(first)
            .last_call()
            .map(|call| CallRef::new(first, call.id));
        let mut found = causes::between(history, &self.blame);
        found.extend(causes::of_innermost(history.job, last_call.as_slice()));
        found
    }
}

pub fn device_stopped<'a>(
    job: &'a AlignedJob,
    accounted_for: &AccountedFor,
) -> Option<Symptom<'a>> {
    let absence = absent(job, accounted_for, |trace| {
        job.call_its_device_stopped_at(trace).is_some() && has_hung_waiter(job, trace)
    })?;
    let (history, traces) = (absence.history(job), absence.absent.clone());
    Some(Symptom::new(Kind::DeviceStopped(absence), history, traces))
}

pub fn finished<'a>(job: &'a AlignedJob, accounted_for: &AccountedFor) -> Option<Symptom<'a>> {
    let absence = absent(job, accounted_for, |trace| {
        job.outcome(trace) == Outcome::Finished && is_missed(job, trace)
    })?;
    Some(absence.into_symptom(job, |absence, history| {
        let blame = blame_for_finishing(history, &absence);
        Kind::Finished(absence, blame)
    }))
}

pub fn idle<'a>(job: &'a AlignedJob, accounted_for: &AccountedFor) -> Option<Symptom<'a>> {
    let absence = absent(job, accounted_for, |trace| {
        job.log(trace).is_none() && job.call_its_device_stopped_at(trace).is_none()
    })?;
    Some(absence.into_symptom(job, |absence, _| Kind::Idle(weigh_idleness(job, absence))))
}

pub fn stuck<'a>(job: &'a AlignedJob, accounted_for: &AccountedFor) -> Option<Symptom<'a>> {
    let absence = absent(job, accounted_for, |trace| {
        job.log(trace).is_some() && !job.outcome(trace).is_gone() && is_stuck(job, trace)
    })?;
    Some(absence.into_symptom(job, |absence, history| {
        let sides = [points(&absence.absent), points(&absence.wait.waiters)];
        let blocked = job.waits.blocked_by(&absence.absent).len();
        if absence.absent.len() > blocked && have_gone_past(history, &sides) {
            let blame = Blame::decide(history, &sides, absence.wait.unseen.len());
            if blame.is_against_calls() {
                return Kind::GonePast(absence, blame);
            }
        }
        Kind::Stuck(absence)
    }))
}

/// The call is inside a loop or a branch that the absent ranks have left behind. They would not
/// come to it however long it waited, so where they stand now is not the fault.
fn have_gone_past(history: &SharedHistory, [absent, waiters]: &[Vec<Point>; 2]) -> bool {
    let (job, chain) = (history.job, chain::between(history, [waiters, absent]));
    let mut first = chain.links.iter().take(1);
    first.any(|link| {
        let syntax = job.syntax(&link.at.file);
        let is_inside = |point: &Point| {
            let mut frames = job
                .stack(point)
                .iter()
                .filter(|frame| frame.file == link.at.file);
            let statement = syntax.statement(link.at.line);
            statement.is_some_and(|statement| frames.any(|frame| statement.holds(frame.line)))
        };
        matches!(link.kind, LinkKind::Loop | LinkKind::Branch)
            && is_inside(&waiters[0])
            && absent
                .iter()
                .all(|point| !job.stack(point).is_empty() && !is_inside(point))
    })
}

fn absent<'a>(
    job: &'a AlignedJob,
    accounted_for: &AccountedFor,
    is_one: impl Fn(TraceId) -> bool,
) -> Option<Absence<'a>> {
    let absent: Vec<TraceId> = job
        .waits
        .chain_ends()
        .filter(|&trace| !accounted_for[trace] && is_one(trace))
        .collect();
    Some(Absence {
        wait: first_wait(job, &absent)?,
        absent,
    })
}

impl<'a> Absence<'a> {
    fn history(&self, job: &'a AlignedJob) -> SharedHistory<'a> {
        let awaited = points(self.absent.iter().filter(|&&trace| self.wait.awaits(trace)));
        SharedHistory::new(job, [points(&self.wait.waiters), awaited].concat())
    }

    fn into_symptom(
        self,
        job: &'a AlignedJob,
        kind: impl FnOnce(Self, &SharedHistory) -> Kind<'a>,
    ) -> Symptom<'a> {
        let (history, traces) = (self.history(job), self.absent.clone());
        let never_issued = points(
            self.absent
                .iter()
                .filter(|trace| self.wait.absent.contains(trace)),
        );
        let sides = if never_issued.is_empty() {
            Vec::new()
        } else {
            vec![points(&self.wait.waiters), never_issued]
        };
        Symptom {
            sides,
            ..Symptom::new(kind(self, &history), history, traces)
        }
    }
}

fn has_hung_waiter(job: &AlignedJob, trace: TraceId) -> bool {
    job.waits
        .waiters_for(trace)
        .any(|waiter| job.is_hung(waiter))
}

fn is_stuck(job: &AlignedJob, trace: TraceId) -> bool {
    let is_timed_out_by_it = || {
        let blocked = job.waits.blocked_by(&[trace]);
        timeouts::first(job).is_some_and(|(first, _)| blocked.contains(&first))
    };
    job.waits
        .waiters_for(trace)
        .any(|waiter| job.timed_out(waiter))
        || (job.log(trace).is_some_and(|log| log.is_rewound) && is_timed_out_by_it())
        || (job.has_stalled(trace) && has_hung_waiter(job, trace))
}

/// It finished without a call that others wait in. One that did issue it, or may yet rejoin, is not
/// missed.
fn is_missed(job: &AlignedJob, trace: TraceId) -> bool {
    let never_issued = |wait: &Wait| {
        let signature = job.call(wait.first()).signature();
        let takes_any_source = signature.op == Op::Recv && signature.root.is_none();
        wait.absent.contains(&trace)
            && (!takes_any_source || wait.absent.iter().all(|&peer| job.outcome(peer).is_gone()))
    };
    let has_exited = matches!(job.trace(trace).ending, Some(Ending::Exited { .. }))
        && !job.may_have_gone_on(trace);
    job.waits.awaiting(trace).any(never_issued)
        && (has_exited
            || job
                .waits
                .waiters_for(trace)
                .any(|waiter| job.came_to_harm(waiter)))
}

/// Of the calls that wait for `traces`, the one that they should have reached first.
pub(super) fn first_wait<'a>(job: &'a AlignedJob, traces: &[TraceId]) -> Option<&'a Wait> {
    let first = *traces.iter().find(|&&trace| job.waits.is_awaited(trace))?;
    let usual_group = usual_next_group(job, first);
    job.waits.awaiting(first).max_by_key(|wait| {
        let awaits_only_these = wait.awaited().all(|trace| traces.contains(&trace));
        let holds_up_others = wait
            .waiters
            .iter()
            .any(|call| job.waits.is_awaited(call.trace));
        let is_collective = !job.call(wait.first()).is_transfer();
        (
            awaits_only_these,
            Some(wait.group) == usual_group,
            is_collective,
            holds_up_others,
            Reverse(wait.first().call),
        )
    })
}

/// The group of the call that followed a rank's last call the time before.
fn usual_next_group(job: &AlignedJob, id: TraceId) -> Option<GroupId> {
    let mut calls = job.trace(id).calls();
    let last = calls.next_back()?;
    let before = calls.rfind(|call| call.identity() == last.identity())?;
    Some(job.group_of(CallRef::new(id, before.id + 1)).id)
}

fn blame_for_finishing(history: &SharedHistory, Absence { absent, wait }: &Absence) -> Blame {
    let (finished, waiters) = (points(absent), points(&wait.waiters));
    match absent
        .len()
        .cmp(&history.job.waits.blocked_by(absent).len())
    {
        _ if history.job.call(wait.first()).op() == Op::Init => Blame::against(finished, waiters),
        Ordering::Less => Blame::against(finished, waiters),
        Ordering::Equal => Blame::decide(history, &[waiters, finished], 0),
        Ordering::Greater => Blame::decide(history, &[finished, waiters], wait.unseen.len()),
    }
}

fn weigh_idleness<'a>(job: &AlignedJob, absence: Absence<'a>) -> Idle<'a> {
    let Absence { absent, wait } = &absence;
    let blocked = job.waits.blocked_by(absent).len();
    let call_was_due = match by_previous_call(job, wait.first()) {
        Baseline::Matches => true,
        Baseline::Deviates => false,
        Baseline::Unknown => !job.call(wait.first()).signature().blocks_host(),
    };
    let points_to_absent = absent.len() < blocked || (absent.len() == blocked && call_was_due);
    let points_to_waiter = absent.len() > blocked && blocked == 1 && wait.unseen.is_empty();
    let may_wait_unseen = absent.iter().any(|&trace| may_wait_unseen(job, trace));
    let blame = if points_to_waiter {
        Blame {
            odd: points(&wait.waiters),
            rest: points(absent),
            is_tie: may_wait_unseen,
        }
    } else {
        Blame {
            odd: points(absent),
            rest: points(&wait.waiters),
            is_tie: may_wait_unseen || !points_to_absent,
        }
    };
    Idle {
        absence,
        blame,
        points_to_absent,
    }
}

/// A rank may be blocked in something that its file does not show: another group in a log, say.
fn may_wait_unseen(job: &AlignedJob, id: TraceId) -> bool {
    let may_have_other_groups = job.alignment.groups.len() > 1 || !job.missing_ranks().is_empty();
    job.trace(id).limits.blind_spots
        && (!job.trace(id).shows().only_failures || may_have_other_groups)
}
