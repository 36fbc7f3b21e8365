//! How each rank ended. It tells errors that ended a process from those that were caught, and from
//! those that only echo the end of the job.

use std::collections::{BTreeMap, BTreeSet};

use super::fact::{Exit, Fact, Reach, Traceback, What, job_succeeded};
use crate::model::{
    Ending, Rank, SIGABRT, SIGHUP, SIGINT, SIGKILL, SIGTERM, Snapshot, Trace, Unranked,
    device_error, is_communication_error, is_timeout, signal_description, waits_for_ranks,
};
use crate::thresholds::{LINES_AFTER_A_FATAL_ERROR, LINES_OF_A_DEVICE_ERROR, LINES_OF_CLEARING_UP};

const MOST_UNRANKED: usize = 64;

/// What the whole log says, by which each of its errors is judged.
#[expect(clippy::struct_excessive_bools, reason = "independent facts")]
struct Context {
    succeeded: bool,
    /// A launcher says that a process ended with an error status, as one does that raises.
    has_error_status: bool,
    /// It says how some process failed, and of none that it was with an error status.
    rules_out_exceptions: bool,
    has_uncaught: bool,
    has_timeout: bool,
    /// Ctrl-C can break into any line, and make it raise another error.
    was_interrupted: bool,
    /// For each file, where the job is first seen to be over for another reason.
    over_at: BTreeMap<usize, usize>,
    was_cancelled: bool,
    stopped: BTreeSet<Rank>,
    with_error_status: BTreeSet<Rank>,
    out_of_memory: bool,
}

impl Context {
    fn of(facts: &[Fact]) -> Self {
        let has = |wanted: fn(&What) -> bool| facts.iter().any(|fact| wanted(&fact.what));
        let has_error_status = has(|what| matches!(what, What::Exited(Exit::Status(1..))));
        let (mut over_at, mut failed) = (BTreeMap::new(), BTreeSet::new());
        for (index, fact) in facts.iter().enumerate() {
            let is_stop = fact.what == What::ToldToStop && failed.contains(&fact.file);
            if is_stop || matches!(fact.what, What::TimedOut | What::Cancelled(_)) {
                over_at.entry(fact.file).or_insert(index);
            }
            failed.extend(fact.what.is_failure().then_some(fact.file));
        }
        let stopped = facts.iter().filter(|fact| fact.what == What::ToldToStop);
        Self {
            succeeded: job_succeeded(facts),
            has_error_status,
            rules_out_exceptions: !has_error_status && has(|what| matches!(what, What::Exited(_))),
            has_uncaught: has(|what| matches!(what, What::Raised(_)) && what.is_failure()),
            has_timeout: has(|what| matches!(what, What::TimedOut | What::SignalledDump)),
            was_interrupted: has(
                |what| matches!(what, What::Raised(own) if own.name == "KeyboardInterrupt"),
            ),
            over_at,
            was_cancelled: has(|what| matches!(what, What::Cancelled(_))),
            with_error_status: facts
                .iter()
                .filter(|fact| matches!(fact.what, What::Exited(Exit::Status(1..))))
                .filter_map(|fact| fact.who.rank)
                .collect(),
            stopped: stopped.filter_map(|fact| fact.who.rank).collect(),
            out_of_memory: has(|what| *what == What::Exited(Exit::OutOfMemory)),
        }
    }

    /// `is_last` says that no traceback follows it.
    fn ended_its_process(&self, traceback: &Traceback, is_last: bool) -> bool {
        let Traceback {
            name,
            message,
            lines_after,
            ..
        } = traceback;
        let own_lines = device_error(message).map_or(0, |_| LINES_OF_A_DEVICE_ERROR);
        let is_near_the_end =
            lines_after.progress + lines_after.others <= LINES_AFTER_A_FATAL_ERROR;
        // A program may catch an error only to log it, and then stop.
        let nothing_went_on = lines_after.progress == 0
            && (lines_after.others <= own_lines || (is_near_the_end && lines_after.failures > 0));
        let ends_training =
            traceback.follows_training && lines_after.progress == 0 && !self.was_interrupted;
        match traceback.reach {
            Reach::Uncaught => true,
            Reach::Handled => false,
            _ if self.succeeded => false,
            _ if is_communication_error(name, message) => {
                is_near_the_end || self.has_error_status || self.rules_out_exceptions
            }
            // A process can linger at its exit until its peers time out, and the launcher then tells of them.
            Reach::Top if self.has_timeout && !self.has_uncaught && ends_training => true,
            // torch would have put the rank before it, as it did with the others.
            _ if self.has_uncaught || self.rules_out_exceptions => false,
            // Exit handlers and a scheduler's summary may print much, and little of it is like training.
            Reach::Top => {
                self.has_error_status
                    || (lines_after.progress <= LINES_AFTER_A_FATAL_ERROR
                        && lines_after.others <= LINES_OF_CLEARING_UP)
            }
            Reach::Function => {
                nothing_went_on
                    || (is_last
                        && self.has_error_status
                        && lines_after.progress <= LINES_AFTER_A_FATAL_ERROR)
            }
        }
    }

