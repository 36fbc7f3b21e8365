//! From runs to verdicts: picks the start to report on, and keeps what tables and views are built
//! from.

use std::collections::BTreeSet;
use std::path::Path;
use std::str::FromStr;

use crate::Error;
use crate::diagnose::{Scope, against_baseline, diagnose};
use crate::evidence::{AlignedJob, RunFacts};
use crate::model::{Job, Launch, sorted};
use crate::read::{ReadResult, STANDARD_INPUT};
use crate::report::{self, Report, Severity, Status};
use crate::runs::{self, Run};
use crate::syntax::source_lines;
use crate::wording::phrases::listed;

const MOST_PROBLEMS_LISTED: usize = 3;
const MOST_RUNS_LISTED: usize = 5;

/// What the user says of the files.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The number of ranks that the job should have.
    pub expect_ranks: Option<u32>,
    /// A regular expression whose first group is the rank in a file's name.
    pub rank_pattern: Option<String>,
    /// Which start of the ranks to report on.
    pub attempt: Attempt,
}

/// A choice among the starts of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Attempt {
    /// The first that went worst, since what went wrong later may only follow from it. Where all
    /// went well, it is the last.
    #[default]
    FirstFailed,
    /// The same, but not one that was restarted, and a hang that is going on comes first.
    Current,
    /// The latest.
    Last,
    /// From 0.
    Number(usize),
}

impl FromStr for Attempt {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text {
            "current" => Ok(Self::Current),
            "last" => Ok(Self::Last),
            _ => text
                .parse()
                .map(Self::Number)
                .map_err(|_| Error::BadAttempt(text.into())),
        }
    }
}

/// One run's verdict, and the evidence behind it.
pub struct Analysis {
    /// The verdict.
    pub report: Report,
    pub(crate) job: AlignedJob,
    /// Those of all the run's starts.
    files: Vec<String>,
}

/// The runs in what was read, oldest first. `looked_in` names the paths, for the error if there is
/// none.
pub fn find_runs(found: ReadResult, options: &Options, looked_in: &str) -> Result<Vec<Run>, Error> {
    let mut problems = sorted(found.problems.iter().map(|gap| format!("; {gap}")));
    problems.extend(sorted(found.skipped.iter().map(|gap| format!("; {gap}"))));
    problems.truncate(MOST_PROBLEMS_LISTED);
    if found.has_side_files() {
        problems.push(
            "; the files that tracediff writes beside a journal (.tdj) are read only with it"
                .into(),
        );
    }
    let runs = runs::assemble(found, options.rank_pattern.as_deref())?;
    if runs.is_empty() {
        Err(Error::NoTraces(looked_in.into(), problems.concat()))
    } else {
        Ok(runs)
    }
}

/// Takes the newest run, or the one that is named.
pub fn pick(
    mut runs: Vec<Run>,
    wanted: Option<&str>,
    options: &Options,
) -> Result<Analysis, Error> {
    let ids: Vec<String> = runs.iter().rev().map(|run| run.id.clone()).collect();
    let index = runs
        .iter()
        .rposition(|run| wanted.is_none_or(|wanted| run.id == wanted));
    let index = index.ok_or_else(|| {
        Error::NoSuchRun(wanted.unwrap_or("").into(), listed(&ids, MOST_RUNS_LISTED))
    })?;
    let other_runs = if wanted.is_none() { &ids[1..] } else { &[] };
    Analysis::among(runs.swap_remove(index), other_runs, options)
}

impl Analysis {
    /// Reports on the start that the options choose.
    pub fn of(run: Run, options: &Options) -> Result<Self, Error> {
        Self::among(run, &[], options)
    }

    fn among(run: Run, other_runs: &[String], options: &Options) -> Result<Self, Error> {
        let (starts, processes) = (run.jobs.len(), count_processes(&run));
        let candidates = candidates(&run.jobs, options.attempt);
        let (mut attempts, mut chosen) = (Vec::new(), None::<(Report, AlignedJob)>);
        for (start, mut job) in run.jobs.into_iter().enumerate() {
            let facts = RunFacts {
                id: run.id.clone(),
                start,
                starts,
                other_runs: other_runs.to_vec(),
            };
            keep_what_concerns_this_start(&mut job, &facts, processes);
            let job = AlignedJob::new(job, facts, options.expect_ranks.filter(|_| start == 0));
            let report = diagnose(&job);
            let alarm = report
                .findings
                .iter()
                .find(|finding| finding.severity != Severity::Note);
            attempts.push(report::Attempt {
                number: start,
                status: report.status,
                summary: alarm.map(|finding| finding.summary.clone()),
                is_reported: false,
            });
            let is_worse = |(earlier, _): &(Report, _)| {
                gravity(earlier).is_none() || gravity(earlier) < gravity(&report)
            };
            if candidates.contains(&start) && chosen.as_ref().is_none_or(is_worse) {
                chosen = Some((report, job));
            }
        }
        let (report, job) = chosen.ok_or(Error::NoSuchAttempt(starts - 1))?;
        attempts[job.run.start].is_reported = true;
        Ok(Self {
            report: Report { attempts, ..report },
            job,
            files: run.files,
        })
    }

