//! Runs the rules, and keeps what they must not see: the findings so far, and the ranks that those
//! account for.

use index_vec::index_vec;

use super::summary;
use crate::diagnose::symptoms::{AccountedFor, Symptom};
use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::{AlignedJob, timeouts};
use crate::model::{Rank, RankNaming, TraceId, sorted};
use crate::report::{Finding, Host, Place, Report, Severity, Status};
use crate::wording::phrases::named;
use crate::wording::{Page, control_flow, lines, logs, mesh, sides};

const MOST_LATER_FAILURES: usize = 2;
const MOST_PLACES: usize = 64;

/// When a step of the table counts.
#[derive(Clone, Copy)]
pub enum When {
    Always,
    /// Only while no finding is an error. What it looks for can be the result of one.
    NoErrorYet,
    /// Only while the verdict is still "ok".
    StillOk,
    /// Always, but after an error its findings are only notes.
    AsNoteAfterError,
    /// Unless an earlier finding has the same suspects as the ranks without a trace.
    MissingRanksNotNamedYet,
}

/// A rule for symptoms, as the table holds it.
pub type SymptomRule = (&'static Page, fn(&AlignedJob, &Symptom) -> Option<Draft>);

pub struct Diagnosis<'a> {
    job: &'a AlignedJob,
    accounted_for: AccountedFor,
    findings: Vec<Finding>,
    hosts_to_drain: Vec<String>,
    status: Status,
}

impl<'a> Diagnosis<'a> {
    pub fn new(job: &'a AlignedJob) -> Self {
        Self {
            job,
            accounted_for: index_vec![false; job.traces.len()],
            findings: Vec::new(),
            hosts_to_drain: Vec::new(),
            status: Status::Ok,
        }
    }

