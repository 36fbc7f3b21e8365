//! Pairs the ranks' calls, group by group. It does no I/O and blames no one.

mod counters;
mod matching;
mod rules;
mod transfers;
pub mod waits;

use std::sync::Arc;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::model::*;
use crate::runs::Job;
pub use matching::Mismatch;
pub use rules::{Difference, difference};
pub use transfers::Transfers;

/// A rank's call, or with no call the end of its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Point {
    pub who: usize,
    pub call: Option<u32>,
}

impl Point {
    pub fn at(who: usize, call: u32) -> Self {
        Self { who, call: Some(call) }
    }

    pub fn end(who: usize) -> Self {
        Self { who, call: None }
    }
}

/// One stream's calls on one group. Ranks that share a stream share these too.
#[derive(Debug, Default)]
pub struct Lane {
    /// In order of `seq`, the group's creation included.
    pub collectives: Vec<u32>,
    pub transfers: Vec<u32>,
    /// The first calls that are known not to have finished.
    pub pending: Vec<u32>,
}

/// A member of a group for which there is a trace.
#[derive(Debug)]
pub struct Seat {
    pub who: usize,
    pub lane: Arc<Lane>,
    view: u32,
    /// The highest `seq` that it is known to have issued.
    pub issued: Option<u32>,
    pub completed: u32,
}

#[derive(Debug)]
pub struct Group {
    pub name: String,
    pub description: String,
    pub generation: u32,
    pub members: Members,
    /// No file lists the members; they are the ranks that used the name.
    pub inferred: bool,
    /// In order of rank.
    pub seats: Vec<Seat>,
}

/// Where a member stands towards one collective of its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Issued(Point),
    /// It issued it, but its record does not hold the call.
    Passed(usize),
    Absent(usize),
    /// Its record is missing, or stops too early to tell.
    Unseen,
}

pub struct Alignment {
    pub groups: Vec<Group>,
    /// For each trace, from its own group index to the index in `groups`.
    group_ids: Vec<Vec<usize>>,
    /// The first of each group that has one.
    pub mismatches: Vec<Mismatch>,
    pub transfers: Transfers,
    /// Traces that stop before a collective that a peer finished, and so were written too early to judge.
    pub stale: Vec<bool>,
}

impl Alignment {
    pub fn new(job: &Job) -> Self {
        let (mut groups, group_ids) = seat_everyone(job);
        groups.par_iter_mut().for_each(|group| counters::read(job, group));
        let stale = counters::stale_traces(job, &groups);
        let mut mismatches: Vec<Mismatch> =
            groups.par_iter().enumerate().filter_map(|(id, group)| matching::first_mismatch(job, id, group)).collect();
        let transfers = Transfers::pair(job, &groups);
        mismatches.extend(transfers.mismatches.iter().cloned());
        Self { groups, group_ids, mismatches, transfers, stale }
    }

    pub fn group_id(&self, job: &Job, who: usize, call: u32) -> usize {
        self.group_ids[who][job.traces[who].call(call).group as usize]
    }

    pub fn group_of(&self, job: &Job, who: usize, call: u32) -> &Group {
        &self.groups[self.group_id(job, who, call)]
    }

    /// The groups that a trace knows of, as a member or not.
    pub fn groups_known_to(&self, who: usize) -> &[usize] {
        &self.group_ids[who]
    }

    pub fn presence(&self, job: &Job, group: &Group, rank: Rank, seq: u32) -> Presence {
        let Some(who) = job.who(rank).filter(|&who| !job.traces[who].limits.holes) else { return Presence::Unseen };
        let (trace, seat) = (&job.traces[who], group.seat(who));
        if let Some(call) = seat.and_then(|seat| seat.find(job, seq)) {
            Presence::Issued(Point::at(who, call))
        } else if seat.is_some_and(|seat| seat.issued >= Some(seq)) {
            Presence::Passed(who)
        } else if trace.limits.cut
            || self.stale[who]
            || (trace.source == Source::Log && seat.is_none_or(|seat| seat.issued.is_none()))
        {
            Presence::Unseen
        } else {
            Presence::Absent(who)
        }
    }
}

impl Group {
    pub fn seat(&self, who: usize) -> Option<&Seat> {
        self.seats.binary_search_by_key(&who, |seat| seat.who).ok().map(|index| &self.seats[index])
    }

    /// `default`, `74 (EXPERT_GROUP)` or `3`.
    pub fn title(&self) -> String {
        let name: String = self.name.chars().take(12).collect();
        match self.description.as_str() {
            _ if self.name == DEFAULT_GROUP => "default".into(),
            _ if self.name == UNNAMED_GROUP => "unknown".into(),
            "" | "undefined" => name,
            description => format!("{name} ({description})"),
        }
    }

