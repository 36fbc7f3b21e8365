//! Finds the decisions that came out alike on all ranks, and need not have.
//!
//! `stakes` says whether the ways of a decision communicate differently, and `origins` whether it
//! reads something that is each rank's own. Both must be shown. `communication` knows which lines
//! communicate, `parameters` finds the decisions that keep a parameter in the loss, and `sources` knows
//! where local values come from.

mod callees;
mod communication;
mod origins;
mod parameters;
mod sources;
mod stakes;

use indexmap::IndexMap;

use super::execution::{Execution, ROOT, StepId, ids};
use super::link::Held;
use crate::evidence::{AlignedJob, Outcome};
use crate::model::{Line, TraceId, Value};
use crate::privacy::ACCEPT_COMMENT;
use crate::syntax::{Kind, source_lines};
use origins::Origins;
pub use origins::{Origin, Source};
pub use stakes::Stake;
use stakes::Stakes;

// These bound the work, which every healthy run pays for.
const MOST_STEPS: usize = 100_000;
const RANKS_COMPARED: usize = 4;
const RUNS_FOLLOWED: usize = 3;
const MOST_FOUND: usize = 8;

pub struct Latent {
    pub at: Line,
    pub kind: Kind,
    pub stake: Stake,
    pub origin: Origin,
    /// How often the first rank that makes the decision made it.
    pub times: usize,
    /// What it tested the first time, where that differed.
    pub values: Vec<Held>,
}

/// One rank's run, up to the bound.
#[derive(Clone, Copy)]
struct Rank<'a> {
    job: &'a AlignedJob,
    trace: TraceId,
    execution: &'a Execution,
}

impl Rank<'_> {
    fn steps(self) -> impl DoubleEndedIterator<Item = StepId> {
        let end = self
            .execution
            .gap
            .map_or(self.execution.end.next, |gap| gap.next);
        ids(ROOT + 1..end.min(StepId::new(MOST_STEPS)))
    }

    /// The step that reads what a decision tests, which for a `case` is that of its `match`.
    fn with_subject(self, step: StepId) -> StepId {
        let (execution, own) = (self.execution, self.execution.statement(step));
        let earlier = execution
            .onward(execution.activation(step).steps.start)
            .take_while(|&other| own.is_case && other < step);
        let headers = earlier.filter(|&other| Some(execution.steps[other].line) == own.guard);
        headers.last().unwrap_or(step)
    }

    /// The line that each run of a statement led to.
    fn outcomes(self, at: &Line) -> Vec<Option<u32>> {
        let runs = self.steps().filter(|&step| self.execution.is_at(step, at));
        runs.map(|step| {
            self.execution
                .after(step)
                .map(|next| self.execution.steps[next].line)
        })
        .collect()
    }

    /// The values that a statement was seen to test under a name, each once.
    fn tested(self, at: &Line, name: &str) -> Vec<Value> {
        let all = self
            .job
            .log(self.trace)
            .into_iter()
            .flat_map(|log| &log.values)
            .filter(|values| values.at == *at);
        let named = all
            .flat_map(|values| &values.named)
            .filter(|(own, value)| **own == *name && *value != Value::Unknown);
        named
            .map(|&(_, value)| value)
            .collect::<indexmap::IndexSet<_>>()
            .into_iter()
            .collect()
    }
}

fn is_accepted(job: &AlignedJob, at: &Line) -> bool {
    let last = job
        .syntax(&at.file)
        .statement(at.line)
        .map_or(at.line, |own| own.last_line);
    let lines = job.source_text(&at.file).into_iter().flat_map(source_lines);
    lines
        .take(last as usize)
        .skip(at.line as usize - 1)
        .any(|line| line.contains(ACCEPT_COMMENT))
}

/// A decision that went different ways did no harm, so it is not one that the ranks must share.
fn came_out_alike(ranks: &[Rank], at: &Line) -> bool {
    let mut all = ranks
        .iter()
        .map(|rank| rank.outcomes(at))
        .filter(|outcomes| !outcomes.is_empty());
    let first = all.next().unwrap_or_default();
    all.all(|own| own.iter().zip(&first).all(|(a, b)| a == b))
}

