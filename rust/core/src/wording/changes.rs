//! The differences in communication between two runs.

use std::collections::BTreeMap;

use serde::Serialize;

use super::phrases::{in_step, named, plural};
use super::{calls, lines, sides};
use crate::evidence::AlignedJob;
use crate::evidence::changes::{self, Change, Edit, Phase};
use crate::model::{CallRef, Frame, Line, Rank, sorted};

/// One change, on all the ranks where it reads the same.
#[derive(Serialize)]
pub struct Entry {
    pub phase: Phase,
    pub change: Edit,
    pub ranks: Vec<Rank>,
    pub before: Option<String>,
    pub after: Option<String>,
    /// One phrase for both.
    pub text: String,
    /// In the later run, but for a call that was removed.
    pub place: Option<Line>,
    pub code: Option<String>,
}

/// All that `tracediff diff` says.
#[derive(Serialize)]
pub struct Difference {
    differ: bool,
    first_parting: Option<Divergence>,
    ended_early: Vec<EarlyEnd>,
    changes: Vec<Entry>,
}

#[derive(Serialize)]
struct Divergence {
    ranks: Vec<Rank>,
    step: Option<u32>,
    before: String,
    after: String,
    text: String,
    /// In the later run.
    place: Option<Line>,
    code: Option<String>,
}

#[derive(Serialize)]
struct EarlyEnd {
    /// `before` or `after`.
    run: &'static str,
    ranks: Vec<Rank>,
    text: String,
}

pub fn difference(baseline: &AlignedJob, job: &AlignedJob) -> Difference {
    let changes = entries(baseline, job, &changes::between(baseline, job));
    let ended_early: Vec<_> = [("before", baseline), ("after", job)]
        .into_iter()
        .filter_map(|(run, job)| early_end(run, job))
        .collect();
    let differ = !changes.is_empty() || !changes::end_alike(baseline, job);
    Difference {
        differ,
        first_parting: differ.then(|| first_parting(baseline, job)).flatten(),
        ended_early,
        changes,
    }
}

fn first_parting(baseline: &AlignedJob, job: &AlignedJob) -> Option<Divergence> {
    let divergences = changes::divergences(baseline, job);
    let texts = |&[old, new]: &[CallRef; 2]| [seen(baseline, old), seen(job, new)];
    let first = divergences
        .iter()
        .min_by_key(|[_, new]| (job.step(new), new.call))?;
    let alike = divergences
        .iter()
        .filter(|divergence| texts(divergence) == texts(first));
    let (ranks, step) = (job.ranks(alike.map(|[_, new]| new)), job.step(first[1]));
    let [(before, _), (after, place)] = texts(first);
    Some(Divergence {
        text: format!(
            "the runs first part{}: {} issued {after} in place of {before}",
            in_step(step),
            named(&ranks)
        ),
        code: place.as_ref().and_then(|line| lines::code(job, line)),
        ranks,
        step,
        before,
        after,
        place,
    })
}

fn early_end(run: &'static str, job: &AlignedJob) -> Option<EarlyEnd> {
    let traces = changes::cut_short(job);
    let first = *traces
        .iter()
        .min_by_key(|&&trace| !job.outcome(trace).is_failure())?;
    let calls = job
        .trace(first)
        .calls()
        .filter(|call| !call.op().is_creation())
        .count();
    let text = format!(
        "the {} run ended early{}: after {}, rank {} {}",
        if run == "before" { "first" } else { "second" },
        in_step(job.step(first)),
        plural(calls, "call"),
        job.rank(first),
        sides::ending(job, first)
    );
    Some(EarlyEnd {
        run,
        ranks: job.ranks(traces),
        text,
    })
}

fn seen(job: &AlignedJob, call: CallRef) -> (String, Option<Line>) {
    (
        calls::text(job, call) + &calls::in_role(job.group_of(call)),
        job.user_frame(call).map(Frame::place),
    )
}

/// Changes to the step come first.
pub fn entries(baseline: &AlignedJob, job: &AlignedJob, changes: &[Change]) -> Vec<Entry> {
    let mut alike: BTreeMap<_, Vec<Rank>> = BTreeMap::new();
    for change in changes {
        let key = (
            change.phase,
            change.edit,
            change.before.map(|call| seen(baseline, call)),
            change.after.map(|call| seen(job, call)),
        );
        let rank = change
            .after
            .map(|call| job.rank(call))
            .or(change.before.map(|call| baseline.rank(call)));
        alike.entry(key).or_default().extend(rank);
    }
    let mut entries = Vec::new();
    for ((phase, change, before, after), ranks) in alike {
        let Some((text, place)) = after.clone().or(before.clone()) else {
            continue;
        };
        let code = place
            .as_ref()
            .and_then(|line| lines::code(if after.is_some() { job } else { baseline }, line));
        let (before, after) = (before.map(|(text, _)| text), after.map(|(text, _)| text));
        let text = match &before {
            Some(before) if change == Edit::Resized => format!("{before} -> {text}"),
            _ => text,
        };
        entries.push(Entry {
            phase,
            change,
            ranks: sorted(ranks),
            before,
            after,
            text,
            place,
            code,
        });
    }
    entries
}
