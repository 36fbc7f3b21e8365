//! Turns an aligned job into findings. Each finding is made in one module, with its evidence.

mod absent;
mod backward;
mod causes;
mod deadlock;
mod drift;
mod evidence;
mod failure;
mod groups;
mod judge;
mod key_order;
mod leftover;
mod mismatch;
mod samples;
mod setup;
mod shift;
mod skipped_step;
mod stalled;
pub mod standing;
mod unseen;
pub mod words;

use std::collections::BTreeMap;

use crate::align::Alignment;
use crate::align::waits::Waits;
use crate::model::{Ending, Frame, Rank, Site, Trace, sorted};
use crate::report::{Finding, Report, Severity, Stack, StackFrame, Status};
use crate::runs::Job;
use standing::Standing;

/// Root causes first: each check leaves alone the ranks that an earlier one has accounted for.
const CHECKS: [fn(&Case, &mut Verdict); 15] = [
    setup::check,
    mismatch::check,
    groups::check,
    failure::check,
    absent::check,
    deadlock::check,
    unseen::check,
    leftover::check,
    stalled::check,
    key_order::check,
    drift::check_reductions,
    skipped_step::check,
    drift::check_checksums,
    samples::check,
    evidence::check,
];

/// All that is known of one job.
pub struct Case {
    pub job: Job,
    pub alignment: Alignment,
    pub standings: Vec<Standing>,
    pub waits: Waits,
    pub expect_ranks: Option<u32>,
}

struct Verdict {
    findings: Vec<Finding>,
    /// For each trace, whether a finding already accounts for how it ended.
    explained: Vec<bool>,
}

impl Verdict {
    /// Adds a finding that accounts for `whos` and for all who wait for them.
    fn explain(&mut self, case: &Case, whos: &[usize], mut finding: Finding) {
        let blocked = case.waits.blocked_by(whos);
        let waiting = whos.iter().copied().filter(|&who| !case.waits.of[who].is_empty());
        let ranks = case.job.ranks(blocked.iter().copied().chain(waiting));
        finding.blocked_ranks =
            ranks.into_iter().filter(|rank| finding.culprit_ranks.binary_search(rank).is_err()).collect();
        whos.iter().chain(&blocked).for_each(|&who| self.explained[who] = true);
        self.findings.push(finding);
    }

    fn has_error(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == Severity::Error)
    }
}

impl Case {
    pub fn new(mut job: Job, expect_ranks: Option<u32>) -> Self {
        let expect_ranks = expect_ranks.or(job.launches.iter().find_map(|launch| launch.request.expect_ranks));
        if job.traces.iter().all(|trace| trace.world_size.is_none() && trace.story.is_none()) {
            job.world_size = job.world_size.max(expect_ranks);
        }
        let alignment = Alignment::new(&job);
        let standings = standing::of_everyone(&job);
        let gone: Vec<bool> = standings.iter().map(|standing| standing.is_gone()).collect();
        let waits = Waits::new(&job, &alignment, &gone);
        Self { job, alignment, standings, waits, expect_ranks }
    }

    pub fn trace(&self, who: usize) -> &Trace {
        &self.job.traces[who]
    }

    /// Where a rank was when its record ended.
    pub fn last_stack(&self, who: usize) -> &[Frame] {
        let trace = self.trace(who);
        let waited_in =
            self.waits.of[who].last().and_then(|&id| self.waits.waits[id].waiters.iter().find(|p| p.who == who)?.call);
        match (&trace.ending, &trace.snapshot) {
            (Some(Ending::Raised { stack, .. }), _) => stack,
            (Some(Ending::Exited { .. }), _) => &[],
            (_, Some(snapshot)) => &snapshot.stack,
            _ => waited_in.map_or(&[], |call| &trace.site(call).stack),
        }
    }

    pub fn report(&self, run_id: &str) -> Report {
        let mut verdict = Verdict { findings: Vec::new(), explained: vec![false; self.job.traces.len()] };
        CHECKS.iter().for_each(|check| check(self, &mut verdict));
        let status = match verdict.findings.iter().any(|finding| finding.undecided) {
            _ if verdict.has_error() => Status::Faulty,
            true => Status::Inconclusive,
            false => Status::Ok,
        };
        verdict.findings.sort_by_key(|finding| finding.severity);
        let calls =
            |trace: &Trace| trace.calls().iter().filter(|call| !trace.stream.signature(call).op.is_creation()).count();
        Report {
            status,
            run_id: run_id.into(),
            attempt: self.job.attempt,
            world_size: self.job.world_size,
            missing_ranks: self.missing_ranks(),
            findings: verdict.findings,
            source: self.job.source().map(|source| source.name()),
            ranks_seen: self.job.traces.len(),
            calls: self
                .job
                .traces
                .iter()
                .map(|trace| if trace.story.is_some() { calls(trace) } else { trace.calls().len() })
                .sum(),
            wrappers: self.wrappers(),
            stacks: if status == Status::Ok { Vec::new() } else { self.stacks() },
        }
    }

    fn missing_ranks(&self) -> Vec<Rank> {
        let rank_is_unknown = self.job.traces.iter().any(|trace| trace.rank.is_none());
        if rank_is_unknown { Vec::new() } else { self.job.missing_ranks() }
    }

    /// The libraries through which the job communicates, going by its stacks.
    fn wrappers(&self) -> Vec<&'static str> {
        const FOLDERS: [(&str, &str); 7] = [
            ("DDP", "nn/parallel/distributed.py"),
            ("FSDP", "distributed/fsdp/"),
            ("FSDP", "_composable/fsdp/"),
            ("DeepSpeed", "deepspeed/"),
            ("Accelerate", "accelerate/"),
            ("Lightning", "lightning/"),
            ("Trainer", "transformers/trainer.py"),
        ];
        // A stack that was taken during an import shows libraries that the job never uses.
        let mut used: Vec<&Site> = Vec::new();
        for trace in self.job.traces.iter().take(8) {
            let marks = trace.story.iter().flat_map(|story| &story.marks).map(|mark| mark.site);
            let ids = sorted(trace.calls().iter().map(|call| call.site).chain(marks));
            used.extend(ids.into_iter().map(|id| &trace.stream.sites[id as usize]));
        }
        let sites = || used.iter();
        let is_used =
            |folder: &str| sites().flat_map(|site| &site.stack).any(|frame| !frame.user && frame.file.contains(folder));
        let by_purpose = |name: &str| sites().any(|site| site.purpose.starts_with(name));
        let mut names: Vec<&str> = FOLDERS
            .iter()
            .filter(|(name, folder)| is_used(folder) || by_purpose(name))
            .map(|(name, _)| *name)
            .collect();
        names.dedup();
        names
    }

    fn stacks(&self) -> Vec<Stack> {
        let mut ranks: BTreeMap<&[Frame], Vec<Rank>> = BTreeMap::new();
        for who in self.job.everyone().filter(|&who| !self.last_stack(who).is_empty()) {
            ranks.entry(self.last_stack(who)).or_default().push(self.job.rank(who));
        }
        let frame = |frame: &Frame| StackFrame {
            file: frame.file.to_string(),
            line: frame.line,
            function: frame.function.to_string(),
            user: frame.user,
        };
        let mut stacks: Vec<Stack> = ranks
            .into_iter()
            .map(|(frames, ranks)| Stack { ranks, frames: frames.iter().map(frame).collect() })
            .collect();
        stacks.sort_by_key(|stack| (stack.ranks.len(), stack.ranks[0]));
        stacks.truncate(32);
        stacks
    }
}
