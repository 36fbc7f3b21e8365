//! Looks back from a hang to where one rank got ahead of the others while their calls went on matching.

use std::collections::BTreeSet;

use super::partings::{Parting, Weight};
use super::{History, loop_end, visits};
use crate::align::Point;
use crate::model::{Event, Frame, Line, MarkKind, OUTSIDE, Story, known};

/// Something that ticks once a step on every rank.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Clock {
    /// A loop of the user's around the calls.
    Loop(Line),
    /// Batches or forward passes from one place in the code.
    Mark(bool, Vec<Frame>),
    ProfilerStep,
}

pub struct Shift {
    /// How many collectives paired wrongly before the hang.
    pub crossed: usize,
    /// For each rank asked about, how many steps it ran since the collective before, and how many it usually does.
    pub turns: Vec<(Point, i64, Option<i64>)>,
    /// The number of the step, from 0, that the slower ranks were in.
    pub step: i64,
}

/// A clock's reading at each anchor, earliest first.
fn readings(history: &History, clock: &Clock, who: usize) -> Option<Vec<i64>> {
    let trace = &history.job.traces[who];
    let calls = history.anchors.iter().rev().map(|&anchor| history.call(who, anchor));
    let ticks: Vec<usize> = match (clock, history.story(who)) {
        (Clock::Loop(line), Some(story)) => {
            let body = line.line + 1..=loop_end(story, line)?;
            visits(story, line, 0..story.events.len()).filter(|(_, to)| body.contains(to)).map(|(at, _)| at).collect()
        }
        (Clock::Mark(forward, stack), Some(story)) => {
            let kind = if *forward { MarkKind::Forward } else { MarkKind::Batch };
            let sites: Vec<bool> = trace.stream.sites.iter().map(|site| site.stack == *stack).collect();
            story
                .marks_in(0..story.events.len())
                .filter(|(_, m)| m.kind == kind && sites[m.site as usize])
                .map(|(at, _)| at)
                .collect()
        }
        _ => return calls.map(|call| known(trace.call(call?).step).map(|step| i64::from(step) + 1)).collect(),
    };
    calls
        .map(|call| {
            Some(ticks.partition_point(|&tick| tick < history.position(Point::at(who, call.unwrap_or(0)))) as i64)
        })
        .collect()
}

/// The clocks that were ticking as the rank made its last agreed calls.
fn clocks(history: &History, who: usize) -> BTreeSet<Clock> {
    let trace = &history.job.traces[who];
    let Some(story) = history.story(who) else { return [Clock::ProfilerStep].into() };
    let Some(last) = history.anchors.first().and_then(|&anchor| history.call(who, anchor)) else {
        return BTreeSet::new();
    };
    let mut clocks = BTreeSet::new();
    let headers: BTreeSet<Line> = story
        .edges
        .iter()
        .filter(|edge| edge.to != OUTSIDE && edge.to < edge.from.line)
        .map(|edge| Line { line: edge.to, ..edge.from.clone() })
        .collect();
    for header in headers.into_iter().filter(|header| !story.muted.contains(header)) {
        let around = |frame: &Frame| {
            frame.file == header.file
                && frame.line > header.line
                && loop_end(story, &header).is_some_and(|end| frame.line <= end)
        };
        if trace.site(last).user_frames().any(around) {
            clocks.insert(Clock::Loop(header));
        }
    }
    for kind in [MarkKind::Batch, MarkKind::Forward] {
        let latest =
            story.marks_in(0..history.position(Point::at(who, last))).rev().find(|(_, mark)| mark.kind == kind);
        clocks.extend(latest.map(|(_, mark)| {
            Clock::Mark(kind == MarkKind::Forward, trace.stream.sites[mark.site as usize].stack.clone())
        }));
    }
    clocks
}

/// Whether the ranks really decided otherwise at a line, rather than one of them just getting there sooner.
fn is_real(history: &History, parting: &Parting, a: Point, b: Point) -> bool {
    let ways = |point: Point| -> Option<Vec<u32>> {
        let start = history
            .window(point, history.anchors.len())
            .or_else(|| history.window(point, history.anchors.len() - 1))?
            .start;
        Some(visits(history.story(point.who)?, &parting.at, start..history.position(point)).map(|(_, to)| to).collect())
    };
    ways(a).zip(ways(b)).is_none_or(|(a, b)| a.iter().zip(&b).any(|(a, b)| a != b))
}

fn caught_something(story: &Story, range: std::ops::Range<usize>) -> bool {
    story.events[range]
        .iter()
        .any(|event| matches!(event, Event::Exception(index) if !story.exceptions[*index as usize].communication))
}

/// `points` are where all the ranks stand at the hang, and `partings` what separates `a` from `b` there.
pub fn find(history: &History, points: &[Point], (a, b): (Point, Point), partings: &[Parting]) -> Option<Shift> {
    let decisive = partings.first().filter(|parting| parting.weight <= Weight::DecisiveButUsual);
    if history.anchors.is_empty() || decisive.is_some_and(|parting| is_real(history, parting, a, b)) {
        return None;
    }
    let threw = |point: Point| {
        history.story(point.who).zip(history.window(point, 0)).is_some_and(|(s, range)| caught_something(s, range))
    };
    if decisive.is_none() && (threw(a) || threw(b)) {
        return None;
    }
    let whole = points
        .iter()
        .all(|point| history.story(point.who).is_some() && !history.job.traces[point.who].limits.lacks_start);
    let began = |clock: &Clock| {
        let (ours, theirs) = (readings(history, clock, a.who)?, readings(history, clock, b.who)?);
        let offsets: Vec<i64> = ours.iter().zip(&theirs).map(|(ours, theirs)| ours - theirs).collect();
        let level = if whole { 0 } else { offsets[0] };
        let start = offsets.iter().rposition(|&offset| offset == level).map_or(0, |last| last + 1);
        // Ranks that are out of step all the time, with uneven micro-batches say, are so by design.
        let slips = offsets[start..].windows(2).filter(|pair| pair[0] != pair[1]).count();
        let ticks = |readings: &[i64]| readings.windows(2).filter(|pair| pair[0] != pair[1]).count();
        let steady = 3 * slips <= ticks(&ours[start..]).max(1)
            && offsets[..start].iter().filter(|&&o| o != level).count() <= start / 2;
        (start < offsets.len() && steady && ours.last() > Some(&0) && theirs.last() > Some(&0)).then_some(start)
    };
    let (start, clock) = clocks(history, a.who).into_iter().filter_map(|clock| Some((began(&clock)?, clock))).min()?;
    let crossed = history.anchors.len() - start;
    let mut step = i64::MAX;
    let turns = |point: &Point| {
        let readings = readings(history, &clock, point.who)?;
        step = step.min(readings[start] - 1);
        let turns_at = |index: usize| readings[index] - index.checked_sub(1).map_or(0, |before| readings[before]);
        // What is usual is what it took to reach the same call at other times.
        let trace = &history.job.traces[point.who];
        let call_at = |index: usize| history.call(point.who, history.anchors[history.anchors.len() - 1 - index]);
        let site_at = |index: usize| call_at(index).map(|call| (trace.call(call).signature, &trace.site(call).stack));
        let mut others: Vec<i64> =
            (1..readings.len()).filter(|&i| i != start && site_at(i) == site_at(start)).map(turns_at).collect();
        others.sort_unstable();
        Some((Point::at(point.who, call_at(start)?), turns_at(start), others.get(others.len() / 2).copied()))
    };
    let turns = points.iter().filter_map(turns).collect();
    Some(Shift { crossed, turns, step: step.max(0) })
}
