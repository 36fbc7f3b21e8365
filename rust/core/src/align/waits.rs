//! Who waits for whom when the records end, over all groups.

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::FxHashMap;

use super::{Alignment, Group, Point, Presence};
use crate::model::*;
use crate::runs::Job;

/// A collective, or one end of a transfer, that some ranks are held up by.
#[derive(Debug, Default)]
pub struct Wait {
    pub group: usize,
    pub waiters: Vec<Point>,
    /// Members that have not issued it.
    pub absent: Vec<usize>,
    /// Members that have, but cannot have begun it: their device has earlier work, or they are gone.
    pub behind: Vec<usize>,
    pub unseen: Vec<Rank>,
}

impl Wait {
    pub fn awaited(&self) -> impl Iterator<Item = usize> + '_ {
        self.absent.iter().chain(&self.behind).copied()
    }

    pub fn everyone_is_in_it(&self) -> bool {
        self.absent.is_empty() && self.behind.is_empty() && self.unseen.is_empty()
    }
}

/// Ranks and waits that lead only to each other.
pub struct Knot {
    pub whos: Vec<usize>,
    pub waits: Vec<usize>,
}

pub struct Waits {
    pub waits: Vec<Wait>,
    /// For each trace, what holds it up.
    pub of: Vec<Vec<usize>>,
    /// For each trace, the waits in which it is awaited.
    pub on: Vec<Vec<usize>>,
    /// For each trace, a collective that peers finished with its help and that it never saw finish.
    pub lost: Vec<Option<u32>>,
}

/// What one rank is held up by.
#[derive(Default)]
struct Held {
    calls: Vec<u32>,
    /// Its device has not begun the calls after this one.
    front: Option<u32>,
}

impl Waits {
    /// `gone` are the ranks that ended of their own accord, and so wait for nothing.
    pub fn new(job: &Job, alignment: &Alignment, gone: &[bool]) -> Self {
        let open = open_calls(job, alignment);
        let lost: Vec<Option<u32>> = job.everyone().map(|who| lost_call(job, alignment, who)).collect();
        let held = |who: usize| {
            let idle = gone[who] || lost[who].is_some() || alignment.stale[who] || job.traces[who].limits.cut;
            if idle { Held::default() } else { held_by(job, alignment, who, &open[who]) }
        };
        let held: Vec<Held> = job.everyone().map(held).collect();
        let out_of_it = |who: usize, call: Option<u32>| {
            gone[who] || lost[who].is_some() || held[who].front.zip(call).is_some_and(|(front, call)| front < call)
        };
        let mut waits: Vec<Wait> = Vec::new();
        let mut of = vec![Vec::new(); job.traces.len()];
        let mut ids = FxHashMap::default();
        for (who, call) in job.everyone().flat_map(|who| held[who].calls.iter().map(move |&call| (who, call))) {
            let (trace, group) = (&job.traces[who], alignment.group_id(job, who, call));
            let transfer = trace.signature(call).op.is_transfer();
            let key = if transfer { (group, call, Some(who)) } else { (group, trace.call(call).seq, None) };
            let id = *ids.entry(key).or_insert_with(|| {
                let mut wait = Wait { group, ..Wait::default() };
                if transfer {
                    await_peer(job, alignment, &held, Point::at(who, call), &mut wait);
                } else {
                    await_members(job, alignment, key.1, &out_of_it, &mut wait);
                }
                waits.push(wait);
                waits.len() - 1
            });
            waits[id].waiters.push(Point::at(who, call));
            of[who].push(id);
        }
        let mut on = vec![Vec::new(); job.traces.len()];
        waits.iter().enumerate().for_each(|(id, wait)| wait.awaited().for_each(|who| on[who].push(id)));
        Self { waits, of, on, lost }
    }