    fn own_ending(&self, fact: &Fact, is_last_traceback: bool) -> Option<Ending> {
        match &fact.what {
            What::Raised(traceback) if self.ended_its_process(traceback, is_last_traceback) => {
                Some(raised(traceback))
            }
            What::Aborted(ending) => Some(ending.clone()),
            What::Crashed { reason, .. } => Some(Ending::Crashed {
                reason: reason.clone(),
            }),
            What::TimedOut => Some(Ending::TimedOut),
            _ => None,
        }
    }

    /// What a launcher's word means for a process that said nothing itself.
    fn by_exit(&self, exit: Exit, rank: Option<Rank>) -> Ending {
        let was_stopped = rank.is_some_and(|rank| self.stopped.contains(&rank));
        match exit {
            Exit::Status(status) => Ending::Exited {
                failed: status != 0,
            },
            // The watchdog ends a wait by aborting.
            Exit::Signal(SIGABRT) if self.has_timeout => Ending::TimedOut,
            Exit::Signal(signal @ (SIGTERM | SIGINT | SIGHUP)) => Ending::Signalled { signal },
            Exit::Signal(signal) if was_stopped => Ending::Signalled { signal },
            Exit::Signal(SIGKILL) | Exit::OutOfMemory | Exit::Vanished => Ending::Killed {
                signal: (exit != Exit::Vanished).then_some(SIGKILL),
                out_of_memory: self.out_of_memory,
            },
            Exit::Signal(signal) => Ending::Crashed {
                reason: signal_description(signal),
            },
        }
    }

    fn is_after_the_end(&self, index: usize, fact: &Fact) -> bool {
        self.over_at
            .get(&fact.file)
            .is_some_and(|&over| over < index)
    }
}

fn raised(traceback: &Traceback) -> Ending {
    let Traceback {
        name,
        message,
        stack,
        ..
    } = traceback.clone();
    if name == "KeyboardInterrupt" {
        Ending::Signalled { signal: SIGINT }
    } else if message.contains("is killed by signal: Terminated") {
        Ending::Signalled { signal: SIGTERM }
    } else {
        Ending::Raised {
            name,
            message,
            stack,
        }
    }
}

/// The last exception before any word of the job's end, unless the job is seen to train after it.
pub fn last_unexplained(facts: &[Fact]) -> Option<Ending> {
    let is_the_end = |fact: &Fact| matches!(fact.what, What::Cancelled(_) | What::Exited(_));
    let end = facts.iter().position(is_the_end).unwrap_or(facts.len());
    let last = facts[..end].iter().rev().find_map(|fact| match &fact.what {
        What::Raised(traceback) => Some(traceback),
        _ => None,
    });
    let is_open = |own: &&Traceback| {
        own.lines_after.progress == 0 && own.lines_after.others <= LINES_AFTER_A_FATAL_ERROR
    };
    last.filter(is_open).map(raised)
}

/// The log's last error, if it is of another type than those that ended a process, and came long
/// after them. Runs that were appended to one file need not show where each begins.
pub fn much_later(facts: &[Fact], ended: &[&Ending]) -> Option<Ending> {
    let mut tracebacks = facts.iter().filter_map(|fact| match &fact.what {
        What::Raised(traceback) => Some(traceback),
        _ => None,
    });
    let is_reported = |own: &&Traceback| {
        let mut endings = ended.iter();
        endings.any(|ending| matches!(ending, Ending::Raised { name, .. } if *name == own.name))
    };
    let last = tracebacks.next_back().filter(|last| {
        last.reach >= Reach::Top
            && !is_reported(last)
            && !is_communication_error(&last.name, &last.message)
    })?;
    let between = tracebacks
        .find(is_reported)?
        .lines_after
        .since(last.lines_after);
    let is_far = between.progress + between.failures + between.others > LINES_AFTER_A_FATAL_ERROR;
    Some(raised(last)).filter(|ending| is_far && ending.is_own_failure())
}

/// An ending without a rank, and the launcher's words that would fit it.
struct Nameless {
    process: Unranked,
    fits: fn(Exit) -> bool,
}

