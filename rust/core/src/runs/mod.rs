//! Sorts traces into runs by what they hold, so that two runs are never mixed.

mod cluster;
mod merge;
mod nodes;
mod sources;
mod windows;

use std::collections::BTreeSet;

use crate::Error;
use crate::model::{
    Ending, FileProblem, Gap, Job, JobFacts, Launch, SIGTERM, Source, Trace, Witness,
};
use crate::read::{self, ReadResult};
use cluster::Cluster;

/// A job and its elastic restarts, or the jobs that one `tracediff run` started in turn.
#[derive(Debug)]
pub struct Run {
    pub(crate) id: String,
    /// In the order in which they started.
    pub(crate) jobs: Vec<Job>,
    pub(crate) files: Vec<String>,
    started: i64,
}

impl Run {
    /// The largest world size among its jobs.
    pub fn world_size(&self) -> Option<u32> {
        self.jobs.iter().filter_map(|job| job.world_size).max()
    }
}

/// `traces` are of one start of one job.
fn new_job(mut traces: Vec<Trace>, launches: Vec<Launch>, mut facts: JobFacts) -> Job {
    let watches = traces
        .iter()
        .filter(|trace| trace.log.is_none())
        .filter_map(|trace| trace.watch.as_ref());
    facts.naming = watches
        .map(|watch| watch.naming)
        .fold(facts.naming, Ord::max);
    traces.sort_by_key(|trace| trace.rank);
    let stated = traces.iter().filter_map(|trace| trace.world_size).max();
    let members = traces
        .iter()
        .flat_map(|trace| &trace.groups)
        .filter_map(|group| group.members.highest());
    let highest = members
        .chain(traces.iter().filter_map(|trace| trace.rank))
        .max();
    let alone = traces
        .first()
        .is_some_and(|trace| trace.source == Source::Journal)
        .then_some(1);
    for (launch, host) in launches.iter().flat_map(|launch| &launch.lost_nodes) {
        let mut own = traces
            .iter()
            .filter(|trace| trace.identity.launch == *launch);
        // If its ranks lived to record their end, only its `tracediff run` died.
        if own.all(|trace| trace.ending.is_none()) {
            facts.lost_hosts.push(host.clone());
            facts.lost_launches.push(launch.clone());
        }
    }
    for trace in &mut traces {
        discount_ordered_ending(trace, &launches);
        note_lag(trace, &launches);
    }
    let mut job = Job {
        world_size: stated.max(highest.map(|rank| rank + 1)).or(alone),
        attempt: traces
            .iter()
            .map(|trace| trace.identity.attempt)
            .max()
            .unwrap_or(0),
        gaps: traces.iter().flat_map(|trace| trace.gaps.clone()).collect(),
        traces: traces.into(),
        launches,
        facts,
    };
    if job.source() == Some(Source::Profiler) {
        windows::line_up(&mut job);
    }
    job
}

fn note_lag(trace: &mut Trace, launches: &[Launch]) {
    let own = launches
        .iter()
        .filter(|launch| launch.id == trace.identity.launch);
    let mut stalls = own.filter_map(Launch::current_stall);
    if stalls.any(|stall| stall.lagging_pids.contains(&trace.identity.pid)) {
        trace.missed_by = Some(Witness::Ncclras);
    }
}

/// Once a launcher has begun to stop the job, how a rank ends says nothing about it.
fn discount_ordered_ending(trace: &mut Trace, launches: &[Launch]) {
    let launch = launches
        .iter()
        .find(|launch| launch.id == trace.identity.launch);
    let stopped_at = launch.and_then(|launch| {
        launch
            .killed_at
            .into_iter()
            .chain(launch.interrupted_at)
            .min()
    });
    let ended_at = trace.log.as_ref().and_then(|log| log.ended_at);
    if stopped_at
        .is_some_and(|stopped| ended_at.map_or(trace.ending.is_some(), |ended| ended >= stopped))
    {
        trace
            .ending
            .take_if(|ending| !matches!(ending, Ending::Crashed { .. } | Ending::Signalled { .. }));
        trace
            .ending
            .get_or_insert(Ending::Signalled { signal: SIGTERM });
    }
}