fn differing_values(ranks: &[Rank], at: &Line, origin: &Origin) -> Vec<Held> {
    let Source::Differs(name) = &origin.source else {
        return Vec::new();
    };
    let all: Vec<Vec<Value>> = ranks.iter().map(|rank| rank.tested(at, name)).collect();
    let index = (0..all[0].len()).find(|&index| {
        all.iter()
            .any(|own| own.get(index).is_some_and(|value| *value != all[0][index]))
    });
    let held = |(rank, own): (&Rank, &Vec<Value>)| {
        Some(Held {
            name: name.as_str().into(),
            value: *own.get(index?)?,
            traces: vec![rank.trace],
        })
    };
    ranks.iter().zip(&all).filter_map(held).collect()
}

fn of_rank<'a>(ranks: &'a [Rank<'a>], rank: Rank<'a>, found: &mut IndexMap<Line, Latent>) {
    let (stakes, mut origins) = (Stakes::new(rank), Origins::new(rank, ranks));
    let mut runs: IndexMap<Line, Vec<StepId>> = IndexMap::new();
    for step in rank.steps().filter(|&step| stakes.may_decide(step)) {
        runs.entry(rank.execution.place(step))
            .or_default()
            .push(step);
    }
    for (at, steps) in runs {
        if found.len() == MOST_FOUND || found.contains_key(&at) {
            continue;
        }
        origins.start_anew();
        let Some(stake) = stakes.of(&steps, &mut origins) else {
            continue;
        };
        let mut followed = steps
            .iter()
            .take(RUNS_FOLLOWED - 1)
            .chain(steps.get(steps.len().min(64) - 1));
        let origin = followed.find_map(|&step| origins.of_stake(step, &stake));
        let Some(origin) = origin.filter(|origin| origins.can_vary(origin, &stake, &steps)) else {
            continue;
        };
        let is_alike = came_out_alike(ranks, &stake.line(at));
        let at = stake.line(rank.execution.place(rank.with_subject(steps[0])));
        if is_alike
            && !is_accepted(rank.job, &at)
            && !origin.at.iter().any(|line| is_accepted(rank.job, line))
        {
            let (kind, values) = (
                rank.execution.statement(steps[0]).kind,
                differing_values(ranks, origin.at.as_ref().unwrap_or(&at), &origin),
            );
            found.insert(
                at.clone(),
                Latent {
                    at,
                    kind,
                    stake,
                    origin,
                    times: steps.len(),
                    values,
                },
            );
        }
    }
}

pub fn find(job: &AlignedJob) -> Vec<Latent> {
    if job.traces.len() < 2
        || job
            .outcomes
            .iter()
            .any(|&outcome| outcome != Outcome::Finished)
    {
        return Vec::new();
    }
    let stride = job.traces.len().div_ceil(RANKS_COMPARED);
    let chosen = crate::model::sorted(
        job.trace_ids()
            .step_by(stride)
            .chain(job.trace_ids().next_back()),
    );
    let ranks: Vec<Rank> = chosen
        .into_iter()
        .filter_map(|trace| {
            Some(Rank {
                job,
                trace,
                execution: job.execution(trace)?,
            })
        })
        .collect();
    let mut found = IndexMap::new();
    // The first rank and the last are those that run code of their own.
    for &rank in ranks
        .first()
        .into_iter()
        .chain(ranks.last())
        .filter(|_| ranks.len() > 1)
    {
        of_rank(&ranks, rank, &mut found);
    }
    // A decision that only passes another on, or lies around it, is the same fault.
    let lines: Vec<Line> = found.keys().cloned().collect();
    found.retain(|at, own| {
        let holds = |other: &Line| {
            other != at
                && other.file == at.file
                && own.stake.is_nested()
                && job
                    .syntax(&at.file)
                    .statement(at.line)
                    .is_some_and(|own| own.holds(other.line))
        };
        !lines.iter().any(|other| {
            holds(other) || (other != at && own.origin.decided_at.as_ref() == Some(other))
        })
    });
    found.into_values().collect()
}