/// Sets each trace's ending and last stack. Returns the endings that no rank can be found for, and
/// the errors that came too late to be a cause.
pub fn assign(
    facts: &[Fact],
    traces: &mut BTreeMap<Rank, Trace>,
) -> (Vec<Unranked>, Vec<(Rank, Ending)>) {
    let mut late_errors = Vec::new();
    let context = Context::of(facts);
    let last_traceback = facts
        .iter()
        .rposition(|fact| matches!(fact.what, What::Raised(_)));
    let (mut nameless, mut first_error): (Vec<Nameless>, Option<Ending>) = (Vec::new(), None);
    for (index, fact) in facts.iter().enumerate() {
        let mut ending = context.own_ending(fact, Some(index) == last_traceback);
        let stack = match &fact.what {
            What::Stood(stack) | What::Crashed { stack, .. } => stack,
            What::Raised(traceback) if ending.is_some() => &traceback.stack,
            _ => &[][..],
        };
        // Another node's launcher does not stop this rank, and a signal does not end it with a status.
        let failed_by_itself = || {
            let has_status = fact
                .who
                .rank
                .is_some_and(|rank| context.with_error_status.contains(&rank));
            let is_known =
                |known: &Ending| ending.as_ref().is_some_and(|own| are_alike(own, known));
            (has_status && !context.has_timeout && !context.was_cancelled)
                || first_error.as_ref().is_some_and(is_known)
        };
        let is_echo = context.is_after_the_end(index, fact) && !failed_by_itself();
        first_error = first_error.or_else(|| {
            ending
                .clone()
                .filter(|own| !is_echo && own.is_own_failure())
        });
        let late = ending.take_if(|ending| is_echo && ending.is_own_failure());
        late_errors.extend(fact.who.rank.zip(late));
        if let Some(trace) = fact.who.rank.and_then(|rank| traces.get_mut(&rank)) {
            trace.ending = trace.ending.take().or(ending);
            if trace.snapshot.is_none() && !stack.is_empty() {
                let (waiting, stack) = (waits_for_ranks(stack).is_some(), stack.to_vec());
                trace.snapshot = Some(Snapshot {
                    stack,
                    waiting,
                    waits_for_device: false,
                });
            }
        } else if let Some(ending) = ending {
            let process = Unranked {
                stack: stack.to_vec(),
                ..unranked(fact, ending)
            };
            add(&mut nameless, process, fitting_exit(&fact.what));
        }
    }
    let is_told_of_a_rank = |other: &Nameless| {
        let mut endings = traces.values().filter_map(|trace| trace.ending.as_ref());
        endings.any(|ending| are_alike(ending, &other.process.ending))
    };
    nameless.retain(|other| !is_told_of_a_rank(other));
    name_by_exits(facts, traces, &mut nameless);
    let mut left: Vec<Unranked> = nameless.into_iter().map(|other| other.process).collect();
    by_launchers(facts, &context, traces, &mut left);
    (left, late_errors)
}

fn unranked(fact: &Fact, ending: Ending) -> Unranked {
    Unranked {
        ending,
        stack: Vec::new(),
        count: 1,
        host: fact.who.host.clone(),
        pid: fact.who.pid,
    }
}

fn fitting_exit(what: &What) -> fn(Exit) -> bool {
    match what {
        What::Raised(_) => |exit| matches!(exit, Exit::Status(1..)),
        What::Aborted(_) => |exit| exit == Exit::Signal(SIGABRT),
        What::Crashed { .. } => {
            |exit| matches!(exit, Exit::Signal(signal) if ![SIGTERM, SIGKILL].contains(&signal))
        }
        _ => |_| false,
    }
}

/// Ranks that fail alike differ in the numbers of their messages, and may print into each other's line.
fn are_alike(a: &Ending, b: &Ending) -> bool {
    let words = |ending: &Ending| {
        let first_line = ending.message().lines().next().unwrap_or("");
        first_line.replace(|letter: char| !letter.is_alphabetic(), "")
    };
    match (a, b) {
        (Ending::Raised { name, .. }, Ending::Raised { name: other, .. }) => {
            let (a, b) = (words(a), words(b));
            let is_torn = |long: &str, short: &str| {
                let rest = long.strip_prefix(short).filter(|_| !short.is_empty());
                rest.is_some_and(|rest| rest.starts_with(name) || rest.starts_with(short))
            };
            name == other && (a == b || is_torn(&a, &b) || is_torn(&b, &a))
        }
        _ => a == b,
    }
}

fn add(nameless: &mut Vec<Nameless>, process: Unranked, fits: fn(Exit) -> bool) {
    let is_alike = |known: &Nameless| are_alike(&known.process.ending, &process.ending);
    match nameless.iter().position(is_alike) {
        Some(index) => {
            let known = &mut nameless[index].process;
            let is_same =
                known.pid.is_some() && (known.pid, &known.host) == (process.pid, &process.host);
            known.count += usize::from(!is_same);
        }
        None if nameless.len() < MOST_UNRANKED => nameless.push(Nameless { process, fits }),
        None => {}
    }
}

