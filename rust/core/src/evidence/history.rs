//! The past that some ranks share: the collectives on which they all agreed, and the stretches
//! between those.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::AlignedJob;
use crate::model::{CallId, CallRef, EventLog, GroupId, InTrace, Point};

/// About this many ranks stand for the rest in checking that the order is the same.
const SAMPLED_RANKS: usize = 8;

/// A collective that all the ranks in question issued, in the same order among the others.
#[derive(Clone, Copy)]
pub struct AgreedCall {
    group: GroupId,
    seq: u32,
}

pub struct SharedHistory<'a> {
    pub job: &'a AlignedJob,
    /// Latest first.
    pub agreed: Vec<AgreedCall>,
}

/// Some of one rank's events.
#[derive(Clone)]
pub struct Stretch<'a> {
    pub log: &'a EventLog,
    pub range: Range<usize>,
}

impl<'a> SharedHistory<'a> {
    /// The history up to one point in each rank.
    pub fn new(job: &'a AlignedJob, points: impl IntoIterator<Item = impl InTrace>) -> Self {
        let points = crate::model::points(points);
        let mut history = Self {
            job,
            agreed: Vec::new(),
        };
        let Some(&first) = points.first() else {
            return history;
        };
        let mut has_every_rank: FxHashMap<GroupId, bool> = FxHashMap::default();
        let sampled = points
            .iter()
            .step_by(1 + points.len() / SAMPLED_RANKS)
            .chain(points.last());
        let mut bounds: Vec<Point> = sampled.copied().collect();
        let mut earlier = Vec::new();
        let end = first
            .call()
            .map_or(job.trace(first).calls().len(), |call| call.call.index());
        for own in (0..end)
            .rev()
            .map(|index| CallRef::new(first.trace(), CallId::new(index)))
        {
            let group = job.group_of(own);
            let candidate = AgreedCall {
                group: group.id,
                seq: job.call(own).seq,
            };
            let check = || {
                points
                    .iter()
                    .all(|point| group.member(point.trace()).is_some())
            };
            if !*has_every_rank.entry(group.id).or_insert_with(check)
                || history.call(own, candidate) != Some(own)
            {
                continue;
            }
            earlier.clear();
            earlier.extend(
                bounds
                    .iter()
                    .map_while(|&bound| history.call_before(bound, candidate)),
            );
            if earlier.len() == bounds.len() {
                std::mem::swap(&mut bounds, &mut earlier);
                history.agreed.push(candidate);
            }
        }
        history
    }

    fn call_before(&self, bound: Point, agreed: AgreedCall) -> Option<Point> {
        let call = self.call(bound, agreed)?;
        bound
            .call()
            .is_none_or(|bound| call < bound)
            .then_some(Point::Call(call))
    }

    /// One rank's side of an agreed call.
    pub fn call(&self, of: impl InTrace, agreed: AgreedCall) -> Option<CallRef> {
        self.job.alignment.groups[agreed.group]
            .member(of.trace())?
            .find(self.job, agreed.seq)
    }

    pub fn last_agreed(&self, of: impl InTrace) -> Option<CallRef> {
        self.call(of, *self.agreed.first()?)
    }

    /// The place of a point among its rank's events.
    pub fn position(&self, at: impl InTrace) -> usize {
        let Some(log) = self.job.log(at) else {
            return 0;
        };
        at.point()
            .call()
            .map_or(log.events.len(), |call| log.position(call.call))
    }

    /// The events from the last agreed call to a point.
    pub fn last_stretch(&self, to: impl InTrace) -> Option<Stretch<'a>> {
        self.stretch(to, 0)
    }

    /// The events between two agreed calls, `back` stretches before the last.
    pub fn stretch(&self, to: impl InTrace, back: usize) -> Option<Stretch<'a>> {
        let position = |agreed: &AgreedCall| Some(self.position(self.call(to, *agreed)?));
        let end = if back == 0 {
            self.position(to)
        } else {
            position(self.agreed.get(back - 1)?)?
        };
        let start = match self.agreed.get(back) {
            Some(agreed) => position(agreed)? + 1,
            None if self.job.trace(to).limits.lacks_start => return None,
            None => 0,
        };
        Some(Stretch {
            log: self.job.log(to)?,
            range: start..end.max(start),
        })
    }
}

impl Stretch<'_> {
    pub fn count_marks(&self, wanted: impl Fn(crate::model::MarkKind) -> bool) -> usize {
        self.log
            .marks_in(self.range.clone())
            .filter(|(_, mark)| wanted(mark.kind))
            .count()
    }
}

/// Sides of one size keep their order.
pub fn largest_first<P>(sides: impl IntoIterator<Item = Vec<P>>) -> Vec<Vec<P>> {
    let mut sides: Vec<Vec<P>> = sides.into_iter().collect();
    sides.sort_by_key(|side| std::cmp::Reverse(side.len()));
    sides
}