    /// Runs a rule for the whole job.
    pub fn run<F: IntoIterator<Item: Describe>>(
        &mut self,
        when: When,
        page: &'static Page,
        check: fn(&'a AlignedJob) -> F,
    ) {
        if self.allows(when) {
            for found in check(self.job) {
                self.add(when, page, found.describe(self.job));
            }
        }
    }

    /// Looks for one kind of symptom, and makes a finding of each.
    pub fn look_for<F: IntoIterator<Item = Symptom<'a>>>(
        &mut self,
        when: When,
        find: fn(&'a AlignedJob, &AccountedFor) -> F,
        rules: &[SymptomRule],
    ) {
        if self.allows(when) {
            for symptom in find(self.job, &self.accounted_for) {
                self.add_symptom(symptom, rules);
            }
        }
    }

    fn allows(&self, when: When) -> bool {
        match when {
            When::Always | When::AsNoteAfterError => true,
            When::NoErrorYet => self.status != Status::Faulty,
            When::StillOk => self.status == Status::Ok,
            When::MissingRanksNotNamedYet => {
                let missing = self.job.ranks_without_trace();
                self.findings
                    .iter()
                    .all(|finding| finding.suspect_ranks != missing)
            }
        }
    }

    /// The first of `rules` that has something to say about a symptom makes its finding.
    fn add_symptom(&mut self, symptom: Symptom, rules: &[SymptomRule]) {
        let found = rules
            .iter()
            .find_map(|&(page, rule)| Some((page, rule(self.job, &symptom)?)));
        let (page, draft) = found.expect("the table has a rule for every symptom");
        let mut draft = draft.with_deviations(self.job, &symptom.deviations());
        let later = sides::by_ending(self.job, &symptom.later_failures)
            .into_iter()
            .take(MOST_LATER_FAILURES);
        draft
            .details
            .extend(later.map(|side| format!("afterwards {} {}", named(&side.ranks), side.text)));
        self.add(
            When::Always,
            page,
            Draft {
                accounts_for: symptom.traces,
                ..draft
            },
        );
        for trace in symptom.bystanders {
            self.accounted_for[trace] = true;
        }
    }

    fn add(&mut self, when: When, page: &'static Page, mut draft: Draft) {
        if matches!(when, When::AsNoteAfterError) && self.status == Status::Faulty {
            draft.severity = Severity::Note;
            // The error may have made innocent ranks the odd ones.
            draft.suspects.append(&mut draft.culprits);
        }
        if draft.severity == Severity::Error {
            self.status = Status::Faulty;
        } else if draft.is_undecided && self.status == Status::Ok {
            self.status = Status::Inconclusive;
        }
        if draft.severity == Severity::Error {
            qualify(self.job, &mut draft);
        }
        if self.findings.is_empty() {
            draft.details.extend(logs::what_follows(&self.job.facts));
        }
        self.hosts_to_drain.extend(
            draft
                .hosts_to_drain
                .drain(..)
                .filter(|host| !host.is_empty()),
        );
        let mut blocked = self.account_for(&draft.accounts_for);
        blocked.retain(|rank| draft.culprits.binary_search(rank).is_err());
        self.findings.push(finding(self.job, page, draft, blocked));
    }

    /// Accounts for some ranks and for all that wait for them. Returns those of both that wait.
    fn account_for(&mut self, traces: &[TraceId]) -> Vec<Rank> {
        let blocked = if traces.is_empty() {
            Vec::new()
        } else {
            self.job.waits.blocked_by(traces)
        };
        for &trace in traces.iter().chain(&blocked) {
            self.accounted_for[trace] = true;
        }
        self.job.ranks(
            blocked.iter().chain(
                traces
                    .iter()
                    .filter(|&&trace| self.job.waits.is_waiting(trace)),
            ),
        )
    }

    pub fn into_report(mut self) -> Report {
        self.findings.sort_by_key(|finding| finding.severity);
        Report {
            hosts_to_drain: sorted(self.hosts_to_drain),
            ..summary::report(self.job, self.status, self.findings)
        }
    }
}

/// Says where the numbers of the ranks, their silence or their ends mean less than they seem to.
fn qualify(job: &AlignedJob, draft: &mut Draft) {
    let named = draft.culprits.len() + draft.suspects.len();
    let names_ranks = named > 0
        && (job.facts.naming != RankNaming::Global || job.world_size != Some(named as u32));
    if job.facts.naming == RankNaming::ByPid {
        draft.suspects.append(&mut draft.culprits);
    }
    draft.details.extend(
        logs::caveats(&job.facts)
            .filter(|_| names_ranks)
            .map(String::from),
    );
    draft.details.extend(timeouts::first(job).map(|(trace, timeout)| {
        format!(
            "a call of rank {} reached its timeout of {} s. This report is of that moment, since torch then \
                aborts the call and the rank may run on with a wrong result",
            job.rank(trace),
            timeout.seconds
        )
    }));
}

pub fn finding(
    job: &AlignedJob,
    page: &'static Page,
    draft: Draft,
    blocked_ranks: Vec<Rank>,
) -> Finding {
    debug_assert!(
        page.remedies.contains(draft.remedy) || control_flow::REMEDIES.contains(draft.remedy),
        "the page of {} lacks its help",
        page.kind
    );
    Finding {
        kind: page.kind,
        severity: draft.severity,
        help: draft.help(),
        hosts: hosts(job, &[&draft.culprits[..], &draft.suspects].concat()),
        places: places(
            job,
            if draft.culprits.is_empty() {
                &draft.suspects
            } else {
                &draft.culprits
            },
        ),
        summary: draft.summary,
        culprit_ranks: draft.culprits,
        suspect_ranks: draft.suspects,
        blocked_ranks,
        collective: draft.collective,
        causes: causes::likeliest(&draft.causes)
            .iter()
            .map(|cause| lines::cause(job, cause))
            .collect(),
        chain: causes::chain(&draft.causes)
            .filter(|_| draft.is_chain_shown)
            .map(|link| lines::link(job, link))
            .collect(),
        step: draft.step,
        sides: draft.sides,
        details: draft.details,
        backward: draft.backward,
    }
}

fn places(job: &AlignedJob, ranks: &[Rank]) -> Vec<Place> {
    let place = |&rank: &Rank| {
        Some(Place {
            rank,
            text: mesh::place(job, job.trace_of(rank)?)?,
        })
    };
    ranks.iter().take(MOST_PLACES).filter_map(place).collect()
}

fn hosts(job: &AlignedJob, ranks: &[Rank]) -> Vec<Host> {
    let host = |&rank: &Rank| {
        let identity = &job.trace(job.trace_of(rank)?).identity;
        (!identity.host.is_empty()).then(|| Host {
            rank,
            host: identity.host.clone(),
            pid: Some(identity.pid).filter(|&pid| pid != 0),
        })
    };
    ranks.iter().filter_map(host).collect()
}