    /// Awaited, and waiting for no one: the ends of the chains.
    pub fn ends(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.of.len()).filter(|&who| self.of[who].is_empty() && !self.on[who].is_empty())
    }

    /// The ranks that wait for any of `whos`, directly or not.
    pub fn blocked_by(&self, whos: &[usize]) -> Vec<usize> {
        let mut reached = vec![false; self.of.len()];
        let mut followed = vec![false; self.waits.len()];
        let mut queue = whos.to_vec();
        whos.iter().for_each(|&who| reached[who] = true);
        while let Some(who) = queue.pop() {
            // A collective that everyone is in waits for whatever else holds one of them up.
            let shared = self.of[who].iter().filter(|&&id| self.waits[id].everyone_is_in_it());
            for &id in self.on[who].iter().chain(shared).filter(|&&id| !std::mem::replace(&mut followed[id], true)) {
                let waiters = self.waits[id].waiters.iter().map(|point| point.who);
                queue.extend(waiters.filter(|&waiter| !std::mem::replace(&mut reached[waiter], true)));
            }
        }
        whos.iter().for_each(|&who| reached[who] = false);
        (0..reached.len()).filter(|&who| reached[who]).collect()
    }

    /// Cycles with no way out: nothing else, seen or unseen, explains why they do not move.
    pub fn knots(&self) -> Vec<Knot> {
        let ranks = self.of.len();
        let mut graph = DiGraph::<(), ()>::new();
        (0..ranks + self.waits.len()).for_each(|_| _ = graph.add_node(()));
        for (id, wait) in self.waits.iter().enumerate() {
            let node = NodeIndex::new(ranks + id);
            let waiters = || wait.waiters.iter().map(|point| point.who);
            waiters().for_each(|who| _ = graph.add_edge(NodeIndex::new(who), node, ()));
            let onward = wait.awaited().chain(waiters().filter(|_| wait.everyone_is_in_it()));
            onward.for_each(|who| _ = graph.add_edge(node, NodeIndex::new(who), ()));
        }
        let components = kosaraju_scc(&graph);
        let mut component_of = vec![0; graph.node_count()];
        components
            .iter()
            .enumerate()
            .for_each(|(id, nodes)| nodes.iter().for_each(|node| component_of[node.index()] = id));
        let closed = |(id, nodes): &(usize, &Vec<NodeIndex>)| {
            // Unseen ranks cannot free a cycle, so waiting for them as well is no way out.
            let leaves = |next: NodeIndex| component_of[next.index()] != *id;
            nodes.len() > 1 && !nodes.iter().any(|&node| graph.neighbors(node).any(leaves))
        };
        let knot = |(_, nodes): (usize, &Vec<NodeIndex>)| {
            let mut nodes: Vec<usize> = nodes.iter().map(|node| node.index()).collect();
            nodes.sort_unstable();
            let waits = nodes.split_off(nodes.partition_point(|&node| node < ranks));
            Knot { whos: nodes, waits: waits.into_iter().map(|node| node - ranks).collect() }
        };
        let mut knots: Vec<Knot> = components.iter().enumerate().filter(closed).map(knot).collect();
        knots.sort_by_key(|knot| knot.whos[0]);
        knots
    }
}

/// For each trace, its first call on each group or channel that some rank which we can see has not answered.
pub fn open_calls(job: &Job, alignment: &Alignment) -> Vec<Vec<u32>> {
    let mut open = alignment.transfers.unanswered.clone();
    for group in alignment.groups.iter().filter(|group| group.seats.iter().any(|seat| seat.issued.is_some())) {
        let judged = |&who: &usize| {
            let trace = &job.traces[who];
            // A wrapped dump with no trace of a group may just have dropped it.
            let forgot = trace.limits.lacks_start && group.seat(who).is_none_or(|seat| seat.issued.is_none());
            !(trace.limits.cut
                || trace.limits.holes
                || alignment.stale[who]
                || (forgot && trace.source != Source::Journal))
        };
        let members = group.members.iter().filter_map(|rank| job.who(rank)).filter(judged);
        let Some(floor) = members.map(|who| group.seat(who).and_then(|seat| seat.issued)).min() else { continue };
        for seat in group.seats.iter().filter(|seat| job.traces[seat.who].source != Source::Profiler) {
            let (trace, lane) = (&job.traces[seat.who], &seat.lane.collectives);
            let beyond = &lane[lane.partition_point(|&call| Some(trace.call(call).seq) <= floor)..];
            open[seat.who].extend(beyond.iter().find(|&&call| trace.call(call).state != State::Done));
        }
    }
    open.iter_mut().for_each(|calls| calls.sort_unstable());
    open
}

