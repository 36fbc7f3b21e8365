//! Takes a job back to its first timeout, since what the ranks did later only follows from that.

use crate::model::{Ending, Job, State, Timeout, Trace, TraceId};

pub fn rewind_to_first(job: &mut Job) {
    let offset = |job: &Job, trace| job.launch_of(trace).map_or(0, |launch| launch.clock_offset);
    let timeouts = job.trace_ids().filter_map(|trace| {
        let timeout = job.log(trace)?.timeout?;
        Some((
            timeout.at.saturating_add(offset(job, trace)),
            trace,
            timeout,
        ))
    });
    let Some((shared_time, first, timeout)) = timeouts.min_by_key(|&(at, ..)| at) else {
        return;
    };
    job.traces[first].rewind(timeout.at);
    job.traces[first].ending = Some(Ending::TimedOut);
    for id in job.trace_ids().filter(|&id| id != first) {
        let by_clock = shared_time.saturating_sub(offset(job, id));
        let time = by_clock.max(by_last_agreed_call(job, first, timeout, id).unwrap_or(i64::MIN));
        let trace = &mut job.traces[id];
        let own = trace.log.as_ref().and_then(|log| log.timeout);
        trace.rewind(own.map_or(time, |own| own.at.min(time)));
    }
    for launch in &mut job.launches {
        let time = shared_time.saturating_sub(launch.clock_offset);
        launch.stalls.retain(|stall| stall.at <= time);
    }
}

/// The time of the timeout on another host, counted from the group's last call that finished. If
/// that host's clock is far ahead, a rank that came in time must not seem to be absent.
fn by_last_agreed_call(job: &Job, first: TraceId, timeout: Timeout, other: TraceId) -> Option<i64> {
    let (ours, theirs) = (job.trace(first), job.trace(other));
    if ours.identity.host == theirs.identity.host {
        return None;
    }
    let mut on_group = ours.calls().filter(|call| call.group == timeout.group);
    let agreed = on_group.rfind(|call| call.state == State::Done && !call.is_transfer())?;
    let issued_at = |trace: &Trace| {
        let (log, group) = (trace.log.as_ref()?, &ours.groups[timeout.group]);
        let mut calls = trace.calls().filter(|call| !call.is_transfer());
        let call = calls
            .rfind(|call| call.seq == agreed.seq && trace.groups[call.group].name == group.name)?;
        let mut times = log.times.iter();
        Some(
            times
                .rfind(|time| time.position == log.call_positions[call.id])?
                .at,
        )
    };
    Some(issued_at(theirs)?.saturating_add(timeout.at.saturating_sub(issued_at(ours)?)))
}

/// The rank whose call timed out first, if the job was taken back to that moment.
pub fn first(job: &Job) -> Option<(TraceId, Timeout)> {
    job.trace_ids().find_map(|trace| {
        let is_first = job.trace(trace).ending == Some(Ending::TimedOut);
        Some((trace, job.log(trace)?.timeout.filter(|_| is_first)?))
    })
}