fn started(job: &Job) -> i64 {
    job.traces
        .iter()
        .filter_map(|trace| trace.span)
        .map(|(start, _)| start)
        .min()
        .unwrap_or(0)
}

/// The runs that some files hold, oldest first.
pub fn assemble(mut found: ReadResult, rank_pattern: Option<&str>) -> Result<Vec<Run>, Error> {
    found
        .traces
        .sort_by(|a, b| (a.file(), a.rank).cmp(&(b.file(), b.rank)));
    let rank_pattern = rank_pattern.map(read::user_pattern).transpose()?;
    read::assign_ranks(&mut found.traces, rank_pattern.as_ref())?;
    let texts: Vec<String> = found.logs.iter().map(|log| log.file.clone()).collect();
    let logs = read::into_jobs(std::mem::take(&mut found.logs), rank_pattern.as_ref());
    let mut logs: Vec<Cluster> = logs.into_iter().map(Cluster::of_logs).collect();
    found.skipped.extend(texts.into_iter().map(|file| Gap {
        file,
        problem: FileProblem::NoTrace,
    }));
    let (mut launchers, mut traces): (Vec<Trace>, Vec<Trace>) =
        found.traces.drain(..).partition(|t| t.launch.is_some());
    launchers.sort_by(|a, b| a.identity.launch.cmp(&b.identity.launch));
    launchers.dedup_by(|a, b| a.identity.launch == b.identity.launch);
    nodes::tie_together(&mut launchers, &mut traces);
    nodes::drop_wrappers(&mut traces);
    logs.retain(|log| launchers.is_empty() || sources::shows_a_failure(log));
    let clusters = sources::join(cluster::cluster(merge::within_processes(traces)), logs);

    let mut runs: Vec<(BTreeSet<String>, Run)> = Vec::new();
    for Cluster {
        traces,
        facts,
        span,
        ..
    } in clusters
    {
        let ids: BTreeSet<String> = traces
            .iter()
            .map(|trace| nodes::run_key(trace).clone())
            .filter(|id| !id.is_empty())
            .collect();
        let own = launchers
            .iter()
            .filter(|launcher| ids.contains(nodes::run_key(launcher)));
        let job = new_job(
            traces,
            own.filter_map(|launcher| launcher.launch.as_deref().cloned())
                .collect(),
            facts,
        );
        let restarted = |(known, run): &&mut (BTreeSet<String>, Run)| {
            !known.is_disjoint(&ids)
                || (ids.is_empty() && run.jobs.last().is_some_and(|last| restarts(&job, last)))
        };
        match runs.iter_mut().rev().find(restarted) {
            Some((known, run)) => {
                known.extend(ids);
                run.jobs.push(job);
            }
            None => runs.push((
                ids,
                Run {
                    id: run_id(&job.traces.raw, &job.facts.files),
                    started: span.map_or(0, |(start, _)| start),
                    jobs: vec![job],
                    files: Vec::new(),
                },
            )),
        }
    }
    for launcher in &launchers {
        if !runs
            .iter()
            .any(|(ids, _)| ids.contains(nodes::run_key(launcher)))
        {
            let keys = BTreeSet::from([nodes::run_key(launcher).clone()]);
            runs.push((keys, without_ranks(launcher)));
        }
    }
    let mut runs: Vec<Run> = runs
        .into_iter()
        .map(|(keys, run)| with_launchers(run, &keys, &launchers))
        .collect();
    for run in &mut runs {
        // The script that starts the ranks may have used torch itself.
        if run
            .jobs
            .iter()
            .any(|job| job.traces.iter().any(|trace| trace.rank.is_some()))
        {
            run.jobs
                .retain(|job| job.traces.iter().any(|trace| trace.rank.is_some()));
        }
        run.jobs.sort_by_key(started);
    }
    runs.sort_by(|a, b| (a.started, &a.id).cmp(&(b.started, &b.id)));
    number_namesakes(&mut runs);
    assign_gaps(&mut runs, found);
    Ok(runs)
}

