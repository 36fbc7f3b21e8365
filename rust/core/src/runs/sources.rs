//! Where one run left several kinds of file, the best kind is aligned and the others add what it
//! lacks.

use rustc_hash::FxHashMap;

use super::cluster::{Cluster, shared_prefix, time_between};
use super::merge::attach;
use crate::model::{Ending, Movement, Op, Rank, Source, Trace};

/// This many ranks are enough to show that a log is of a run.
const MOST_WITNESSES: usize = 64;

pub fn join(mut clusters: Vec<Cluster>, logs: Vec<Cluster>) -> Vec<Cluster> {
    clusters.sort_by_key(|cluster| cluster.first().source);
    let mut kept: Vec<Cluster> = Vec::new();
    for cluster in clusters {
        if let Some(cluster) = add_to_nearest(&mut kept, cluster, overlaps) {
            kept.push(cluster);
        }
    }
    kept.sort_by_key(|cluster| cluster.span);
    let logs = logs
        .into_iter()
        .filter_map(|log| add_to_nearest(&mut kept, log, is_logged_in));
    let (mut failed, mut uneventful): (Vec<Cluster>, Vec<Cluster>) = Default::default();
    for log in logs {
        if shows_a_failure(&log) {
            failed.push(log);
            continue;
        }
        if let Some(last) = failed.last_mut() {
            last.facts.is_started_again |= last.facts.files == log.facts.files;
        }
        uneventful.push(log);
    }
    // Any text counts as a log, so one that tells nothing is a run only where there is no other.
    if kept.is_empty() && failed.is_empty() {
        failed.extend(
            uneventful
                .into_iter()
                .max_by_key(|log| (log.span, log.facts.succeeded)),
        );
    }
    failed.extend(kept);
    failed
}

/// Gives `lesser` back if no cluster fits it.
fn add_to_nearest(
    kept: &mut [Cluster],
    lesser: Cluster,
    fits: fn(&Cluster, &Cluster) -> bool,
) -> Option<Cluster> {
    let fitting = kept
        .iter_mut()
        .filter(|known| known.has_same_world(&lesser) && fits(known, &lesser));
    let Some(better) = fitting.max_by_key(|known| shared_prefix(known.file(), lesser.file()))
    else {
        return Some(lesser);
    };
    add_lesser(better, lesser);
    None
}

pub fn shows_a_failure(log: &Cluster) -> bool {
    let tells = |trace: &Trace| {
        trace.ending.is_some()
            || trace.snapshot.is_some()
            || trace.missed_by.is_some()
            || !trace.groups.is_empty()
    };
    log.facts.shows_a_failure()
        || (!log.facts.succeeded
            && (!log.facts.network_errors.is_empty() || log.traces.iter().any(tells)))
}

fn overlaps(better: &Cluster, lesser: &Cluster) -> bool {
    better.first().source < lesser.first().source
        && better.span.is_some()
        && lesser.span.is_some()
        && time_between(better.span, lesser.span) == 0
}

/// A log's times have no year or zone, so the proof is a process, an error or a call that both
/// hold.
fn is_logged_in(better: &Cluster, log: &Cluster) -> bool {
    let numbers = |trace: &Trace| -> Vec<(Op, u32)> {
        trace
            .calls()
            .map(|call| (call.op(), call.backend_seq))
            .collect()
    };
    let raised = |trace: &Trace| match &trace.ending {
        Some(Ending::Raised { name, stack, .. }) => {
            Some((name.clone(), stack.first().map(|frame| frame.line)))
        }
        _ => None,
    };
    let telling = log
        .traces
        .iter()
        .filter(|trace| trace.ending.is_some() || trace.calls().len() > 0);
    telling.take(MOST_WITNESSES).any(|logged| {
        let twin = better.traces.iter().find(|trace| trace.rank == logged.rank);
        let known = numbers(twin.unwrap_or(better.first()));
        let pids = twin
            .map(|twin| [twin.identity.pid, logged.identity.pid])
            .filter(|pids| !pids.contains(&0));
        let is_same = || {
            numbers(logged).iter().any(|call| known.contains(call))
                || twin.is_some_and(|twin| raised(twin).is_some() && raised(twin) == raised(logged))
        };
        pids.map_or_else(is_same, |[ours, theirs]| ours == theirs)
    })
}

fn add_lesser(better: &mut Cluster, lesser: Cluster) {
    let has_moved_on = |trace: &Trace| {
        trace
            .watch
            .as_ref()
            .is_some_and(|watch| watch.movement == Movement::Moving)
    };
    let is_of_dumps = better.first().source == Source::FlightRecorder;
    // The dumps are then of a wait that has ended.
    if is_of_dumps && lesser.traces.iter().any(has_moved_on) {
        *better = lesser;
        return;
    }
    let index: FxHashMap<Option<Rank>, usize> = better
        .traces
        .iter()
        .enumerate()
        .map(|(index, trace)| (trace.rank, index))
        .collect();
    for trace in lesser.traces {
        let stands_in = trace.ending.is_some() || !trace.groups.is_empty() || trace.watch.is_some();
        match index.get(&trace.rank) {
            Some(&known) => attach(&mut better.traces[known], trace),
            None if is_of_dumps && stands_in && trace.source != Source::Profiler => {
                better.traces.push(trace);
            }
            None => {}
        }
    }
    better
        .facts
        .network_errors
        .extend(lesser.facts.network_errors);
    better.facts.lost_hosts.extend(lesser.facts.lost_hosts);
}
