//! Picks the help that a chain's links support. `control_flow` has its words.

use std::collections::BTreeSet;

use crate::diagnose::Draft;
use crate::evidence::chain::{Action, Effect, Link, LinkKind, Way};
use crate::evidence::{AlignedJob, Outcome};
use crate::model::{CallRef, CallView, TraceId};
use crate::wording::Remedy;
use crate::wording::control_flow::{
    ADDED_CALL, CALL_OF_ONE_ROLE, CAUGHT_EXCEPTION, CLEAN_UP, EARLIER_DECISION, FUNCTION_NOT_RUN,
    HANDLED_BY_A_LIBRARY, HOOK, IN_A_LIBRARY, LONE_DECISION, OTHER_CALLS, SKIPPED_CALL,
    SKIPPED_IN_A_SUBGROUP, SKIPPED_TRANSFER, THREADS, UNEQUAL_KEYS, UNEQUAL_LOOP,
    UNEQUAL_MICRO_BATCHES, WITHIN_A_LINE,
};

impl Draft {
    /// Keeps the rule's own help where the chain shows no decision.
    pub fn with_help_from_chain(self, job: &AlignedJob) -> Self {
        match advice(job, &self.causes) {
            Some((remedy, link)) => Self {
                remedy,
                help_line: Some(link.at.line),
                ..self
            },
            None => self,
        }
    }
}

/// The help, and the link that it is about.
fn advice<'a>(job: &AlignedJob, links: &'a [Link]) -> Option<(&'static Remedy, &'a Link)> {
    let (first, later) = links.split_first()?;
    let earlier_decision = later
        .iter()
        .find(|link| link.is_decision() && link.carrier.is_some());
    let remedy = match (first.kind, earlier_decision) {
        (LinkKind::Raised, _)
            if later
                .first()
                .is_some_and(|link| link.kind == LinkKind::CleanUp) =>
        {
            &CLEAN_UP
        }
        (LinkKind::Raised, _) if went_on(job, first) => &HANDLED_BY_A_LIBRARY,
        (LinkKind::Threads, _) => &THREADS,
        (LinkKind::Caught, _) => &CAUGHT_EXCEPTION,
        (LinkKind::WithinLine | LinkKind::Hook | LinkKind::Branch | LinkKind::Loop, _)
            if first.carrier.is_some() =>
        {
            &EARLIER_DECISION
        }
        (LinkKind::Loop, Some(decision)) if decision.kind == LinkKind::WithinLine => {
            for_loop(job, first)
        }
        (LinkKind::Loop | LinkKind::Library | LinkKind::Assignment, Some(decision)) => {
            return Some((&EARLIER_DECISION, decision));
        }
        (LinkKind::Loop, None) => for_loop(job, first),
        (LinkKind::Library, None) if calls_users_function(job, first) => &FUNCTION_NOT_RUN,
        (LinkKind::Library, None) => &IN_A_LIBRARY,
        (LinkKind::Hook, _) => &HOOK,
        (LinkKind::WithinLine, _) => &WITHIN_A_LINE,
        (LinkKind::Branch | LinkKind::LoneBranch, _) => for_branch(job, first)?,
        _ => return None,
    };
    Some((remedy, first))
}

/// The exception did not end the rank that raised it.
fn went_on(job: &AlignedJob, raised: &Link) -> bool {
    let mut traces = raised.ways.iter().flat_map(|way| &way.traces);
    raised.carrier.is_none() && traces.all(|&trace| job.outcome(trace) != Outcome::Failed)
}

/// No library's Python code lies between the link's line and the function that communicated.
fn calls_users_function(job: &AlignedJob, link: &Link) -> bool {
    link.ways.iter().any(|way| {
        let Action::Called(Some(call)) = way.action else {
            return false;
        };
        let mut pairs = job.stack(call).windows(2);
        pairs.any(|pair| pair[0].user && pair[1].place() == link.at)
    })
}

/// Where ranks share a loop's keys, agreeing on a count could pair the values of different ones.
fn for_loop(job: &AlignedJob, link: &Link) -> &'static Remedy {
    let keys = |way: &Way| {
        let sites = job.trace(way.traces[0]).stream.sites.iter();
        let keys = sites.filter_map(|site| site.key.as_ref().filter(|key| key.at == link.at));
        keys.map(|key| &key.value).collect::<BTreeSet<_>>()
    };
    if matches!(&link.ways[..], [one, other, ..] if !keys(one).is_disjoint(&keys(other))) {
        &UNEQUAL_KEYS
    } else if matches!(link.effect, Some(Effect::Skipped(call) | Effect::Added(call)) if job.call(call).is_transfer())
    {
        // Stages may go round unequally often by design, so an equal count is no cure.
        &UNEQUAL_MICRO_BATCHES
    } else {
        &UNEQUAL_LOOP
    }
}

fn for_branch(job: &AlignedJob, branch: &Link) -> Option<&'static Remedy> {
    let is_transfer = |call: CallRef| job.call(call).is_transfer();
    let is_a_stage = |call: CallRef| job.trace(call).calls().any(CallView::is_transfer);
    let is_on_a_subgroup =
        |call: CallRef| Some(job.group_of(call).ranks.len() as u32) < job.world_size;
    Some(match branch.effect? {
        Effect::Skipped(call) | Effect::Added(call) if is_transfer(call) => &SKIPPED_TRANSFER,
        _ if branch.kind == LinkKind::LoneBranch || is_run_by_one_side(job, branch) => {
            &LONE_DECISION
        }
        Effect::Added(call) if is_a_stage(call) => &CALL_OF_ONE_ROLE,
        Effect::Added(_) => &ADDED_CALL,
        Effect::Skipped(call) if is_on_a_subgroup(call) => &SKIPPED_IN_A_SUBGROUP,
        Effect::Skipped(_) => &SKIPPED_CALL,
        Effect::Exchanged => &OTHER_CALLS,
    })
}

/// The link compares some ranks with their own past, and no other rank ever came to its line.
fn is_run_by_one_side(job: &AlignedJob, link: &Link) -> bool {
    let has_run_it = |trace: TraceId| {
        let log = job.log(trace);
        log.is_none_or(|log| log.edges.iter().any(|edge| edge.from == link.at))
    };
    let mut others = job
        .trace_ids()
        .filter(|trace| !link.ways[0].traces.contains(trace));
    link.ways.iter().any(|way| way.is_past) && !others.any(has_run_it)
}
