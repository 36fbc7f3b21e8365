//! Which of its own calls each rank is held up by when its record ends.

use index_vec::IndexVec;

use super::Alignment;
use super::groups::{Group, Member};
use crate::model::{CallId, CallRef, CallView, Ending, Job, MarkKind, State, Trace, TraceId};

/// One member of a large group is as good a witness as all of them.
const MOST_WITNESSES: usize = 64;

#[derive(Default)]
pub struct Held {
    pub calls: Vec<CallId>,
    /// Its device has not begun the calls after this one.
    pub front: Option<CallId>,
}

/// Each trace's first call on each group or channel that some rank which we can see has not
/// answered.
pub fn open_calls(job: &Job, alignment: &Alignment) -> IndexVec<TraceId, Vec<CallId>> {
    let mut open = alignment.transfers.unanswered.clone();
    for group in alignment
        .groups
        .iter()
        .filter(|group| group.members.iter().any(|member| member.issued.is_some()))
    {
        let traces = group.ranks.iter().filter_map(|rank| job.trace_of(rank));
        let witnesses = traces.filter(|&trace| shows_how_far_it_got(job, alignment, group, trace));
        let Some(issued_by_all) = witnesses.map(|trace| group.member(trace)?.issued).min() else {
            continue;
        };
        for member in group
            .members
            .iter()
            .filter(|member| job.trace(member.trace).shows().final_state)
        {
            let (trace, calls) = (job.trace(member.trace), &member.calls.collectives);
            let beyond = &calls
                [calls.partition_point(|&call| Some(trace.call(call).seq) <= issued_by_all)..];
            open[member.trace].extend(
                beyond
                    .iter()
                    .find(|&&call| trace.call(call).state != State::Done),
            );
        }
    }
    open.iter_mut().for_each(|calls| calls.sort_unstable());
    open
}

fn shows_how_far_it_got(job: &Job, alignment: &Alignment, group: &Group, trace: TraceId) -> bool {
    // A wrapped dump with no trace of a group may just have dropped it.
    let may_have_forgotten = job.trace(trace).limits.lacks_start
        && !job.trace(trace).shows().whole_life
        && group
            .member(trace)
            .is_none_or(|member| member.issued.is_none());
    alignment.is_current(job, trace) && !may_have_forgotten
}

fn pending_calls(alignment: &Alignment, trace: TraceId) -> impl Iterator<Item = (&Group, CallId)> {
    alignment.groups_known_to(trace).flat_map(move |group| {
        group
            .member(trace)
            .into_iter()
            .flat_map(|member| &member.calls.pending)
            .map(move |&call| (group, call))
    })
}

/// A collective that peers finished with this rank's help, and that it never saw finish.
pub fn lost_call(job: &Job, alignment: &Alignment, trace: TraceId) -> Option<CallId> {
    if alignment.stale[trace] {
        return None;
    }
    pending_calls(alignment, trace)
        .filter(|&(group, call)| finished_elsewhere(group, trace, job.trace(trace).call(call)))
        .map(|(_, call)| call)
        .min()
}

fn finished_elsewhere(group: &Group, trace: TraceId, call: CallView) -> bool {
    let mut witnesses = group
        .members
        .iter()
        .step_by(1 + group.members.len() / MOST_WITNESSES);
    call.state == State::Pending
        && !call.is_in_unfinished_graph()
        && call.op().needs_everyone()
        && witnesses.any(|member| member.trace != trace && member.completed >= call.seq)
}

pub fn held_by(job: &Job, alignment: &Alignment, id: TraceId, open: &[CallId]) -> Held {
    let trace = job.trace(id);
    let mut calls = crate::model::sorted(
        pending_calls(alignment, id)
            .map(|(_, call)| call)
            .chain(open.iter().copied()),
    );
    if !calls
        .iter()
        .any(|&call| trace.call(call).signature().is_queued())
    {
        return Held {
            calls: blocking_calls(job, alignment, id, calls),
            front: None,
        };
    }
    if let Some(begun) = trace.begun.as_ref().filter(|_| trace.log.is_none()) {
        calls.retain(|call| begun.contains(call));
        return Held { calls, front: None };
    }
    // A device runs collectives in the order queued, while the CPU runs ahead.
    let front = calls
        .iter()
        .copied()
        .find(|&call| blocks_its_device(trace, trace.call(call)));
    calls.retain(|&call| front.is_none_or(|front| call <= front));
    Held { calls, front }
}