fn without_ranks(launcher: &Trace) -> Run {
    let asked = launcher.launch.as_deref().cloned().into_iter().collect();
    Run {
        id: run_id(std::slice::from_ref(launcher), &[]),
        jobs: vec![new_job(Vec::new(), asked, JobFacts::default())],
        files: Vec::new(),
        started: launcher.span.map_or(0, |(start, _)| start),
    }
}

fn with_launchers(mut run: Run, keys: &BTreeSet<String>, launchers: &[Trace]) -> Run {
    let own = launchers
        .iter()
        .filter(|launcher| keys.contains(nodes::run_key(launcher)));
    let traces = run.jobs.iter().flat_map(|job| &job.traces).chain(own);
    let logs = run.jobs.iter().flat_map(|job| &job.facts.files);
    run.files = traces
        .flat_map(|trace| &trace.files)
        .chain(logs)
        .cloned()
        .collect();
    run
}

/// For jobs recorded without a launcher, where only torchrun's count ties the attempts together.
fn restarts(job: &Job, earlier: &Job) -> bool {
    let folder = |job: &Job| {
        job.traces
            .first()
            .map(|trace| read::folder(trace.file()).to_owned())
    };
    job.attempt == earlier.attempt + 1
        && earlier.launches.is_empty()
        && folder(job) == folder(earlier)
}

fn run_id(traces: &[Trace], logs: &[String]) -> String {
    let ids = |id: fn(&Trace) -> &String| {
        traces
            .iter()
            .map(id)
            .filter(|id| !id.is_empty())
            .min()
            .cloned()
    };
    ids(|trace| &trace.identity.run_id)
        .or_else(|| ids(|trace| &trace.identity.launch))
        .unwrap_or_else(|| {
            let files = traces
                .iter()
                .map(Trace::file)
                .chain(logs.iter().map(String::as_str));
            let first = files.clone().next().unwrap_or("");
            let shared = files
                .map(|file| cluster::shared_prefix(first, file))
                .min()
                .unwrap_or(0);
            let prefix = String::from_utf8_lossy(&first.as_bytes()[..shared]);
            let folder = if shared == first.len() {
                first
            } else {
                read::folder(&prefix)
            };
            folder
                .rsplit(['/', '\\'])
                .find(|name| !matches!(*name, "" | "."))
                .unwrap_or("run")
                .to_owned()
        })
}

fn number_namesakes(runs: &mut [Run]) {
    let mut seen = std::collections::BTreeMap::new();
    for run in runs {
        let count = seen
            .entry(run.id.clone())
            .and_modify(|count| *count += 1)
            .or_insert(1);
        if *count > 1 {
            run.id = format!("{}~{count}", run.id);
        }
    }
}

/// A file that gave nothing is a gap in the run that it lies nearest to.
fn assign_gaps(runs: &mut [Run], found: ReadResult) {
    let files = |run: &Run| -> Vec<String> {
        run.jobs
            .iter()
            .flat_map(|job| &job.traces)
            .map(|trace| trace.file().to_owned())
            .collect()
    };
    let files: Vec<Vec<String>> = runs.iter().map(files).collect();
    let structured = runs
        .iter()
        .flat_map(|run| &run.jobs)
        .flat_map(|job| &job.traces)
        .filter(|t| t.source != Source::Log);
    let patterns: BTreeSet<String> = structured
        .map(|trace| read::pattern(trace.file()))
        .collect();
    let lookalikes = found
        .skipped
        .into_iter()
        .filter(|gap| patterns.contains(&read::pattern(&gap.file)));
    for gap in crate::model::sorted(found.problems.into_iter().chain(lookalikes)) {
        let nearness = |run: &usize| {
            files[*run]
                .iter()
                .map(|file| cluster::shared_prefix(file, &gap.file))
                .max()
        };
        let nearest = if runs.len() == 1 {
            Some(0)
        } else {
            (0..runs.len()).max_by_key(nearness)
        };
        if let Some(run) = nearest {
            for job in &mut runs[run].jobs {
                job.gaps.push(gap.clone());
            }
        }
    }
}
