//! Numbers the calls of profiler traces, whose windows may begin and end at different points of the job.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Job;
use crate::model::*;

/// One rank's collectives on one group that lie in the shared window.
struct Lane {
    who: usize,
    calls: Vec<u32>,
}

pub fn line_up(job: &mut Job) {
    let sound: Vec<usize> = job.everyone().filter(|&who| !job.traces[who].limits.holes).collect();
    let stepped = sound.iter().all(|&who| !job.traces[who].steps.is_empty());
    let mut shared_steps = sound.first().map_or(Vec::new(), |&who| job.traces[who].steps.clone());
    shared_steps.retain(|step| sound.iter().all(|&who| job.traces[who].steps.binary_search(step).is_ok()));
    let same_steps = sound.iter().all(|&who| job.traces[who].steps == shared_steps);

    let mut groups: BTreeMap<(String, Members), Vec<Lane>> = BTreeMap::new();
    for &who in &sound {
        let trace = &job.traces[who];
        let mut lanes = vec![Vec::new(); trace.groups.len()];
        for (index, call) in (0..).zip(trace.calls()) {
            let inside =
                !stepped || same_steps || call.seq != UNKNOWN || shared_steps.binary_search(&call.step).is_ok();
            if inside && !trace.stream.signature(call).op.is_transfer() {
                lanes[call.group as usize].push(index);
            }
        }
        for (view, calls) in trace.groups.iter().zip(lanes) {
            groups.entry((view.name.clone(), view.members.clone())).or_default().push(Lane { who, calls });
        }
    }
    for mut lanes in groups.into_values() {
        let numbered = |lane: &Lane| lane.calls.iter().all(|&call| job.traces[lane.who].call(call).seq != UNKNOWN);
        if !lanes.iter().all(numbered) {
            if !stepped {
                drop_leading_calls(job, &mut lanes);
            }
            for lane in &lanes {
                let calls = &mut Arc::make_mut(&mut job.traces[lane.who].stream).calls;
                (1..).zip(&lane.calls).for_each(|(seq, &call)| calls[call as usize].seq = seq);
            }
        }
        mark_unanswered(job, &lanes, stepped);
    }
}

fn agree(job: &Job, a: (usize, &[u32]), b: (usize, &[u32])) -> bool {
    let same =
        |(&x, &y)| crate::align::difference(job.traces[a.0].signature(x), job.traces[b.0].signature(y)).is_none();
    a.1.iter().zip(b.1).all(same)
}

/// With no step numbers to go by, finds the calls that came before some rank's window opened.
fn drop_leading_calls(job: &Job, lanes: &mut [Lane]) {
    let host = |lane: &Lane| &job.traces[lane.who].identity.host;
    let time = |lane: &Lane, call: u32| job.traces[lane.who].times[call as usize];
    let opened = lanes.iter().filter_map(|lane| Some(time(lane, *lane.calls.first()?).issued)).max().unwrap_or(0);
    // A call that finished before a rank's first one began cannot be that call.
    let early = |lane: &Lane| {
        let finished_early = |&call: &u32| {
            job.traces[lane.who].signature(call).op.needs_everyone() && (1..opened).contains(&time(lane, call).finished)
        };
        lane.calls.iter().rposition(finished_early).map_or(0, |last| last + 1)
    };
    let timed = lanes.iter().all(|lane| lane.calls.iter().any(|&call| time(lane, call).finished > 0));
    if timed && lanes.iter().all(|lane| host(lane) == host(&lanes[0]) && early(lane) < lane.calls.len()) {
        return lanes.iter_mut().for_each(|lane| drop(lane.calls.drain(..early(lane))));
    }
    // Otherwise prefer any offset at which the ranks agree to a difference that may be none.
    let Some((reference, rest)) = lanes.split_first() else { return };
    let lead = |lane: &Lane| {
        let reach = (reference.calls.len().max(lane.calls.len()) / 2).min(4096) as isize;
        let fits = |&lead: &isize| {
            let ours = lane.calls.get(lead.max(0) as usize..).unwrap_or_default();
            let theirs = reference.calls.get((-lead).max(0) as usize..).unwrap_or_default();
            let overlaps_enough =
                lead == 0 || 2 * ours.len().min(theirs.len()) > lane.calls.len().min(reference.calls.len());
            overlaps_enough && agree(job, (lane.who, ours), (reference.who, theirs))
        };
        (0..=reach).flat_map(|distance| [distance, -distance]).find(fits).unwrap_or(0)
    };
    let leads: Vec<isize> = [0].into_iter().chain(rest.iter().map(lead)).collect();
    let least = leads.iter().copied().min().unwrap_or(0);
    for (lane, lead) in lanes.iter_mut().zip(leads) {
        lane.calls.drain(..((lead - least) as usize).min(lane.calls.len()));
    }
}

/// A call beyond another rank's last one is evidence only if that rank's window would have shown its own.
fn mark_unanswered(job: &mut Job, lanes: &[Lane], stepped: bool) {
    let last_seq = |lane: &Lane| lane.calls.last().map_or(0, |&call| job.traces[lane.who].call(call).seq);
    let Some(shortest) = lanes.iter().min_by_key(|lane| last_seq(lane)) else { return };
    let (floor, covered) = (last_seq(shortest), job.traces[shortest.who].steps.clone());
    for lane in lanes {
        let trace = &job.traces[lane.who];
        let beyond = &lane.calls[lane.calls.partition_point(|&call| trace.call(call).seq <= floor)..];
        let Some((&first, later)) = beyond.split_first() else { continue };
        let finished = trace.times[first as usize].finished;
        // A gloo call that failed is the last that its rank began.
        let was_last = trace.signature(first).backend == "gloo"
            && later.iter().all(|&call| finished == 0 || trace.times[call as usize].issued < finished);
        if if stepped { covered.contains(&trace.call(first).step) } else { was_last } {
            Arc::make_mut(&mut job.traces[lane.who].stream).calls[first as usize].state = State::Pending;
        }
    }
}