/// A transfer has a stream of its own, and holds up later work only once it has been waited for.
fn blocks_its_device(trace: &Trace, call: CallView) -> bool {
    let is_awaited = || {
        trace
            .log
            .as_ref()
            .is_some_and(|log| log.has_wait_in(log.position(call.id)..log.position(call.id) + 1))
    };
    call.signature().is_queued()
        && call.state != State::Overtaken
        && (!call.is_transfer() || (call.state == State::Pending && is_awaited()))
}

/// For a rank whose `unfinished` calls all block its CPU, so that its stack shows whether it waits.
fn blocking_calls(
    job: &Job,
    alignment: &Alignment,
    id: TraceId,
    mut unfinished: Vec<CallId>,
) -> Vec<CallId> {
    let trace = job.trace(id);
    let lost_peers = trace.ending.as_ref().is_some_and(Ending::is_secondary);
    if trace
        .snapshot
        .as_ref()
        .is_some_and(|snapshot| !snapshot.waiting)
        && !lost_peers
    {
        return Vec::new();
    }
    let last = trace.calls().rfind(|call| call.state != State::Rejected);
    let Some(last) = last.filter(|last| trace.log.is_some() && last.state != State::Done) else {
        return unfinished;
    };
    let user_frames = trace
        .snapshot
        .as_ref()
        .map(|snapshot| snapshot.stack.iter().filter(|frame| frame.user));
    let at_its_line = last.op().is_creation()
        || user_frames.is_some_and(|frames| frames.eq(last.site().user_frames()));
    if at_its_line && unfinished.last() == Some(&last.id) {
        // Several calls can come from one line, as DDP's buckets do; it waits for them all.
        unfinished.retain(|&call| trace.call(call).site().has_same_user_frames(last.site()));
    } else if unfinished.is_empty() {
        let may_wait = at_its_line || trace.snapshot.is_some();
        if lost_peers
            || (may_wait && !is_over(job, alignment, CallRef::new(id, last.id), at_its_line))
        {
            unfinished.push(last.id);
        }
    }
    unfinished
}

/// Whether the rank, or a peer, has visibly gone on from a call.
fn is_over(job: &Job, alignment: &Alignment, call: CallRef, at_its_line: bool) -> bool {
    if went_on_from(job, call) || job.log(call).is_some_and(|log| log.last_call_retired) {
        return true;
    }
    let (group, view) = (alignment.group_of(job, call), job.call(call));
    let left_its_line = !at_its_line && group.is_wholly_seen();
    if view.is_transfer() {
        return left_its_line;
    }
    let is_past_it = |member: &Member| {
        member.issued > Some(view.seq)
            || member
                .find(job, view.seq)
                .is_some_and(|call| went_on_from(job, call))
    };
    // Leaving its line says nothing of a call that is only queued on a device.
    (left_its_line && !view.signature().is_queued())
        || ((view.op().needs_everyone() || !at_its_line)
            && group.members.iter().take(MOST_WITNESSES).any(is_past_it))
}

fn went_on_from(job: &Job, call: CallRef) -> bool {
    let trained_on = job.log(call).is_some_and(|log| {
        let mut later = log.marks_in(log.position(call.call)..log.events.len());
        later.any(|(_, mark)| {
            matches!(
                mark.kind,
                MarkKind::BackwardEnd | MarkKind::Step { .. } | MarkKind::Destroy
            )
        })
    });
    trained_on || matches!(job.trace(call).ending, Some(Ending::Exited { .. }))
}