    /// The seats with distinct lanes, each with the ranks that share its lane.
    pub fn classes(&self) -> Vec<(&Seat, Vec<usize>)> {
        let mut index = FxHashMap::default();
        let mut classes: Vec<(&Seat, Vec<usize>)> = Vec::new();
        for seat in &self.seats {
            let class = *index.entry(Arc::as_ptr(&seat.lane)).or_insert_with(|| {
                classes.push((seat, Vec::new()));
                classes.len() - 1
            });
            classes[class].1.push(seat.who);
        }
        classes
    }
}

impl Seat {
    /// The call with this `seq`.
    pub fn find(&self, job: &Job, seq: u32) -> Option<u32> {
        let (calls, lane) = (job.traces[self.who].calls(), &self.lane.collectives);
        let seq_of = |&call: &u32| calls[call as usize].seq;
        // Numbers are nearly always consecutive, so the last one says where to look.
        let guess = lane.len().checked_sub(1 + seq_of(lane.last()?).checked_sub(seq)? as usize);
        let guessed = guess.filter(|&index| seq_of(&lane[index]) == seq);
        guessed.or_else(|| lane.binary_search_by_key(&seq, seq_of).ok()).map(|index| lane[index])
    }
}

fn lanes(stream: &Stream) -> Vec<Arc<Lane>> {
    let count = stream.calls.iter().map(|call| call.group as usize + 1).max().unwrap_or(0);
    let mut lanes: Vec<Lane> = (0..count).map(|_| Lane::default()).collect();
    for (index, call) in (0..).zip(&stream.calls).filter(|(_, call)| call.state != State::Rejected) {
        let lane = &mut lanes[call.group as usize];
        if stream.signature(call).op.is_transfer() {
            lane.transfers.push(index);
        } else if call.seq != UNKNOWN {
            // A dump does not tell a group from a later one of the same name, but its numbers start again.
            if lane.collectives.last().is_some_and(|&last| stream.calls[last as usize].seq >= call.seq) {
                lane.collectives.clear();
                lane.pending.clear();
            }
            lane.collectives.push(index);
        } else {
            continue;
        }
        if call.state.is_pending() && lane.pending.len() < 256 {
            lane.pending.push(index);
        }
    }
    lanes.into_iter().map(Arc::new).collect()
}

/// A group is its name, members and generation: names alone are reused.
fn seat_everyone(job: &Job) -> (Vec<Group>, Vec<Vec<usize>>) {
    let streams: FxHashMap<usize, &Stream> =
        job.traces.iter().map(|t| (Arc::as_ptr(&t.stream) as usize, &*t.stream)).collect();
    let lanes: FxHashMap<usize, Vec<Arc<Lane>>> =
        streams.into_par_iter().map(|(key, stream)| (key, lanes(stream))).collect();
    let mut declared: FxHashMap<&str, Vec<&Members>> = FxHashMap::default();
    for view in job.traces.iter().flat_map(|trace| &trace.groups).filter(|view| !view.members.is_empty()) {
        let known = declared.entry(&view.name).or_default();
        if known.last() != Some(&&view.members) {
            known.push(&view.members);
        }
    }
    let (world, unknown) = (Members::world(job.world_size.unwrap_or(1)), Members::default());
    let no_calls = Arc::new(Lane::default());
    let mut ids = FxHashMap::default();
    let mut groups: Vec<Group> = Vec::new();
    let mut group_ids = Vec::new();
    for (who, trace) in job.traces.iter().enumerate() {
        let rank = job.rank(who);
        let mut own = Vec::new();
        for (index, view) in trace.groups.iter().enumerate() {
            let from_peers =
                || declared.get(view.name.as_str())?.iter().copied().find(|members| members.contains(rank));
            let members = Some(&view.members).filter(|members| !members.is_empty()).or_else(from_peers);
            let members = members.unwrap_or(if view.name == DEFAULT_GROUP { &world } else { &unknown });
            let id = *ids.entry((&view.name, members, view.generation)).or_insert_with(|| {
                let (name, description, generation) = (view.name.clone(), view.description.clone(), view.generation);
                let (members, inferred) = (members.clone(), members.is_empty());
                groups.push(Group { name, description, generation, members, inferred, seats: Vec::new() });
                groups.len() - 1
            });
            own.push(id);
            let group = &mut groups[id];
            if !trace.limits.holes && (group.inferred || members.contains(rank)) && group.seat(who).is_none() {
                let lane = lanes[&(Arc::as_ptr(&trace.stream) as usize)].get(index).unwrap_or(&no_calls).clone();
                group.seats.push(Seat { who, lane, view: index as u32, issued: None, completed: 0 });
            }
        }
        group_ids.push(own);
    }
    for group in groups.iter_mut().filter(|group| group.inferred) {
        group.members = group.seats.iter().map(|seat| job.rank(seat.who)).collect();
    }
    (groups, group_ids)
}
