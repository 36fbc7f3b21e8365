//! Ranks wait for each other in a cycle, or all sit in one call that never ends.

use super::{AccountedFor, Kind, Symptom};
use crate::align::{Wait, WaitCycle, wait_cycles};
use crate::evidence::{AlignedJob, Outcome, SharedHistory, largest_first};
use crate::model::{CallRef, State, TraceId, points};
use crate::thresholds::{MOST_FAULTS_OF_A_KIND, SETTLED_CYCLE_SECONDS};

pub struct Cycle<'a> {
    pub waits: Vec<&'a Wait>,
    /// The ranks of the cycle by the first call that holds them up, largest side first.
    pub sides: Vec<Vec<CallRef>>,
    /// Ranks outside the cycle that wait in its calls too.
    pub witnesses: Vec<CallRef>,
    pub has_transfers: bool,
}

pub fn find<'a>(job: &'a AlignedJob, accounted_for: &AccountedFor) -> Vec<Symptom<'a>> {
    let cycles = wait_cycles(&job.waits)
        .into_iter()
        .take(MOST_FAULTS_OF_A_KIND);
    let open = cycles.filter(|cycle| !cycle.traces.iter().any(|&trace| accounted_for[trace]));
    open.filter_map(|cycle| symptom(job, cycle)).collect()
}

fn symptom(job: &AlignedJob, WaitCycle { traces, waits }: WaitCycle) -> Option<Symptom<'_>> {
    let waits: Vec<&Wait> = waits.into_iter().map(|id| &job.waits.all[id]).collect();
    let is_hung = traces.iter().any(|&trace| job.is_hung(trace));
    if waits.iter().all(|wait| is_in_progress(job, wait)) {
        let never_ended = is_hung && !waits.iter().any(|wait| may_have_ended_unseen(job, wait));
        return never_ended.then(|| {
            Symptom::new(
                Kind::AllInOneCall(waits[0]),
                SharedHistory::new(job, &waits[0].waiters),
                traces,
            )
        });
    }
    let has_settled = |&trace: &TraceId| {
        job.quiet_seconds(trace) >= Some(SETTLED_CYCLE_SECONDS)
            && job.outcome(trace) != Outcome::Unknown
    };
    if !is_hung && !traces.iter().all(has_settled) {
        return None;
    }
    let cycle = arrange(job, &traces, waits);
    let history = SharedHistory::new(job, cycle.sides.iter().flatten().chain(&cycle.witnesses));
    let sides = if cycle.sides.len() == 2 && !cycle.has_transfers {
        cycle.sides.iter().map(points).collect()
    } else {
        Vec::new()
    };
    Some(Symptom {
        sides,
        ..Symptom::new(Kind::Cycle(cycle), history, traces)
    })
}

/// A transfer is in progress only if its other end is what the peer waits in.
fn is_in_progress(job: &AlignedJob, wait: &Wait) -> bool {
    wait.everyone_is_in_it() || (job.call(wait.first()).is_transfer() && wait.absent.is_empty())
}

/// Each rank stops its profiler when it likes, so a collective may well have ended after one that
/// shows it open.
fn may_have_ended_unseen(job: &AlignedJob, wait: &Wait) -> bool {
    !job.shows().final_state
        && wait.everyone_is_in_it()
        && wait.waiters.len() < job.alignment.groups[wait.group].ranks.len()
}

fn arrange<'a>(job: &AlignedJob, members: &[TraceId], waits: Vec<&'a Wait>) -> Cycle<'a> {
    let mut waiting: Vec<(CallRef, usize)> = Vec::new();
    for (index, wait) in waits.iter().enumerate() {
        waiting.extend(wait.waiters.iter().map(|&call| (call, index)));
    }
    waiting.sort_by_key(|&(call, _)| {
        (
            call.trace,
            job.call(call).state == State::Overtaken,
            call.call,
        )
    });
    waiting.dedup_by_key(|(call, _)| call.trace);
    let (mut sides, mut witnesses) = (vec![Vec::new(); waits.len()], Vec::new());
    for (call, index) in waiting {
        if members.binary_search(&call.trace).is_ok() {
            &mut sides[index]
        } else {
            &mut witnesses
        }
        .push(call);
    }
    let sides = largest_first(sides.into_iter().filter(|side| !side.is_empty()));
    Cycle {
        has_transfers: sides.iter().any(|side| job.call(side[0]).is_transfer()),
        waits,
        sides,
        witnesses,
    }
}
