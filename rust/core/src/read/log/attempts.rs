//! Sorts facts into starts of the job: one file can tell of several, and several files of one.

use std::mem::{discriminant, take};

use regex::Regex;
use rustc_hash::FxHashMap;

use super::Log;
use super::clock::seconds_apart;
use super::fact::{Exit, Fact, Reach, Traceback, What, Who, job_succeeded};
use crate::model::{Rank, is_communication_error};
use crate::read::names;
use crate::thresholds::{LINES_OF_CLEARING_UP, LOGGED_END_SECONDS, LOGS_APART_SECONDS};

/// Only the latest attempts are tried for a file, which keeps this linear.
const MOST_ATTEMPTS_TRIED: usize = 16;
/// Of a file with more attempts, the last are kept.
const MOST_ATTEMPTS: usize = 256;

#[derive(Default)]
pub struct Attempt {
    pub files: Vec<String>,
    pub facts: Vec<Fact>,
    pub restarts: u32,
    pub span: Option<(i64, i64)>,
    ends: Ends,
    succeeded: bool,
    failed: bool,
}

/// A way of ending that a process has only once.
#[derive(PartialEq, Eq, Hash)]
struct End {
    rank: Option<Rank>,
    local_rank: Option<u32>,
    kind: std::mem::Discriminant<What>,
}

/// For each end, the first fact that tells of it.
type Ends = FxHashMap<End, usize>;

fn end(fact: &Fact) -> Option<End> {
    let is_end = match &fact.what {
        What::Raised(traceback) => traceback.reach == Reach::Uncaught,
        What::TimedOut | What::Exited(_) | What::SignalledDump => true,
        _ => false,
    };
    let rank = fact.who.likely_rank();
    let local_rank = fact.who.local_rank.filter(|_| rank.is_none());
    (is_end && rank.or(local_rank).is_some()).then_some(End {
        rank,
        local_rank,
        kind: discriminant(&fact.what),
    })
}

/// Whether two facts about the same end of one rank are of different processes.
fn contradict(a: &Fact, b: &Fact) -> bool {
    let apart = a.time.zip(b.time).map_or(0, |(a, b)| seconds_apart(a, b));
    // Each node has a process with a given local rank.
    let other_pid = a.who.rank.is_some() && a.who.pid.zip(b.who.pid).is_some_and(|(a, b)| a != b);
    let other_error = match (&a.what, &b.what) {
        (What::Raised(a), What::Raised(b)) => {
            // The script may have been edited between two runs.
            let start = |own: &Traceback| {
                own.stack
                    .last()
                    .map(|frame| (frame.file.clone(), frame.function.clone()))
            };
            a.name != b.name && start(a) == start(b)
        }
        _ => false,
    };
    other_pid || other_error || (a.who.likely_rank().is_some() && apart > LOGGED_END_SECONDS)
}

fn is_by_launcher(fact: &Fact) -> bool {
    matches!(
        fact.what,
        What::Exited(_) | What::ToldToStop | What::Cancelled(_) | What::Succeeded
    )
}

/// Where a new attempt begins, given that the last of `facts` is of another than the first. That is
/// after the launcher's last words on the old one, or else at the longest pause.
fn boundary(facts: &[Fact]) -> usize {
    let earlier = facts.iter().enumerate().rev();
    let mut before_its_end = earlier.skip_while(|(_, fact)| is_by_launcher(fact));
    let pause = |&index: &usize| {
        facts[index]
            .time
            .zip(facts[index - 1].time)
            .map(|(a, b)| a - b)
    };
    before_its_end
        .find(|(_, fact)| is_by_launcher(fact))
        .map(|(index, _)| index + 1)
        .or_else(|| (1..facts.len()).max_by_key(pause))
        .unwrap_or(1)
}

