//! When each call began and ended, by its own rank's clock.

use crate::evidence::AlignedJob;
use crate::model::{
    CallRef, Event, EventLog, EventTime, GroupId, MarkKind, Op, Rank, TraceId, known,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// The call ended then, or the backward pass that waited for it did.
    Seen,
    /// The rank's next event came then.
    Bounded,
    Unknown,
}

#[derive(Clone, Copy)]
pub struct Span {
    pub call: CallRef,
    pub start: i64,
    pub end: i64,
    pub kind: End,
}

/// What the calls that meet have in common: a group and a `seq`, and for a transfer its sender, its
/// receiver and its tag.
pub type Meeting = (GroupId, u32, Option<(Rank, Rank, i64)>);

pub fn meeting(job: &AlignedJob, of: CallRef) -> Option<Meeting> {
    let (group, call, own) = (job.group_of(of), job.call(of), job.rank(of));
    let peer = || group.ranks.get(call.signature().root?);
    let channel = match call.op() {
        Op::Recv => Some((peer()?, own, call.signature().tag)),
        _ if call.is_transfer() => Some((own, peer()?, call.signature().tag)),
        _ => None,
    };
    Some((group.id, known(call.seq)?, channel))
}

/// When the rank turned to whatever an event ends.
pub fn turned_to(time: &EventTime) -> i64 {
    time.at
        .saturating_sub(1000 * i64::from(time.fetch_microseconds))
}

/// In the order of the calls.
pub fn of(job: &AlignedJob, trace: TraceId) -> Vec<Span> {
    let mut spans = match job.log(trace) {
        Some(log) => of_journal(job, trace, log),
        None => of_file(job, trace),
    };
    spans.retain(|span| !job.call(span.call).op().is_creation());
    spans
}

fn of_journal(job: &AlignedJob, trace: TraceId, log: &EventLog) -> Vec<Span> {
    let nexts = log.times.iter().skip(1).map(Some).chain([None]);
    let span = |(time, next): (&EventTime, Option<&EventTime>)| {
        let Event::Call(id) = log.events[time.position as usize] else {
            return None;
        };
        let call = job.trace(trace).call(id);
        let is_plain = call.signature().blocks_host()
            && !call.site().is_by_wrapper()
            && !job.is_asynchronous(call);
        if let Some(waited) = first_wait(log, time, next).filter(|_| is_plain) {
            return Some(Span {
                call: CallRef::new(trace, id),
                start: time.at,
                end: time.at.saturating_add(waited),
                kind: End::Seen,
            });
        }
        let mark = next.and_then(|next| log.mark_at(next.position as usize));
        let ends_backward = mark.is_some_and(|mark| mark.kind == MarkKind::BackwardEnd);
        let kind = match (call.site().is_by_wrapper(), next) {
            (true, _) if ends_backward && call.signature().blocks_host() => End::Seen,
            (_, Some(_)) if call.signature().blocks_host() => End::Bounded,
            _ => End::Unknown,
        };
        let end = next.map_or(log.last_seen, turned_to).max(time.at);
        Some(Span {
            call: CallRef::new(trace, id),
            start: time.at,
            end,
            kind,
        })
    };
    log.times.iter().zip(nexts).filter_map(span).collect()
}

/// The nanoseconds of the first wait between two events.
fn first_wait(log: &EventLog, from: &EventTime, to: Option<&EventTime>) -> Option<i64> {
    let index = log
        .waits
        .partition_point(|wait| wait.position <= from.position);
    let wait = log.waits.get(index)?;
    to.is_none_or(|to| wait.position <= to.position)
        .then(|| 1000 * i64::from(wait.microseconds))
}

fn of_file(job: &AlignedJob, id: TraceId) -> Vec<Span> {
    let trace = job.trace(id);
    let on_host = trace
        .times
        .iter_enumerated()
        .filter(|(_, time)| time.issued != 0);
    let mut spans: std::collections::BTreeMap<_, _> = on_host
        .map(|(call, time)| {
            // A dump notes a GPU's end only when its watchdog next looks.
            let is_seen = time.finished > 0 && trace.call(call).signature().blocks_host();
            let kind = if is_seen { End::Seen } else { End::Unknown };
            (call, (time.issued, time.finished.max(time.issued), kind))
        })
        .collect();
    for kernel in &trace.kernels {
        let end = kernel.start.saturating_add(kernel.duration);
        spans.insert(kernel.call, (kernel.start, end, End::Seen));
    }
    let span = |(call, (start, end, kind))| Span {
        call: CallRef::new(id, call),
        start,
        end,
        kind,
    };
    spans.into_iter().map(span).collect()
}
