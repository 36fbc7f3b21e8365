//! How far each member of a group got. A record may hold no call at all and still tell, through its
//! counters.

use std::ops::RangeInclusive;

use index_vec::{IndexVec, index_vec};

use super::groups::{Group, Member};
use crate::model::{CallView, Counters, GroupView, Job, State, Trace, TraceId};
use crate::thresholds::DISTINCTIVE_COUNT;

/// Of the calls that a peer made beyond a trace's end, this many are looked at.
const MOST_CALLS_BEYOND: usize = 64;

fn view<'a>(job: &'a Job, member: &Member) -> &'a GroupView {
    &job.trace(member.trace).groups[member.view]
}

/// Sets each member's `issued` and `completed`.
pub fn read(job: &Job, group: &mut Group) {
    for member in &mut group.members {
        let last = member.collectives(job).next_back().map(|call| call.seq);
        let finished = member
            .collectives(job)
            .rfind(|call| call.state == State::Done)
            .map(|call| call.seq);
        (member.issued, member.completed) = (last, finished.unwrap_or(0));
    }
    if group
        .members
        .iter()
        .any(|member| has_misleading_counters(job, member))
    {
        return;
    }
    let witness = group
        .members
        .iter()
        .find(|member| view(job, member).local_id.is_some());
    let witness = witness.map(|member| (job.trace(member.trace), view(job, member)));
    let highest = group
        .members
        .iter()
        .filter_map(|member| member.issued)
        .max()
        .unwrap_or(0);
    let firsts = group
        .members
        .iter()
        .filter_map(|member| member.collectives(job).next());
    let lowest = firsts.map(|call| call.seq).min().unwrap_or(0);
    for member in &mut group.members {
        let trace = job.trace(member.trace);
        let counters = match view(job, member).local_id {
            Some(id) => trace
                .counters
                .iter()
                .find(|counters| counters.local_id == id)
                .copied(),
            None => {
                witness.and_then(|(peer, view)| borrowed_row(trace, peer, view, lowest..=highest))
            }
        };
        let counts_exactly = trace.shows().whole_life;
        if let Some(counters) =
            counters.filter(|counters| counts_exactly || member.issued <= Some(counters.enqueued))
        {
            member.issued = member.issued.max(Some(counters.enqueued));
            member.completed = member.completed.max(counters.completed);
        } else if counts_exactly && trace.limits.lacks_start {
            member.issued = member.issued.max(Some(0));
        }
    }
}

/// gloo's own counters count failures as finished, and NCCL's mix in sends and receives.
fn has_misleading_counters(job: &Job, member: &Member) -> bool {
    let view = view(job, member);
    job.trace(member.trace).shows().backend_queue && (view.has_transfers || view.backend == "gloo")
}

/// Counters are keyed by a per-process index, which only entries tie to a group. For a rank with no
/// entry, a peer that made the same groups has the same index; failing that, only one row may fit
/// the numbers that peers are at.
fn borrowed_row(
    trace: &Trace,
    peer: &Trace,
    peer_view: &GroupView,
    active: RangeInclusive<u32>,
) -> Option<Counters> {
    let as_seq = |count: u32| {
        u32::try_from(peer_view.counter_offset.saturating_add(count.into())).unwrap_or(0)
    };
    let mut unclaimed = trace
        .counters
        .iter()
        .filter(|row| {
            trace
                .groups
                .iter()
                .all(|view| view.local_id != Some(row.local_id))
        })
        .map(|row| Counters {
            enqueued: as_seq(row.enqueued),
            completed: as_seq(row.completed),
            ..*row
        });
    let made_same_groups = trace
        .counters
        .iter()
        .map(|row| row.local_id)
        .eq(peer.counters.iter().map(|row| row.local_id));
    if made_same_groups {
        return unclaimed.find(|row| Some(row.local_id) == peer_view.local_id);
    }
    let mut fitting = unclaimed
        .filter(|row| *active.start() > DISTINCTIVE_COUNT && active.contains(&row.enqueued));
    fitting.next().filter(|_| fitting.next().is_none())
}

/// A collective that needs everyone cannot finish without a member, so a record that lacks it was
/// written earlier.
pub fn stale_traces(job: &Job, groups: &[Group]) -> IndexVec<TraceId, bool> {
    let mut stale = index_vec![false; job.traces.len()];
    for group in groups {
        let Some(leader) = group.members.iter().max_by_key(|member| member.issued) else {
            continue;
        };
        for member in group
            .members
            .iter()
            .filter(|member| member.issued.is_some() && member.issued < leader.issued)
        {
            let beyond = leader
                .collectives(job)
                .rev()
                .take_while(|call| Some(call.seq) > member.issued);
            let needed: Vec<CallView> = beyond
                .filter(|call| call.op().needs_everyone())
                .take(MOST_CALLS_BEYOND)
                .collect();
            stale[member.trace] |= some_finished(job.trace(leader.trace), &needed);
        }
    }
    stale
}

/// `calls` are the latest first.
fn some_finished(trace: &Trace, calls: &[CallView]) -> bool {
    let Some((latest, earlier)) = calls.split_first() else {
        return false;
    };
    // gloo never says "finished", but a rank does not fail in the same call at the same line twice.
    let was_repeated = trace.shows().backend_queue
        && calls.iter().all(|call| !call.state.is_pending())
        && earlier
            .iter()
            .any(|call| call.identity() == latest.identity());
    was_repeated || calls.iter().any(|call| call.state == State::Done)
}
