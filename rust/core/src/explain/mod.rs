//! Works out why ranks differ, from the paths that they took. It offers evidence; findings decide what it means.

pub mod backward;
pub mod habit;
pub mod partings;
pub mod shift;

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::align::{Alignment, Point};
use crate::model::{Event, Line, Story};
use crate::runs::Job;

/// A collective on which all the ranks in question agreed.
#[derive(Clone, Copy)]
pub struct Anchor {
    pub group: usize,
    pub seq: u32,
}

/// The shared past of some ranks, up to the points at which they differ.
pub struct History<'a> {
    pub job: &'a Job,
    pub alignment: &'a Alignment,
    /// Latest first.
    pub anchors: Vec<Anchor>,
}

impl<'a> History<'a> {
    pub fn new(job: &'a Job, alignment: &'a Alignment, points: &[Point]) -> Self {
        let mut history = Self { job, alignment, anchors: Vec::new() };
        let Some(&Point { who, call }) = points.first() else { return history };
        let trace = &job.traces[who];
        let mut shared: FxHashMap<usize, bool> = FxHashMap::default();
        // A few ranks stand for the rest in checking that the order is the same.
        let mut bounds: Vec<Point> =
            points.iter().copied().step_by(1 + points.len() / 8).chain(points.last().copied()).collect();
        for index in (0..call.unwrap_or(trace.calls().len() as u32)).rev() {
            let anchor = Anchor { group: alignment.group_id(job, who, index), seq: trace.call(index).seq };
            let has_all = || points.iter().all(|point| alignment.groups[anchor.group].seat(point.who).is_some());
            if !*shared.entry(anchor.group).or_insert_with(has_all) || history.call(who, anchor) != Some(index) {
                continue;
            }
            let earlier = |bound: &Point| {
                history.call(bound.who, anchor).filter(|&call| bound.call.is_none_or(|bound| call < bound))
            };
            if bounds.iter().all(|bound| earlier(bound).is_some()) {
                bounds.iter_mut().for_each(|bound| bound.call = history.call(bound.who, anchor));
                history.anchors.push(anchor);
            }
        }
        history
    }

    pub fn call(&self, who: usize, anchor: Anchor) -> Option<u32> {
        self.alignment.groups[anchor.group].seat(who)?.find(self.job, anchor.seq)
    }

    pub fn story(&self, who: usize) -> Option<&'a Story> {
        self.job.traces[who].story.as_deref()
    }

    /// The place of a point among its rank's events.
    pub fn position(&self, point: Point) -> usize {
        let Some(story) = self.story(point.who) else { return 0 };
        point.call.map_or(story.events.len(), |call| story.call_positions[call as usize] as usize)
    }

    /// The events between two anchors. Window 0 runs from the last anchor to the point.
    pub fn window(&self, point: Point, back: usize) -> Option<Range<usize>> {
        let at = |anchor: &Anchor| Some(self.position(Point::at(point.who, self.call(point.who, *anchor)?)));
        let end = if back == 0 { self.position(point) } else { at(self.anchors.get(back - 1)?)? };
        let start = match self.anchors.get(back) {
            Some(anchor) => at(anchor)? + 1,
            None if self.job.traces[point.who].limits.lacks_start => return None,
            None => 0,
        };
        self.story(point.who).map(|_| start..end.max(start))
    }
}

/// Each time that a line ran within a stretch of events: where, and which line came next.
pub fn visits<'a>(
    story: &'a Story,
    line: &Line,
    range: Range<usize>,
) -> impl DoubleEndedIterator<Item = (usize, u32)> + 'a {
    let leaves: Vec<bool> = story.edges.iter().map(|edge| edge.from == *line).collect();
    range.filter_map(move |position| match story.events[position] {
        Event::Edge(edge) if leaves[edge as usize] => Some((position, story.edges[edge as usize].to)),
        _ => None,
    })
}

/// The last line of the loop that `line` heads, if it heads one: later lines lead back to it, and it leads on.
pub fn loop_end(story: &Story, line: &Line) -> Option<u32> {
    let back = story
        .edges
        .iter()
        .filter(|edge| edge.to == line.line && edge.from.line > line.line && edge.from.file == line.file);
    // A `with` and a call that spans lines are returned to as well, but are no loops.
    let is_loop = |text: &str| ["for ", "while ", "async for "].iter().any(|keyword| text.starts_with(keyword));
    back.map(|edge| edge.from.line).max().filter(|_| source_line(story, line).is_none_or(is_loop))
}

pub fn source_line<'a>(story: &'a Story, line: &Line) -> Option<&'a str> {
    story.sources.get(&line.file)?.lines().nth((line.line as usize).checked_sub(1)?).map(str::trim)
}