/// An error without a rank is that of the ranks which exited accordingly, if their numbers match.
fn name_by_exits(facts: &[Fact], traces: &mut BTreeMap<Rank, Trace>, nameless: &mut Vec<Nameless>) {
    let own_failures = nameless
        .iter()
        .filter(|other| other.process.ending.is_own_failure())
        .count();
    // A rank that lost its connection did so after the failed one had exited. One that timed out
    // may have exited first.
    let has_timeout = nameless.iter().any(|other| {
        other.process.ending.is_secondary() && is_timeout(other.process.ending.message())
    });
    nameless.sort_by_key(|other| !other.process.ending.is_own_failure());
    let mut is_open = false;
    nameless.retain(|Nameless { process, fits }| {
        let exited = facts
            .iter()
            .filter(|fact| matches!(fact.what, What::Exited(exit) if fits(exit)));
        let ranks = exited.filter_map(|fact| fact.who.rank);
        let ranks: BTreeSet<Rank> = ranks.filter(|rank| traces[rank].ending.is_none()).collect();
        let is_named = if process.ending.is_own_failure() {
            own_failures == 1 && !has_timeout && ranks.len() == process.count
        } else {
            !is_open && !ranks.is_empty()
        };
        is_open |= !is_named;
        for trace in ranks.iter().filter(|_| is_named) {
            traces.entry(*trace).and_modify(|trace| {
                let stack = process.stack.clone();
                trace.ending = Some(process.ending.clone());
                trace.snapshot = (!stack.is_empty()).then_some(Snapshot {
                    waits_for_device: false,
                    stack,
                    waiting: false,
                });
            });
        }
        !is_named
    });
}

fn by_launchers(
    facts: &[Fact],
    context: &Context,
    traces: &mut BTreeMap<Rank, Trace>,
    left: &mut Vec<Unranked>,
) {
    let (mut unexplained, mut stopped) = (None, None);
    let exits = facts
        .iter()
        .enumerate()
        .filter(|(_, fact)| matches!(fact.what, What::Exited(_)));
    let signals = facts.iter().enumerate().filter(|(_, fact)| {
        matches!(
            fact.what,
            What::SignalledDump
                | What::ToldToStop
                | What::Counters {
                    of_timeout: true,
                    ..
                }
        )
    });
    for (index, fact) in exits.chain(signals) {
        let is_late = context.is_after_the_end(index, fact);
        let ending = match fact.what {
            What::Exited(Exit::Status(1..)) if is_late && context.has_timeout => Ending::TimedOut,
            What::Exited(exit) => context.by_exit(exit, fact.who.rank),
            What::ToldToStop => Ending::Signalled { signal: SIGTERM },
            _ => Ending::TimedOut,
        };
        // A scheduler kills whatever is left of a job that is over.
        let is_killed_late = is_late
            && matches!(
                ending,
                Ending::Killed {
                    out_of_memory: false,
                    ..
                }
            )
            && fact.who.task.is_some();
        let ending = if is_killed_late {
            Ending::Signalled { signal: SIGKILL }
        } else {
            ending
        };
        match fact.who.rank.and_then(|rank| traces.get_mut(&rank)) {
            Some(trace) => _ = trace.ending.get_or_insert(ending),
            None if matches!(ending, Ending::Killed { .. } | Ending::Crashed { .. }) => {
                unexplained = unexplained
                    .filter(|known: &Unranked| !known.host.is_empty())
                    .or(Some(unranked(fact, ending)));
            }
            None if left.is_empty() && !matches!(ending, Ending::Signalled { .. }) => {
                unexplained.get_or_insert(unranked(fact, ending));
            }
            None if matches!(fact.what, What::Exited(_)) => {
                stopped.get_or_insert(unranked(fact, ending));
            }
            None => {}
        }
    }
    // A launcher's own status adds nothing to the end of one of its ranks.
    let ranked = traces.values().filter_map(|trace| trace.ending.as_ref());
    let mut known = ranked.chain(left.iter().map(|other| &other.ending));
    unexplained.take_if(|process| {
        let is_weak = matches!(process.ending, Ending::Exited { .. } | Ending::TimedOut)
            || process.ending.is_abort();
        known.any(|ending| ending.is_own_failure() || (is_weak && ending.is_secondary()))
    });
    left.extend(unexplained);
    if left.is_empty() && traces.values().all(|trace| trace.ending.is_none()) {
        left.extend(stopped);
    }
}
