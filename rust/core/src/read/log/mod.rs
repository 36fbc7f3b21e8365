//! All that a job and its launchers print, as evidence about its ranks.
//!
//! 1. `scan` keeps the parts of a file that hold a known word. `lines` takes their prefixes off,
//!    with `prefixes` for those that it does not know.
//! 2. `messages` has the table of all that is recognised. `blocks` joins the
//!    messages that span lines, with `tracebacks`, `threads` and `ncclras`. That gives facts.
//! 3. `attempts` sorts the facts of all files into starts of the job.
//! 4. `ranks` finds whom each fact is about, and `endings` and `calls` make a trace of each rank.

mod attempts;
mod blocks;
mod calls;
mod clock;
mod endings;
mod fact;
mod keywords;
mod lines;
mod messages;
mod ncclras;
#[cfg(test)]
mod order_tests;
mod output;
mod prefixes;
mod ranks;
mod scan;
#[cfg(test)]
mod tests;
mod threads;
mod tracebacks;

use std::collections::BTreeMap;
use std::io::{self, Read};

use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::model::{
    Cancellation, Identity, JobFacts, Limits, NetworkError, Rank, Source, Trace, Witness, sorted,
};
use attempts::Attempt;
use fact::{Fact, What};

const MOST_NETWORK_ERRORS: usize = 4096;

/// What one file says.
#[derive(Debug, Serialize, Deserialize)]
pub struct Log {
    pub file: String,
    facts: Vec<Fact>,
}

/// One start of a job, from all the files that tell of it.
pub struct LoggedJob {
    pub traces: Vec<Trace>,
    pub facts: JobFacts,
    pub span: Option<(i64, i64)>,
}

/// A log is any text. One on a shared disk can hold runs of zeros, at its start too.
pub fn recognises(head: &[u8]) -> bool {
    let text = head.iter().skip_while(|&&byte| byte == 0);
    let mut first_line = text.take(256).take_while(|&&byte| byte != b'\n');
    let is_our_report = head.starts_with(b"{\"schema_version\"");
    !head.is_empty() && !is_our_report && first_line.all(|&byte| byte != 0)
}

pub fn read(file: &str, input: &mut dyn Read) -> io::Result<Log> {
    Ok(Log {
        file: file.into(),
        facts: blocks::facts(scan::scan(input)?),
    })
}

/// The processes that the text of NCCL's RAS service names, and whether each is behind its peers.
pub fn named_by_ncclras(text: &str) -> BTreeMap<(String, u32), bool> {
    let mut processes = BTreeMap::new();
    for fact in read("", &mut text.as_bytes()).map_or(Vec::new(), |log| log.facts) {
        if let Some(pid) = fact.who.pid {
            *processes.entry((fact.who.host, pid)).or_default() |=
                fact.what == What::Missed(Witness::Ncclras);
        }
    }
    processes
}

/// Oldest first, as far as the files say.
pub fn into_jobs(logs: Vec<Log>, rank_pattern: Option<&Regex>) -> Vec<LoggedJob> {
    let attempts = attempts::sort(logs, rank_pattern);
    attempts.into_iter().map(into_job).collect()
}

fn into_job(mut attempt: Attempt) -> LoggedJob {
    let naming = ranks::resolve(&mut attempt.facts);
    let facts = &attempt.facts;
    let mut traces: BTreeMap<Rank, Trace> = BTreeMap::new();
    for fact in facts {
        if let Some(rank) = fact.who.rank {
            let trace = traces
                .entry(rank)
                .or_insert_with(|| new_trace(rank, &attempt));
            describe(trace, fact, &attempt.files[fact.file]);
        }
    }
    let (unranked, late_errors) = endings::assign(facts, &mut traces);
    calls::assign(facts, &mut traces);
    let world_size = world_size(facts, &traces);
    for trace in traces.values_mut() {
        trace.world_size = world_size;
    }
    let has = |wanted: fn(&What) -> bool| facts.iter().any(|fact| wanted(&fact.what));
    let ranked = traces.values().filter_map(|trace| trace.ending.as_ref());
    let ended: Vec<_> = ranked
        .chain(unranked.iter().map(|other| &other.ending))
        .collect();
    let mut job = JobFacts {
        much_later_error: endings::much_later(facts, &ended),
        unranked,
        late_errors,
        naming,
        succeeded: fact::job_succeeded(facts),
        omits_lines: has(|what| matches!(what, What::LinesOmitted)),
        network_errors: network_errors(facts),
        files: attempt.files.clone(),
        last_words: facts.iter().find_map(|fact| match &fact.what {
            What::LastWords(text) => Some(text.clone()),
            _ => None,
        }),
        last_traceback: endings::last_unexplained(facts),
        ..JobFacts::default()
    };
    for fact in facts {
        match fact.what {
            What::HostLost => job.lost_hosts.push(fact.who.host.clone()),
            // The scheduler's reason says more than the signal by which it acted.
            What::Cancelled(why)
                if job.cancelled.is_none() || !matches!(why, Cancellation::Signal(_)) =>
            {
                job.cancelled = Some(why);
            }
            _ => {}
        }
    }
    job.lost_hosts = sorted(job.lost_hosts);
    LoggedJob {
        traces: traces.into_values().collect(),
        facts: job,
        span: attempt.span,
    }
}

fn new_trace(rank: Rank, attempt: &Attempt) -> Trace {
    Trace {
        source: Source::Log,
        rank: Some(rank),
        span: attempt.span,
        identity: Identity {
            attempt: attempt.restarts,
            ..Identity::default()
        },
        limits: Limits {
            lacks_start: true,
            blind_spots: true,
            ..Limits::default()
        },
        ..Trace::default()
    }
}

fn describe(trace: &mut Trace, fact: &Fact, file: &String) {
    if !trace.files.contains(file) {
        trace.files.push(file.clone());
    }
    if trace.identity.host.is_empty() {
        trace.identity.host.clone_from(&fact.who.host);
    }
    trace.identity.pid = fact.who.pid.unwrap_or(trace.identity.pid);
    if let What::Missed(witness) = fact.what {
        trace.missed_by.get_or_insert(witness);
    }
}

/// Only a size that is stated counts. The ranks that printed something need not be all.
fn world_size(facts: &[Fact], traces: &BTreeMap<Rank, Trace>) -> Option<u32> {
    let stated = facts.iter().filter_map(|fact| match fact.what {
        What::WorldSize(size) | What::InCommunicator { size, .. } => Some(size),
        _ => None,
    });
    let declared = traces.values().filter_map(|trace| trace.world_size);
    let highest = traces.keys().next_back();
    let largest = stated.chain(declared).max();
    largest.filter(|size| highest.is_none_or(|highest| highest < size))
}

fn network_errors(facts: &[Fact]) -> Vec<NetworkError> {
    let mut hosts = BTreeMap::new();
    for fact in facts {
        if let What::Address(address) = &fact.what {
            hosts.insert(address, &fact.who.host);
        }
    }
    let errors = facts.iter().filter_map(|fact| match &fact.what {
        What::NetworkError { peer, text, kind } => Some(NetworkError {
            host: fact.who.host.clone(),
            peer_address: peer.clone(),
            peer_host: hosts.get(peer).map_or(String::new(), |&host| host.clone()),
            text: text.clone(),
            kind: *kind,
        }),
        _ => None,
    });
    errors.take(MOST_NETWORK_ERRORS).collect()
}