fn pending_calls<'a>(alignment: &'a Alignment, who: usize) -> impl Iterator<Item = (&'a Group, u32)> + 'a {
    let seats =
        alignment.groups_known_to(who).iter().map(move |&id| (&alignment.groups[id], alignment.groups[id].seat(who)));
    seats.flat_map(|(group, seat)| seat.into_iter().flat_map(|seat| &seat.lane.pending).map(move |&call| (group, call)))
}

fn lost_call(job: &Job, alignment: &Alignment, who: usize) -> Option<u32> {
    let trace = &job.traces[who];
    let finished_elsewhere = |&(group, call): &(&Group, u32)| {
        // One member of a large group is as good a witness as all of them.
        let mut witnesses = group.seats.iter().step_by(1 + group.seats.len() / 64);
        trace.call(call).state == State::Pending
            && trace.signature(call).op.needs_everyone()
            && witnesses.any(|seat| seat.who != who && seat.completed >= trace.call(call).seq)
    };
    pending_calls(alignment, who)
        .filter(finished_elsewhere)
        .map(|(_, call)| call)
        .min()
        .filter(|_| !alignment.stale[who])
}

fn held_by(job: &Job, alignment: &Alignment, who: usize, open: &[u32]) -> Held {
    let trace = &job.traces[who];
    let mut calls: Vec<u32> = pending_calls(alignment, who).map(|(_, call)| call).chain(open.iter().copied()).collect();
    calls.sort_unstable();
    calls.dedup();
    // A device runs collectives in the order queued, while the CPU runs ahead.
    let queued = |&call: &u32| trace.signature(call).is_queued();
    if calls.iter().any(queued) {
        let blocks = |&call: &u32| {
            queued(&call) && !trace.signature(call).op.is_transfer() && trace.call(call).state != State::Overtaken
        };
        let front = calls.iter().copied().find(blocks);
        calls.retain(|&call| front.is_none_or(|front| call <= front));
        return Held { calls, front };
    }
    let lost_peers = trace.ending.as_ref().is_some_and(Ending::is_secondary);
    if trace.snapshot.as_ref().is_some_and(|snapshot| !snapshot.waiting) && !lost_peers {
        return Held::default();
    }
    let last = (0..trace.calls().len() as u32).rev().find(|&call| trace.call(call).state != State::Rejected);
    let Some(last) = last.filter(|&last| trace.story.is_some() && trace.call(last).state != State::Done) else {
        return Held { calls, front: None };
    };
    let in_last = trace.signature(last).op.is_creation()
        || trace
            .snapshot
            .as_ref()
            .is_some_and(|snapshot| snapshot.stack.iter().filter(|f| f.user).eq(trace.site(last).user_frames()));
    if in_last && calls.last() == Some(&last) {
        // Several calls can come from one line, as DDP's buckets do; it waits for them all.
        calls.retain(|&call| trace.site(call).user_frames().eq(trace.site(last).user_frames()));
    } else if calls.is_empty()
        && (lost_peers || ((in_last || trace.snapshot.is_some()) && !is_over(job, alignment, who, last, in_last)))
    {
        calls.push(last);
    }
    Held { calls, front: None }
}

/// Whether the rank, or a peer, has visibly gone on from a call.
fn is_over(job: &Job, alignment: &Alignment, who: usize, call: u32, still_at_its_line: bool) -> bool {
    let went_on = |who: usize, call: u32| {
        let trace = &job.traces[who];
        let stepped = trace.story.as_ref().is_some_and(|story| {
            let later = story.call_positions[call as usize] as usize..story.events.len();
            story
                .marks_in(later)
                .any(|(_, mark)| matches!(mark.kind, MarkKind::BackwardEnd | MarkKind::Step | MarkKind::Destroy))
        });
        stepped || matches!(trace.ending, Some(Ending::Exited { .. }))
    };
    let (trace, group) = (&job.traces[who], alignment.group_of(job, who, call));
    let seq = trace.call(call).seq;
    let peer_went_on =
        |seat: &super::Seat| seat.issued > Some(seq) || seat.find(job, seq).is_some_and(|call| went_on(seat.who, call));
    let signature = trace.signature(call);
    let left_it = !still_at_its_line && group.seats.len() == group.members.len();
    went_on(who, call)
        || trace.story.as_ref().is_some_and(|story| story.last_call_retired)
        || if signature.op.is_transfer() {
            left_it
        } else {
            // Leaving its line says nothing of a call that is only queued on a device.
            (left_it && !signature.is_queued())
                || ((signature.op.needs_everyone() || !still_at_its_line)
                    && group.seats.iter().take(64).any(peer_went_on))
        }
}

fn await_members(
    job: &Job,
    alignment: &Alignment,
    seq: u32,
    out_of_it: &dyn Fn(usize, Option<u32>) -> bool,
    wait: &mut Wait,
) {
    let group = &alignment.groups[wait.group];
    for rank in group.members.iter() {
        match alignment.presence(job, group, rank, seq) {
            Presence::Issued(Point { who, call }) if out_of_it(who, call) || is_elsewhere(&job.traces[who], call) => {
                wait.behind.push(who)
            }
            Presence::Passed(who) if out_of_it(who, None) => wait.behind.push(who),
            Presence::Issued(_) | Presence::Passed(_) => {}
            Presence::Absent(who) => wait.absent.push(who),
            Presence::Unseen => wait.unseen.push(rank),
        }
    }
    // A rank that issued a collective and then left can hold up only one that everyone has issued.
    if !wait.absent.is_empty() {
        wait.behind.retain(|&who| {
            job.traces[who].story.is_none() || job.traces[who].calls().iter().any(|call| call.state.is_pending())
        });
    }
    if group.inferred && wait.awaited().next().is_none() {
        wait.unseen = job.missing_ranks();
    }
}

/// It issued the call as its last act, and then showed no sign of waiting in it: a stopped process, say.
fn is_elsewhere(trace: &Trace, call: Option<u32>) -> bool {
    let was_last =
        call.is_some_and(|call| call as usize + 1 == trace.calls().len() && trace.call(call).state == State::Issued);
    was_last
        && trace.story.is_some()
        && trace.snapshot.is_none()
        && trace.ending.is_none()
        && !trace.signature(call.unwrap_or(0)).op.is_creation()
}

fn await_peer(job: &Job, alignment: &Alignment, held: &[Held], point: Point, wait: &mut Wait) {
    let (group, own) = (&alignment.groups[wait.group], job.rank(point.who));
    let call = point.call.unwrap_or(0);
    let signature = job.traces[point.who].signature(call);
    let unanswered = alignment.transfers.unanswered[point.who].contains(&call);
    let peers: Vec<Rank> = match signature.root {
        Some(peer) => group.members.get(peer).into_iter().collect(),
        None => group.members.iter().filter(|&rank| rank != own).collect(),
    };
    for rank in peers {
        let seen = job
            .who(rank)
            .filter(|&who| !job.traces[who].limits.cut && !job.traces[who].limits.holes && !alignment.stale[who]);
        let Some(who) = seen.filter(|_| !group.inferred) else {
            wait.unseen.push(rank);
            continue;
        };
        let answers = |&call: &u32| {
            let theirs = job.traces[who].signature(call);
            theirs.op.is_transfer()
                && theirs.op != signature.op
                && alignment.group_id(job, who, call) == wait.group
                && theirs.root.is_none_or(|peer| group.members.get(peer) == Some(own))
        };
        let answered = !unanswered && (job.traces[who].story.is_some() || held[who].calls.iter().any(answers));
        if answered { wait.behind.push(who) } else { wait.absent.push(who) }
    }
}
