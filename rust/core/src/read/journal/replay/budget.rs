//! Keeps the memory of a large job's journals within a budget, by forgetting their oldest events.

use super::{Pauses, Replay};
use crate::model::{Counters, Event, MarkKind};
use crate::read::Depth;
use crate::thresholds::{FEWEST_EVENTS_OF_A_RANK, MOST_EVENTS_OF_A_JOB};

/// How much more memory a call or a mark takes than any other event.
const WEIGHT_OF_A_CALL: usize = 5;

impl Replay {
    /// How a rank ended refers to the events before, so those stay.
    pub fn is_over_budget(&self) -> bool {
        let ranks = self.trace.world_size.unwrap_or(1).max(1) as usize;
        let weight = self.log.events.len() - self.start_up_events
            + WEIGHT_OF_A_CALL * (self.calls.len() + self.log.marks.len());
        self.depth == Depth::Verdict
            && weight > FEWEST_EVENTS_OF_A_RANK.max(MOST_EVENTS_OF_A_JOB / ranks)
            && !self.continues
            && !self.in_teardown()
    }

    /// Leaves what a new lap would begin with: the definitions, the counts and the start-up.
    pub fn forget_events(&mut self) {
        self.count_calls();
        let log = &mut self.log;
        let ends_start_up = |event: &Event| match *event {
            Event::Mark(mark) => matches!(log.marks[mark].kind, MarkKind::Step { .. }),
            other => other == Event::Gap,
        };
        let start_up = log.events.iter().take_while(|event| !ends_start_up(event));
        let flow = start_up.filter(|event| !matches!(event, Event::Call(_) | Event::Mark(_)));
        let kept = flow.copied().take(FEWEST_EVENTS_OF_A_RANK);
        log.events = kept.chain([Event::Gap]).collect();
        self.start_up_events = log.events.len();
        (log.call_positions, log.marks, self.calls) = Default::default();
        (log.handling, log.times, log.waits) = Default::default();
        (log.rejections, log.step_times, log.passes) = Default::default();
        self.passes.clear();
        self.flights.clear();
        self.pauses = Pauses::default();
        self.trace.limits.lacks_start = true;
        self.trace.limits.is_shortened = true;
    }

    fn count_calls(&mut self) {
        let mut highest = vec![0; self.trace.groups.len()];
        for call in &self.calls {
            let op = self.defined.signatures.get(call.signature).op;
            if !op.is_transfer() && !op.is_creation() {
                highest[call.group.index()] = call.seq;
            }
        }
        for (&local_id, group) in &self.groups {
            let enqueued = highest[group.index()];
            if enqueued > 0 {
                self.trace.counters.retain(|own| own.local_id != local_id);
                self.trace.counters.push(Counters {
                    local_id,
                    enqueued,
                    completed: 0,
                });
            }
        }
    }
}

/// Replays a whole journal. It ends with between one and two budgets of the latest events.
pub struct LatestEvents<'a> {
    replay: Replay,
    /// The state at the last but one forgetting, and the frames since.
    base: Replay,
    frames: Vec<&'a [u8]>,
    /// The state at the last forgetting, and how many of those frames came before.
    next_base: Option<(Replay, usize)>,
}

impl<'a> LatestEvents<'a> {
    pub fn new(replay: Replay) -> Self {
        Self {
            base: replay.clone(),
            replay,
            frames: Vec::new(),
            next_base: None,
        }
    }

    pub fn frame(&mut self, payload: &'a [u8]) -> Option<()> {
        if self.replay.is_over_budget() {
            self.replay.forget_events();
            if let Some((base, before)) = self.next_base.take() {
                self.base = base;
                self.frames.drain(..before);
            }
            self.next_base = Some((self.replay.clone(), self.frames.len()));
        }
        self.replay.frame(payload)?;
        self.frames.push(payload);
        Some(())
    }

    pub fn finish(mut self) -> Replay {
        if self.next_base.is_none() {
            return self.replay;
        }
        drop(self.replay);
        for payload in self.frames {
            self.base.frame(payload);
        }
        self.base
    }
}