    /// Whether the run has a file that is this path, or lies in it.
    pub fn draws_on(&self, path: &str) -> bool {
        let path = if path == STANDARD_INPUT {
            "stdin"
        } else {
            path
        };
        self.files
            .iter()
            .any(|file| Path::new(file).starts_with(path))
    }

    /// What is wrong with the file at this very path.
    pub fn problems_of(&self, path: &str) -> Vec<String> {
        let gaps = self
            .job
            .gaps
            .iter()
            .filter(|gap| Path::new(&gap.file) == Path::new(path));
        gaps.map(|gap| gap.problem.to_string()).collect()
    }

    /// The report, with what the rules find against a baseline put first.
    pub fn report_against(&self, baseline: &Self) -> Result<Report, Error> {
        self.check_comparable(baseline)?;
        let found = against_baseline(&self.job, &baseline.job);
        let has_error = found
            .iter()
            .any(|finding| finding.severity == Severity::Error);
        Ok(Report {
            status: if has_error {
                Status::Faulty
            } else {
                self.report.status
            },
            findings: [found, self.report.findings.clone()].concat(),
            ..self.report.clone()
        })
    }

    pub(crate) fn check_comparable(&self, baseline: &Self) -> Result<(), Error> {
        if let Some(empty) = [baseline, self]
            .iter()
            .find(|analysis| analysis.job.traces.is_empty())
        {
            return Err(Error::NothingToCompare(empty.report.run_id.clone()));
        }
        match (baseline.job.world_size, self.job.world_size) {
            (before, after) if before == after => {}
            (Some(before), Some(after)) => return Err(Error::OtherWorldSize(before, after)),
            _ => return Err(Error::UnknownWorldSize),
        }
        // In a run that went well, what a record lacks would pass for a change, or hide one.
        for own in [baseline, self]
            .into_iter()
            .filter(|own| own.report.status == Status::Ok)
        {
            let is_whole = |rank| {
                own.job
                    .trace_of(rank)
                    .is_some_and(|id| !own.job.trace(id).limits.cut)
            };
            let mut ranks = baseline.job.trace_ids().map(|id| baseline.job.rank(id));
            if let Some(rank) = ranks.find(|&rank| !is_whole(rank)) {
                return Err(Error::IncompleteRun(own.report.run_id.clone(), rank));
            }
        }
        Ok(())
    }

    /// How much the verdict rests on.
    pub fn scope(&self) -> Scope {
        Scope::of(&self.job)
    }

    /// A file of the user's as it was recorded, or nothing.
    pub fn source_lines(&self, file: &str) -> Vec<&str> {
        self.job
            .source_text(file)
            .filter(|text| !text.is_empty())
            .map_or(Vec::new(), |text| source_lines(text).collect())
    }
}

/// The starts among which the first that went worst is reported.
fn candidates(jobs: &[Job], attempt: Attempt) -> Vec<usize> {
    let last = jobs.len() - 1;
    let is_live = |launch: &Launch| launch.job_status.is_none() || launch.current_stall().is_some();
    // One torchrun starts its ranks again only to restart them, whatever it counts.
    let was_restarted = |start: usize| {
        let by_torchrun = jobs[start]
            .launches
            .iter()
            .any(|launch| launch.request.launcher == "torchrun");
        start < last && (by_torchrun || jobs[start + 1].attempt > jobs[start].attempt)
    };
    match attempt {
        Attempt::Number(number) => vec![number],
        Attempt::Last => vec![last],
        Attempt::Current if jobs[last].launches.iter().any(is_live) => vec![last],
        Attempt::Current => (0..=last).filter(|&start| !was_restarted(start)).collect(),
        Attempt::FirstFailed => (0..=last).collect(),
    }
}

/// Greater for a worse verdict, and `None` for one with nothing amiss.
fn gravity(report: &Report) -> Option<(bool, bool, bool)> {
    let has_warning = report
        .findings
        .iter()
        .any(|finding| finding.severity == Severity::Warning);
    let status = report.status;
    (has_warning || status != Status::Ok).then_some((
        status == Status::Faulty,
        status == Status::Inconclusive,
        has_warning,
    ))
}

fn count_processes(run: &Run) -> u32 {
    let identities = run
        .jobs
        .iter()
        .flat_map(|job| &job.traces)
        .map(|trace| &trace.identity);
    identities
        .map(|process| (&process.host, process.pid))
        .collect::<BTreeSet<_>>()
        .len() as u32
}

/// One `tracediff run` may have seen several starts.
fn keep_what_concerns_this_start(job: &mut Job, run: &RunFacts, processes: u32) {
    for launch in &mut job.launches {
        // What the launcher saw at its end concerns only the job that was running then.
        if run.start + 1 < run.starts {
            launch.stalls.retain(|stall| stall.ended_at.is_some());
            (launch.killed_at, launch.interrupted_at, launch.job_status) = (None, None, Some(1));
        }
        // Processes that did start may form smaller worlds, and only the first is what was
        // expected.
        let Launch { request, .. } = launch;
        request
            .processes
            .take_if(|asked| Some(asked.count) > job.world_size && asked.count <= processes);
        request.expect_ranks.take_if(|_| run.start > 0);
    }
}

/// Runs `work` with a pool of its own, by default a thread a core. A global pool would not survive
/// a fork.
pub fn with_threads<T: Send>(
    threads: Option<usize>,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Error> {
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads.unwrap_or(0))
        .build()?
        .install(work)
}