/// A rank that a launcher has declared dead, after another error, prints no more. `earlier` are the
/// facts of its attempt, which begin at `start`.
fn raises_after_its_exit(fact: &Fact, earlier: &[Fact], ends: &Ends, start: usize) -> bool {
    let (What::Raised(own), Some(end)) = (&fact.what, end(fact)) else {
        return false;
    };
    let kind = discriminant(&What::Exited(Exit::Vanished));
    let is_other =
        |fact: &Fact| matches!(&fact.what, What::Raised(other) if other.name != own.name);
    let exit = ends
        .get(&End { kind, ..end })
        .filter(|_| fact.who.rank.is_some());
    exit.and_then(|exit| earlier.get(..exit.checked_sub(start)?))
        .is_some_and(|before| before.iter().any(is_other))
}

/// An error ends a process once. `facts` reach from a rank's first such error to another, which
/// counts unless a launcher only quotes it.
fn ends_it_again(facts: &[Fact]) -> bool {
    let [first, between @ .., before, last] = facts else {
        return false;
    };
    let (What::Raised(a), What::Raised(b)) = (&first.what, &last.what) else {
        return false;
    };
    let is_exit = |fact: &Fact| matches!(fact.what, What::Exited(_));
    let is_quoted = last.who.rank.is_none()
        || (is_exit(before) && before.who.rank == last.who.rank && last.who.pid.is_some());
    !is_quoted
        && a.message.lines().next() != b.message.lines().next()
        && !is_communication_error(&b.name, &b.message)
        && between.iter().chain([before]).any(is_exit)
}

/// A job does not train on for long once an error has ended a rank. Its peers can only time out.
fn follows_more_training(fact: &Fact, fatal: &Traceback) -> bool {
    let What::Raised(own) = &fact.what else {
        return false;
    };
    let between = fatal.lines_after.since(own.lines_after);
    own.reach != Reach::Handled
        && own.name != fatal.name
        && !is_communication_error(&own.name, &own.message)
        && between.progress > 0
        && between.progress + between.others > LINES_OF_CLEARING_UP
}

/// Where each attempt of one file begins, and how many restarts led to it.
fn starts(facts: &[Fact]) -> Vec<(usize, u32)> {
    let (mut starts, mut ends) = (vec![(0, 0)], Ends::default());
    let (mut has_ended, mut fatal) = (false, None);
    for (index, fact) in facts.iter().enumerate() {
        let (start, restarts) = starts[starts.len() - 1];
        let first = end(fact).map(|end| *ends.entry(end).or_insert(index));
        let next = match first {
            _ if fatal.is_some_and(|fatal| follows_more_training(fact, fatal)) => Some((index, 0)),
            _ if raises_after_its_exit(fact, &facts[start..index], &ends, start)
                || first.is_some_and(|first| {
                    first >= start && ends_it_again(&facts[first..=index])
                }) =>
            {
                let after_launcher = facts[..index].iter().rposition(is_by_launcher);
                after_launcher.map(|last| (last + 1, 0))
            }
            _ if fact.what == What::Restarted && has_ended => Some((index + 1, restarts + 1)),
            _ if fact.what == What::LauncherRan && has_ended => Some((index, 0)),
            Some(first) if first >= start && contradict(&facts[first], fact) => {
                Some((first + boundary(&facts[first..=index]), 0))
            }
            _ => None,
        };
        has_ended |= is_by_launcher(fact);
        if let Some(next) = next {
            starts.push(next);
            let own = (next.0..=index).rev();
            ends = own
                .filter_map(|index| Some((end(&facts[index])?, index)))
                .collect();
            (has_ended, fatal) = (false, None);
        }
        if let What::Raised(own) = &fact.what
            && own.reach == Reach::Uncaught
        {
            fatal = Some(own);
        }
    }
    starts
}

fn split(Log { file, mut facts }: Log) -> Vec<Attempt> {
    let mut attempts = Vec::new();
    for (start, restarts) in starts(&facts).into_iter().rev().take(MOST_ATTEMPTS) {
        let mut attempt = Attempt {
            restarts,
            ..Attempt::default()
        };
        // Most files tell of one attempt, whose facts then need no copy.
        let own = if start == 0 {
            take(&mut facts)
        } else {
            facts.split_off(start)
        };
        attempt.take_in(vec![file.clone()], own);
        attempts.push(attempt);
    }
    attempts.reverse();
    attempts
}

