//! What the page draws: one group's collectives around the divergence, and who waits for whom.

use std::collections::BTreeMap;

use serde::Serialize;

use super::tables::seqs;
use crate::align::{Group, Presence};
use crate::diagnose::{Case, words};
use crate::model::{Rank, sorted};
use crate::report::Report;

const BEFORE: usize = 3;
const AFTER: usize = 2;
const MAX_LANES: usize = 12;
const MAX_WAITS: usize = 12;

#[derive(Default, Serialize)]
pub struct Picture {
    pub group: String,
    pub seqs: Vec<u32>,
    pub focus: Option<u32>,
    pub lanes: Vec<Lane>,
    pub hidden_ranks: Vec<Rank>,
    pub waits: Vec<WaitEdge>,
    pub hidden_waits: usize,
}

#[derive(Serialize)]
pub struct Lane {
    pub ranks: Vec<Rank>,
    pub cells: Vec<Cell>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Cell {
    /// `issued`, `waiting`, `passed`, `finished`, `absent` or `unseen`.
    pub state: &'static str,
    pub op: &'static str,
    pub text: String,
    pub location: Option<String>,
}

#[derive(Serialize)]
pub struct WaitEdge {
    pub waiters: Vec<Rank>,
    pub call: String,
    pub awaited: Vec<Rank>,
}

pub fn picture(case: &Case, report: &Report) -> Picture {
    let finding = report.findings.iter().find(|finding| finding.collective.is_some());
    let collective = finding.and_then(|finding| finding.collective.as_ref());
    let culprits = finding.map_or(&[][..], |finding| &finding.culprit_ranks);
    let is_it =
        |group: &&Group| collective.is_some_and(|c| c.group == group.name && sorted(group.members.iter()) == c.ranks);
    let busiest = || {
        case.alignment.groups.iter().rev().max_by_key(|group| group.seats.iter().filter_map(|seat| seat.issued).max())
    };
    let mut picture = match case.alignment.groups.iter().rfind(is_it).or_else(busiest) {
        Some(group) => {
            lanes(case, group, collective.filter(|c| !matches!(c.op, "send" | "recv")).and_then(|c| c.seq), culprits)
        }
        None => Picture::default(),
    };
    let edge = |wait: &crate::align::waits::Wait| WaitEdge {
        waiters: case.ranks_at(&wait.waiters),
        call: case.placed_call_text(wait.waiters[0].who, wait.waiters[0].call.unwrap_or(0)),
        awaited: sorted(wait.awaited().map(|who| case.job.rank(who)).chain(wait.unseen.iter().copied())),
    };
    if report.status != crate::report::Status::Ok {
        picture.waits = case.waits.waits.iter().map(edge).collect();
        picture.waits.sort_by_key(|edge| {
            (!edge.awaited.iter().any(|rank| culprits.contains(rank)), std::cmp::Reverse(edge.waiters.len()))
        });
        picture.hidden_waits = picture.waits.drain(picture.waits.len().min(MAX_WAITS)..).count();
    }
    picture
}

fn lanes(case: &Case, group: &Group, focus: Option<u32>, culprits: &[Rank]) -> Picture {
    let all = seqs(case, group);
    let centre = focus.map_or(all.len(), |focus| all.partition_point(|&seq| seq < focus));
    let end = (centre + AFTER + 1).min(all.len());
    let shown = all[centre.saturating_sub(BEFORE)..end].to_vec();
    let cell = |rank: Rank, seq: u32| {
        let blank = |state| Cell { state, op: "", text: String::new(), location: None };
        match case.alignment.presence(&case.job, group, rank, seq) {
            Presence::Issued(point) => {
                let (trace, call) = (case.trace(point.who), point.call.unwrap_or(0));
                let blocked = case.waits.of[point.who]
                    .iter()
                    .any(|&id| case.waits.waits[id].waiters.binary_search(&point).is_ok());
                let op = trace.signature(call).op.name();
                Cell {
                    state: if blocked || trace.call(call).state.is_pending() { "waiting" } else { "issued" },
                    op,
                    text: case.call_text(point.who, call).trim_start_matches(op).trim().into(),
                    location: case.user_frame(point).map(words::location),
                }
            }
            Presence::Passed(who) if group.seat(who).is_some_and(|seat| seat.completed >= seq) => blank("finished"),
            Presence::Passed(_) => blank("passed"),
            Presence::Absent(_) => blank("absent"),
            Presence::Unseen => blank("unseen"),
        }
    };
    let mut alike: BTreeMap<(bool, Vec<Cell>), Vec<Rank>> = BTreeMap::new();
    for rank in sorted(group.members.iter()) {
        alike
            .entry((culprits.binary_search(&rank).is_err(), shown.iter().map(|&seq| cell(rank, seq)).collect()))
            .or_default()
            .push(rank);
    }
    let mut lanes: Vec<_> = alike.into_iter().collect();
    lanes.sort_by_key(|((innocent, _), ranks)| (*innocent, std::cmp::Reverse(ranks.len()), ranks[0]));
    let hidden_ranks = sorted(lanes.drain(lanes.len().min(MAX_LANES)..).flat_map(|(_, ranks)| ranks));
    let lanes = lanes.into_iter().map(|((_, cells), ranks)| Lane { ranks, cells }).collect();
    Picture { group: group.title(), seqs: shown, focus, lanes, hidden_ranks, ..Picture::default() }
}
