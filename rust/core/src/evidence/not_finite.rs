//! Finds where a value that is not finite arose, and what came of it.

use std::ops::Range;

use super::AlignedJob;
use super::replicas::rounds;
use crate::model::{
    Fingerprint, Frame, Mark, MarkKind, NotFinite, Round, Size, TraceId, When, sorted,
};
use crate::thresholds::{
    NOTES_OF_FORMAT_2, SKIPPED_STEPS_FOR_BAD_LOSS, SKIPPED_STEPS_FOR_OVERFLOW,
};

pub struct Spoilt<'a> {
    /// The first round to show it, and the ranks that saw it then.
    pub round: &'a Round,
    pub traces: Vec<TraceId>,
    pub tensors: Vec<&'a Fingerprint>,
    pub last_finite_step: Option<u32>,
    pub has_recovered: bool,
}

pub struct Origin<'a> {
    pub value: &'a NotFinite,
    pub traces: Vec<TraceId>,
    /// Every other rank is known to have been free of it, and none could have passed it on.
    pub is_proven: bool,
}

/// The last backward passes of a job, none of which changed the weights.
pub struct Skipped<'a> {
    pub origin: Origin<'a>,
    pub passes: usize,
}

fn notes(job: &AlignedJob, trace: TraceId) -> &[NotFinite] {
    job.log(trace).map_or(&[], |log| &log.numbers.not_finite)
}

/// An infinity that was there from the start is meant to be.
fn spoilt<'a>(all: &'a [Round], round: &'a Round) -> impl Iterator<Item = &'a Fingerprint> {
    let first = all.iter().find(|first| first.optimizer == round.optimizer);
    round.tensors.iter().filter(move |own| {
        let was_finite = || {
            let mut old = first.into_iter().flat_map(|first| &first.tensors);
            old.any(|old| old.track == own.track && old.size != Size::Infinite)
        };
        // Memory that was never filled may hold anything.
        let is_trained = own.role.is_stepped() || (!own.role.is_buffer() && own.gradient.is_some());
        is_trained && (own.size == Size::Nan || (own.size == Size::Infinite && was_finite()))
    })
}

/// The time that lasted to the end, or else the first.
fn of_rank(job: &AlignedJob, trace: TraceId) -> Option<Spoilt<'_>> {
    let all = rounds(job, trace);
    let is_bad = |round: &&Round| spoilt(all, round).next().is_some();
    let of_optimizer = |optimizer| {
        let own: Vec<&Round> = all
            .iter()
            .filter(|round| round.optimizer == optimizer && round.when != When::Forward)
            .collect();
        let lasting = own.iter().rev().take_while(|round| is_bad(round)).count();
        let first = if lasting > 0 {
            own.len() - lasting
        } else {
            own.iter().position(is_bad)?
        };
        Some(Spoilt {
            round: own[first],
            traces: vec![trace],
            tensors: spoilt(all, own[first]).collect(),
            last_finite_step: own[..first].last().map(|round| round.step),
            has_recovered: lasting == 0,
        })
    };
    let optimizers = sorted(all.iter().filter(is_bad).map(|round| round.optimizer));
    optimizers
        .into_iter()
        .filter_map(of_optimizer)
        .min_by_key(|found| (found.has_recovered, found.round.step))
}

pub fn in_weights(job: &AlignedJob) -> Option<Spoilt<'_>> {
    let order = |found: &Spoilt| (found.has_recovered, found.round.step);
    let mut all: Vec<_> = job
        .trace_ids()
        .filter_map(|trace| of_rank(job, trace))
        .collect();
    all.sort_by_key(order);
    all.into_iter().reduce(|mut first, next| {
        if order(&next) == order(&first) {
            first.traces.extend(next.traces);
        }
        first
    })
}

/// Once the weights are spoilt, every rank's loss is. So it arose in the last step before that, and
/// what came earlier was dealt with.
pub fn origin_of<'a>(job: &'a AlignedJob, spoilt: &Spoilt) -> Option<Origin<'a>> {
    let since = spoilt.last_finite_step.unwrap_or(0);
    let recent = |trace| {
        notes(job, trace)
            .iter()
            .filter(|note| (since..spoilt.round.step).contains(&note.step))
    };
    let steps = sorted(job.trace_ids().flat_map(recent).map(|note| note.step));
    let start_of_last_run = steps.chunk_by(|a, b| a + 1 == *b).next_back()?[0];
    let is_everywhere = |step: &&u32| {
        spoilt
            .traces
            .iter()
            .all(|&trace| recent(trace).any(|note| note.step == **step && note.parameter.is_none()))
    };
    let spread = steps.iter().rev().take_while(is_everywhere).last();
    let step = spread
        .map_or(*steps.last()?, |step| step.saturating_sub(1))
        .max(start_of_last_run);
    first_in(job, step..step + 1, |_| true)
}

