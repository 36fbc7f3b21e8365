//! What sets of ranks did, and how they ended.

use std::collections::BTreeMap;

use super::phrases::location;
use super::{calls, libraries};
use crate::evidence::{AlignedJob, Outcome};
use crate::model::{
    CallRef, Ending, InTrace, Op, Rank, Role, SIGINT, TraceId, is_loading_data, reason_line,
    signal_name, signal_number, waits_for_ranks,
};
use crate::report::Side;
use crate::thresholds::NOTICEABLE_WAIT_SECONDS;

const MOST_REASON_CHARACTERS: usize = 160;

/// Its location is that of the first rank.
pub fn side(job: &AlignedJob, ranks: &[impl InTrace], text: impl Into<String>) -> Side {
    Side {
        ranks: job.ranks(ranks),
        text: text.into(),
        location: job.user_frame(ranks[0]).map(location),
        through: ranks[0]
            .point()
            .call()
            .map_or(Vec::new(), |call| libraries::public_calls(job, call)),
    }
}

pub fn without_location(ranks: Vec<Rank>, text: impl Into<String>) -> Side {
    Side {
        ranks,
        text: text.into(),
        location: None,
        through: Vec::new(),
    }
}

/// Ranks that made one call, and for how long they then waited in it.
pub fn with_wait(job: &AlignedJob, calls: &[CallRef], text: String) -> Side {
    match job
        .quiet_seconds(calls[0])
        .filter(|&seconds| seconds >= NOTICEABLE_WAIT_SECONDS && job.waits.waits_in(calls[0]))
    {
        Some(seconds) => side(job, calls, format!("{text}, blocked for {seconds:.0} s")),
        None => side(job, calls, text),
    }
}

/// The same, with the call itself for its text.
pub fn in_call(job: &AlignedJob, calls: &[CallRef]) -> Side {
    with_wait(job, calls, calls::text(job, calls[0]))
}

/// One side for each distinct text and place, in order of rank.
pub fn grouped<P: InTrace>(job: &AlignedJob, ranks: &[P], text: impl Fn(P) -> String) -> Vec<Side> {
    let mut alike: BTreeMap<_, Vec<P>> = BTreeMap::new();
    for &point in ranks {
        alike
            .entry((text(point), job.user_frame(point)))
            .or_default()
            .push(point);
    }
    let mut sides: Vec<Side> = alike
        .into_iter()
        .map(|((text, _), ranks)| side(job, &ranks, text))
        .collect();
    sides.sort_by_key(|side| side.ranks[0]);
    sides
}

pub fn by_ending(job: &AlignedJob, traces: &[TraceId]) -> Vec<Side> {
    // A recording has the call itself, and other files only its frames.
    let call = |trace: TraceId| {
        waits_for_ranks(job.stack(trace)).filter(|&op| op != Op::Other && job.log(trace).is_none())
    };
    grouped(job, traces, |trace| match call(trace) {
        Some(op) => format!("in {}, {}", op.name(), ending(job, trace)),
        None => ending(job, trace),
    })
}

/// `raised ValueError: no good`
pub fn ending(job: &AlignedJob, of: impl InTrace) -> String {
    match (&job.trace(of).ending, job.outcome(of)) {
        (_, Outcome::Finished) => "finished".into(),
        (Some(ending), _) => how_it_ended(ending),
        (None, Outcome::Killed) => match job.killed_by(of) {
            None => "died, and recorded no error".into(),
            signal => how_it_ended(&Ending::Killed {
                signal,
                out_of_memory: false,
            }),
        },
        (None, _) => "was still running".into(),
    }
}

pub fn how_it_ended(ending: &Ending) -> String {
    match ending {
        Ending::Raised { name, message, .. } if reason(message).is_empty() => {
            format!("raised {name}")
        }
        Ending::Raised { name, message, .. } => format!("raised {name}: {}", reason(message)),
        Ending::Crashed { reason } => match signal_number(reason) {
            Some(signal) => format!("crashed ({reason}: {})", as_launchers_say(signal)),
            None => format!("crashed ({reason})"),
        },
        Ending::Exited { .. } => "exited with an error status".into(),
        Ending::TimedOut => "gave up waiting".into(),
        Ending::Signalled { signal: SIGINT } => "was interrupted".into(),
        Ending::Signalled { signal } => format!("was stopped by signal {signal}"),
        Ending::Killed {
            out_of_memory: true,
            ..
        } => "was killed because its host or its job ran out of memory".into(),
        Ending::Killed {
            signal: Some(signal),
            ..
        } => format!(
            "was killed by signal {signal} ({})",
            as_launchers_say(*signal)
        ),
        Ending::Killed { signal: None, .. } => "died".into(),
    }
}

fn as_launchers_say(signal: i32) -> String {
    format!("{}, exit code -{signal}", signal_name(signal))
}

/// Where a rank stands that is in no collective.
pub fn whereabouts(job: &AlignedJob, at: impl InTrace) -> String {
    let is_in_worker = job
        .stack(at)
        .iter()
        .any(|frame| frame.is(Role::LoaderWorker));
    let is_frozen = job
        .trace(at)
        .watch
        .as_ref()
        .is_some_and(|watch| watch.is_frozen);
    match job.stack(at).first().filter(|_| !is_frozen) {
        Some(_) if job.waits_for_device(at) => "waits for its GPU".into(),
        Some(frame) if is_in_worker => format!(
            "waits for a DataLoader worker, which is in {}",
            frame.function
        ),
        Some(frame) if !frame.user && job.log(at).is_none() && is_loading_data(job.stack(at)) => {
            "waits for its DataLoader".into()
        }
        Some(frame) if frame.user && job.trace(at).is_circling() => {
            format!("goes round in {}", frame.function)
        }
        Some(frame) if frame.user => format!("is in {}", frame.function),
        Some(frame) => format!("is in {} ({})", frame.function, location(frame)),
        None if job
            .log(at)
            .is_some_and(|log| log.is_rewound && log.quiet_seconds() == 0.0) =>
        {
            "was still at work".into()
        }
        None => "does not respond: the process is stopped or frozen".into(),
    }
}

/// The line of an error's message that says why, cut to fit a report.
pub fn reason(message: &str) -> String {
    let (line, dots) = (reason_line(message), "...");
    if line.chars().count() <= MOST_REASON_CHARACTERS {
        return line.into();
    }
    line.chars()
        .take(MOST_REASON_CHARACTERS - dots.len())
        .chain(dots.chars())
        .collect()
}
