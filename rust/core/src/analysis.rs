//! From runs to verdicts: picks the attempt to report, and keeps what tables and views are built from.

use std::collections::BTreeSet;

use crate::Error;
use crate::diagnose::Case;
use crate::diagnose::words::plural;
use crate::model::{Launch, Source};
use crate::read::Harvest;
use crate::report::{Finding, Report, Severity, Status};
use crate::runs::{self, Run};

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub expect_ranks: Option<u32>,
    /// A regular expression whose first group is the rank in a file's name.
    pub rank_pattern: Option<String>,
}

/// One run's verdict, and the evidence behind it.
pub struct Analysis {
    pub report: Report,
    pub case: Case,
}

/// The runs in a harvest, oldest first. `looked_in` names the paths, for the error if there is none.
pub fn find_runs(harvest: Harvest, options: &Options, looked_in: &str) -> Result<Vec<Run>, Error> {
    let mut problems: Vec<String> =
        harvest.problems.iter().map(|(file, reason)| format!("; {file} {reason}")).collect();
    problems.sort();
    problems.truncate(3);
    if harvest.traces.iter().any(|trace| trace.source != Source::Journal && !trace.identity.token.is_empty()) {
        problems.push("; the files that tracediff writes beside a journal (.tdj) are read only with it".into());
    }
    let runs = runs::assemble(harvest, options.rank_pattern.as_deref())?;
    if runs.is_empty() {
        Err(Error::NoTraces { paths: looked_in.into(), problems: problems.concat() })
    } else {
        Ok(runs)
    }
}

/// Takes the newest run, or the one that is named.
pub fn pick(mut runs: Vec<Run>, wanted: Option<&str>, options: &Options) -> Result<Analysis, Error> {
    let ids: Vec<String> = runs.iter().rev().map(|run| run.id.clone()).collect();
    let found = crate::diagnose::words::listed(&ids, 5);
    let index = runs.iter().rposition(|run| wanted.is_none_or(|wanted| run.id == wanted));
    let index = index.ok_or_else(|| Error::NoSuchRun { wanted: wanted.unwrap_or("").into(), found })?;
    let mut analysis = Analysis::of(runs.swap_remove(index), options);
    if wanted.is_none() && ids.len() > 1 {
        let summary = format!(
            "this is the newest of {} runs; the others are {}",
            ids.len(),
            crate::diagnose::words::listed(&ids[1..], 3)
        );
        analysis.report.findings.push(Finding::new("other-runs", Severity::Note, summary));
    }
    Ok(analysis)
}

impl Analysis {
    /// Reports the first attempt that failed: what went wrong later may only follow from it.
    pub fn of(run: Run, options: &Options) -> Self {
        let count = run.jobs.len();
        let identities = run.jobs.iter().flat_map(|job| &job.traces).map(|trace| &trace.identity);
        let processes = identities.map(|process| (&process.host, process.pid)).collect::<BTreeSet<_>>().len() as u32;
        let mut chosen: Option<(usize, Analysis)> = None;
        let gravity = |report: &Report| {
            (
                report.status == Status::Faulty,
                report.status == Status::Inconclusive,
                report.findings.iter().any(|f| f.severity == Severity::Warning),
            )
        };
        for (index, mut job) in run.jobs.into_iter().enumerate() {
            // What the launcher saw at its end concerns only the job that was running then.
            if index + 1 < count {
                job.launches.iter_mut().for_each(|launch| {
                    launch.stalls.retain(|stall| stall.ended);
                    (launch.killed_at, launch.interrupted_at, launch.job_status) = (None, None, Some(1));
                });
            }
            for Launch { request, .. } in &mut job.launches {
                // Processes that did start may form smaller worlds, and only the first is what was expected.
                request.processes.take_if(|asked| Some(asked.count) > job.world_size && asked.count <= processes);
                request.expect_ranks.take_if(|_| index > 0);
            }
            let case = Case::new(job, options.expect_ranks.filter(|_| index == 0));
            let report = case.report(&run.id);
            let keep_earlier = |(_, earlier): &(usize, Analysis)| {
                gravity(&earlier.report) >= gravity(&report) && gravity(&earlier.report) != Default::default()
            };
            if !chosen.as_ref().is_some_and(keep_earlier) {
                chosen = Some((index, Analysis { report, case }));
            }
        }
        let (index, mut analysis) = chosen.expect("a run has a job");
        if count > 1 {
            let summary = format!("the ranks were started {}; this is start {}", plural(count, "time"), index + 1);
            analysis.report.findings.push(Finding::new("restarted", Severity::Note, summary));
        }
        analysis
    }

    /// A file of the user's, as it was recorded.
    pub fn source(&self, file: &str) -> Option<&str> {
        self.case.job.traces.iter().find_map(|trace| trace.story.as_ref()?.sources.get(file)).map(|text| &**text)
    }
}

/// Runs `work` with a pool of its own, by default a thread a core. A global pool would not survive a fork.
pub fn with_threads<T: Send>(
    threads: Option<usize>,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Error> {
    rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).build()?.install(work)
}