pub fn first_bad_loss(job: &AlignedJob) -> Option<Origin<'_>> {
    let origin = first_in(job, 0..u32::MAX, |note| note.parameter.is_none())?;
    let mut later = rounds(job, origin.traces[0]).iter();
    later
        .any(|round| round.step > origin.value.step)
        .then_some(origin)
}

fn first_in(
    job: &AlignedJob,
    steps: Range<u32>,
    counts: impl Fn(&NotFinite) -> bool,
) -> Option<Origin<'_>> {
    let first_of = |trace| {
        Some((
            trace,
            notes(job, trace)
                .iter()
                .find(|note| steps.contains(&note.step) && counts(note))?,
        ))
    };
    let mut found: Vec<_> = job.trace_ids().filter_map(first_of).collect();
    let time = |note: &NotFinite| (note.step, note.backward, note.parameter.is_some());
    let (first, value) = found.iter().copied().min_by_key(|(_, note)| time(note))?;
    found.retain(|(_, note)| time(note) == time(value));
    let would_have_noted = |trace| {
        let own = notes(job, trace);
        let ran_out = own.len() >= NOTES_OF_FORMAT_2 && own[0].backward.is_none();
        // On a GPU a note is written once its number has arrived, in order with the rounds.
        let is_up_to_date = rounds(job, trace)
            .iter()
            .any(|round| round.step >= value.step);
        !ran_out
            && is_up_to_date
            && job
                .log(trace)
                .is_some_and(|log| backward_at(log.marks.iter(), value.step).is_some())
    };
    // A stage or a shard of a model works on what other ranks computed.
    let peers = job.parallelism();
    let is_fed =
        peers.pipeline[first].is_some() || peers.layers[first].is_some() || peers.routes[first];
    Some(Origin {
        value,
        is_proven: found.len() == 1
            && !is_fed
            && job.missing_ranks().is_empty()
            && job.trace_ids().all(would_have_noted),
        traces: found.into_iter().map(|(trace, _)| trace).collect(),
    })
}

fn backward_at<'a>(mut marks: impl Iterator<Item = &'a Mark>, step: u32) -> Option<&'a Mark> {
    marks.find(|mark| mark.step == step && matches!(mark.kind, MarkKind::Backward(_)))
}

impl Origin<'_> {
    pub fn backward_call<'a>(&self, job: &'a AlignedJob) -> Option<&'a Frame> {
        let mark = backward_at(job.log(self.traces[0])?.marks.iter(), self.value.step)?;
        job.trace(self.traces[0]).stream.sites[mark.site].user_frame()
    }
}

/// The step from which a rank's weights stayed as they were. A fused optimizer is called even in a
/// step that it skips.
fn unchanged_since(job: &AlignedJob, trace: TraceId) -> Option<u32> {
    let (all, steps) = (rounds(job, trace), job.log(trace)?.optimizer_steps);
    let weights = |round: &Round| {
        let stepped = round.tensors.iter().filter(|own| own.role.is_stepped());
        sorted(stepped.map(|own| (own.track, own.weights.hash())))
    };
    let last = all.last().filter(|last| last.step == steps).map(weights);
    let alike = all
        .iter()
        .rev()
        .filter(|round| round.when != When::Forward)
        .take_while(|round| Some(weights(round)) == last);
    Some(alike.last().map_or(steps, |round| round.step))
}

pub fn skipped_steps(job: &AlignedJob) -> Option<Skipped<'_>> {
    let trace = job
        .trace_ids()
        .find(|&trace| !notes(job, trace).is_empty())?;
    let since = unchanged_since(job, trace)?;
    let marks = job.log(trace)?.marks.iter();
    let earlier = marks
        .filter(|mark| mark.step < since && matches!(mark.kind, MarkKind::Backward(_)))
        .count();
    // Without a step to go by, it may be that many passes were to be accumulated.
    let passes_a_step = (earlier / since.max(1) as usize).max(1);
    let bad = |counts: fn(&NotFinite) -> bool| {
        let all = job.trace_ids().flat_map(|trace| notes(job, trace));
        sorted(
            all.filter(|note| note.step >= since && counts(note))
                .filter_map(|note| note.backward),
        )
        .len()
    };
    let passes = bad(|_| true);
    let has_stopped = bad(|note| note.parameter.is_none())
        >= SKIPPED_STEPS_FOR_BAD_LOSS * passes_a_step
        || (since > 0 && passes >= SKIPPED_STEPS_FOR_OVERFLOW * passes_a_step);
    Some(Skipped {
        origin: first_in(job, since..u32::MAX, |_| true).filter(|_| has_stopped)?,
        passes,
    })
}