impl Attempt {
    fn take_in(&mut self, files: Vec<String>, mut facts: Vec<Fact>) {
        self.succeeded |= job_succeeded(&facts);
        for (index, fact) in facts.iter_mut().enumerate() {
            fact.file += self.files.len();
            self.failed |= fact.what.is_failure();
            if let Some(end) = end(fact) {
                self.ends.entry(end).or_insert(self.facts.len() + index);
            }
            if let Some(time) = fact.time {
                let (first, last) = self.span.unwrap_or((time, time));
                self.span = Some((first.min(time), last.max(time)));
            }
        }
        if self.facts.is_empty() {
            self.facts = facts;
        } else {
            self.facts.extend(facts);
        }
        self.files.extend(files);
    }

    fn accepts(&self, other: &Self) -> bool {
        let apart = self.span.zip(other.span);
        let apart = apart.map_or(0, |(a, b)| {
            let overlap = a.0.max(b.0) <= a.1.min(b.1);
            if overlap {
                0
            } else {
                seconds_apart(a.1, b.0).min(seconds_apart(a.0, b.1))
            }
        });
        let is_contradicted = |(end, &theirs): (&End, &usize)| {
            let ours = self.ends.get(end);
            ours.is_some_and(|&ours| contradict(&self.facts[ours], &other.facts[theirs]))
        };
        let ended_otherwise = (self.succeeded && other.failed) || (self.failed && other.succeeded);
        apart <= LOGS_APART_SECONDS && !ended_otherwise && !other.ends.iter().any(is_contradicted)
    }
}

/// A file of one process may have its rank only in its name.
fn name_speaker(log: &mut Log, rank_pattern: Option<&Regex>) {
    let Some(rank) = names::of_log(&log.file, rank_pattern) else {
        return;
    };
    let is_own = |fact: &Fact| {
        let Who {
            rank,
            local_rank,
            task,
            ..
        } = fact.who;
        let is_named = rank.or(task).is_some() || (local_rank.is_some() && is_by_launcher(fact));
        !is_named && !is_by_launcher(fact) && fact.what != What::SignalledDump
    };
    // A launcher's file is named after the rank of its node.
    if !log.facts.iter().any(|fact| {
        matches!(
            fact.what,
            What::ToldToStop | What::Exited(_) | What::LauncherRan
        )
    }) {
        for fact in log.facts.iter_mut().filter(|fact| is_own(fact)) {
            fact.who.rank = Some(rank);
        }
    }
}

pub fn sort(mut logs: Vec<Log>, rank_pattern: Option<&Regex>) -> Vec<Attempt> {
    logs.sort_by(|a, b| a.file.cmp(&b.file));
    let mut attempts: Vec<Attempt> = Vec::new();
    for mut log in logs {
        name_speaker(&mut log, rank_pattern);
        // Files that several runs were appended to agree on the last run.
        let mut place = attempts.len();
        for new in split(log).into_iter().rev() {
            let is_of_other_file = |known: &&mut Attempt| !known.files.contains(&new.files[0]);
            let latest = attempts
                .iter_mut()
                .rev()
                .take(MOST_ATTEMPTS + MOST_ATTEMPTS_TRIED)
                .filter(is_of_other_file)
                .take(MOST_ATTEMPTS_TRIED);
            let apart = |known: &&mut Attempt| {
                let starts = known.span.zip(new.span);
                (
                    starts.map(|(a, b)| a.1.abs_diff(b.1)),
                    known.restarts != new.restarts,
                )
            };
            match latest.filter(|known| known.accepts(&new)).min_by_key(apart) {
                Some(known) => {
                    known.take_in(new.files, new.facts);
                    place = 0;
                }
                None => attempts.insert(place, new),
            }
        }
    }
    attempts
}
