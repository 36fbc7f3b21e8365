//! Calls that match in every way, made from one loop that the ranks ran over its keys in different orders.

use std::collections::BTreeMap;

use super::words::in_step;
use super::{Case, Verdict, causes, judge};
use crate::align::{Group, Point, Seat};
use crate::explain::History;
use crate::model::{Event, LoopKey};
use crate::report::{Finding, Severity};

pub fn check(case: &Case, verdict: &mut Verdict) {
    if verdict.has_error() {
        return;
    }
    let crossing = case.alignment.groups.iter().find_map(|group| {
        let has_keys = |seat: &&Seat| case.trace(seat.who).stream.sites.iter().any(|site| site.key.is_some());
        let classes: Vec<&Seat> = group.classes().into_iter().map(|(seat, _)| seat).filter(has_keys).collect();
        let (first, rest) = classes.split_first()?;
        Some((group, rest.iter().filter_map(|other| first_crossing(case, first, other)).min()?))
    });
    verdict.findings.extend(crossing.map(|(group, seq)| describe(case, group, seq)));
}

fn key<'a>(case: &'a Case, seat: &Seat, seq: u32) -> Option<&'a LoopKey> {
    case.trace(seat.who).site(seat.find(&case.job, seq)?).key.as_ref()
}

/// Different keys alone prove nothing, since each rank may loop over its own files. The same keys in another order do.
fn first_crossing(case: &Case, a: &Seat, b: &Seat) -> Option<u32> {
    let trace = case.trace(a.who);
    let story = trace.story.as_ref()?;
    let mut balance: BTreeMap<&str, i32> = BTreeMap::new();
    let mut began = None;
    for &call in &a.lane.collectives {
        let seq = trace.call(call).seq;
        let keys = trace.site(call).key.as_ref().zip(key(case, b, seq));
        // Training between two calls means that the loop is over data, which each rank may shuffle as it likes.
        let before = story.events[..story.call_positions[call as usize] as usize].iter().rev();
        let trained =
            before.take_while(|event| !matches!(event, Event::Call(_))).any(|event| matches!(event, Event::Mark(_)));
        let keys = keys.filter(|(ours, theirs)| (&ours.file, ours.line) == (&theirs.file, theirs.line));
        if trained || keys.is_none() {
            (began, balance) = (None, BTreeMap::new());
        }
        let Some((ours, theirs)) = keys.filter(|(ours, theirs)| ours.value != theirs.value) else { continue };
        let start = *began.get_or_insert(seq);
        for (value, change) in [(&ours.value, 1), (&theirs.value, -1)] {
            if *balance.entry(value).and_modify(|count| *count += change).or_insert(change) == 0 {
                balance.remove(value.as_str());
            }
        }
        if balance.is_empty() {
            return Some(start);
        }
    }
    None
}

fn describe(case: &Case, group: &Group, seq: u32) -> Finding {
    let mut by_key: BTreeMap<&str, Vec<Point>> = BTreeMap::new();
    for seat in &group.seats {
        if let Some(key) = key(case, seat, seq) {
            by_key.entry(&key.value).or_default().push(Point { who: seat.who, call: seat.find(&case.job, seq) });
        }
    }
    let mut sides: Vec<Vec<Point>> = by_key.into_values().collect();
    sides.sort_by_key(|side| std::cmp::Reverse(side.len()));
    let history = History::new(&case.job, &case.alignment, &sides.concat());
    let judgement = judge::judge(case, &history, &sides, group.members.len() - group.seats.len());
    let step = case.step(judgement.theirs[0]);
    let order = if judgement.decided { "another order" } else { "different orders" };
    let summary = format!(
        "{} ran a loop of collectives in {order}{}, so its results are mixed up",
        causes::subject(case, &judgement),
        in_step(step)
    );
    let mut finding = Finding::new("key-order", Severity::Warning, summary);
    judgement.name_ranks(case, &mut finding);
    (finding.collective, finding.step) = (case.collective(judgement.theirs[0]), step);
    let text = |point: Point| {
        let key = case.trace(point.who).site(point.call.unwrap_or(0)).key.as_ref();
        case.call_text(point.who, point.call.unwrap_or(0))
            + &key.map_or(String::new(), |key| format!(" for {} = {}", key.variable, key.value))
    };
    finding.sides = sides.iter().map(|side| case.side(side, text(side[0]))).collect();
    finding.causes =
        causes::distinct(causes::of_keys(case, &judgement.ours, &judgement.theirs).into_iter().chain(causes::at(
            case,
            &judgement.ours,
            1,
        )));
    finding
}
