//! Whether a rank did at a point what it had done there in its own earlier steps.

use super::partings::Parting;
use super::{History, loop_end, visits};
use crate::align::Point;
use crate::model::Trace;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Habit {
    Kept,
    Left,
    /// It has no past to compare with, or a varied one.
    Unknown,
}

pub fn at_parting(history: &History, parting: &Parting, who: usize) -> Habit {
    let way = parting.ways.iter().find(|way| way.0 == who).zip(history.story(who));
    let Some((&(_, position, to), story)) = way else { return Habit::Unknown };
    let past: Vec<u32> = visits(story, &parting.at, 0..position).map(|(_, to)| to).collect();
    if !parting.is_loop {
        return match past.contains(&to) {
            true => Habit::Kept,
            false if past.is_empty() => Habit::Unknown,
            false => Habit::Left,
        };
    }
    // Every loop ends, so what counts is after how many turns.
    let end = loop_end(story, &parting.at).unwrap_or(parting.at.line);
    let goes_on = |to: &u32| (parting.at.line + 1..=end).contains(to);
    let mut trips: Vec<usize> = past.split(|to| !goes_on(to)).map(<[u32]>::len).collect();
    let turns = trips.pop().unwrap_or(0);
    match trips.split_first() {
        Some((&usual, rest)) if rest.iter().all(|&trip| trip == usual) => {
            if goes_on(&to) == (turns < usual) {
                Habit::Kept
            } else {
                Habit::Left
            }
        }
        _ => Habit::Unknown,
    }
}

/// Goes by all that a rank has asked for since the ranks last met, against what it did between earlier meetings.
pub fn since_last_meeting(history: &History, point: Point) -> Habit {
    let trace = &history.job.traces[point.who];
    let token = |call: u32| (trace.call(call).group, trace.call(call).signature, trace.call(call).site);
    let meetings: Vec<u32> =
        history.anchors.iter().take(256).map_while(|&anchor| history.call(point.who, anchor)).collect();
    let Some((&last, now)) = meetings.first().zip(point.call) else { return Habit::Unknown };
    let earlier = meetings.windows(2).filter(|pair| token(pair[1]) == token(last));
    let stretches: Vec<Vec<_>> = earlier.map(|pair| (pair[1]..=pair[0]).map(token).collect()).collect();
    let current: Vec<_> = (last..=now).map(token).collect();
    match &stretches[..] {
        _ if stretches.iter().any(|stretch| stretch.starts_with(&current)) => Habit::Kept,
        [usual, rest @ ..] if !rest.is_empty() && rest.iter().all(|stretch| stretch == usual) => Habit::Left,
        _ => Habit::Unknown,
    }
}

/// Goes by which call has followed which. With no call at the point, the habit was to have one.
pub fn in_calls(trace: &Trace, point: Point) -> Habit {
    let end = point.call.map_or(trace.calls().len(), |call| call as usize);
    let token = |index: usize| {
        let call = &trace.calls()[index];
        (call.group, call.signature, call.site)
    };
    let Some(previous) = end.checked_sub(1).map(token) else { return Habit::Unknown };
    let followers: Vec<_> = (1..end).filter(|&index| token(index - 1) == previous).map(token).collect();
    let mut kinds = followers.clone();
    kinds.sort_unstable();
    kinds.dedup();
    if point.call.is_some() && followers.contains(&token(end)) {
        Habit::Kept
    } else if followers.len() >= 2 * kinds.len().max(1) {
        Habit::Left
    } else {
        Habit::Unknown
    }
}
