//! A finding as its rule words it. The diagnosis then adds its kind, and the ranks that it held up.

use crate::diagnose::Blame;
use crate::evidence::chain::Link;
use crate::evidence::{AlignedJob, drift};
use crate::model::{CallRef, InTrace, Rank, TraceId};
use crate::report::{BackwardDifference, Collective, Severity, Side};
use crate::wording::{Remedy, calls};

/// The data that a rule returns.
pub trait Describe {
    fn describe(self, job: &AlignedJob) -> Draft;
}

pub struct Draft {
    pub severity: Severity,
    /// There may be a fault, and the evidence cannot tell.
    pub is_undecided: bool,
    pub summary: String,
    pub remedy: &'static Remedy,
    /// What "that line" in the help stands for.
    pub help_line: Option<u32>,
    pub culprits: Vec<Rank>,
    pub suspects: Vec<Rank>,
    pub collective: Option<Collective>,
    pub step: Option<u32>,
    /// The chain, and then the places where the ranks stand.
    pub causes: Vec<Link>,
    /// The causes tell what the ranks did differently.
    pub is_chain_shown: bool,
    pub sides: Vec<Side>,
    pub details: Vec<String>,
    pub backward: Option<BackwardDifference>,
    /// Those at whose hardware the evidence points.
    pub hosts_to_drain: Vec<String>,
    /// The ranks whose end it explains, so that no later symptom is made of them.
    pub accounts_for: Vec<TraceId>,
}

impl Draft {
    pub fn new(severity: Severity, summary: impl Into<String>, remedy: &'static Remedy) -> Self {
        Self {
            severity,
            is_undecided: false,
            summary: summary.into(),
            remedy,
            help_line: None,
            culprits: Vec::new(),
            suspects: Vec::new(),
            collective: None,
            step: None,
            causes: Vec::new(),
            is_chain_shown: true,
            sides: Vec::new(),
            details: Vec::new(),
            backward: None,
            hosts_to_drain: Vec::new(),
            accounts_for: Vec::new(),
        }
    }

    pub fn error(summary: impl Into<String>, remedy: &'static Remedy) -> Self {
        Self::new(Severity::Error, summary, remedy)
    }

    pub fn warning(summary: impl Into<String>, remedy: &'static Remedy) -> Self {
        Self::new(Severity::Warning, summary, remedy)
    }

    pub fn note(summary: impl Into<String>, remedy: &'static Remedy) -> Self {
        Self::new(Severity::Note, summary, remedy)
    }

    /// A warning that makes the verdict inconclusive.
    pub fn undecided(summary: impl Into<String>, remedy: &'static Remedy) -> Self {
        Self {
            is_undecided: true,
            ..Self::warning(summary, remedy)
        }
    }

    /// Names the culprits or, in a tie, the suspects.
    pub fn blaming(self, job: &AlignedJob, blame: &Blame<impl InTrace>) -> Self {
        let named = job.ranks(blame.named());
        if blame.is_tie {
            Self {
                suspects: named,
                ..self
            }
        } else {
            Self {
                culprits: named,
                ..self
            }
        }
    }

    pub fn help(&self) -> String {
        match self.help_line {
            Some(line) => self
                .remedy
                .help
                .replace("that line", &format!("line {line}")),
            None => self.remedy.help.into(),
        }
    }

    /// Names the first divergent collective, and its step.
    pub fn at(self, job: &AlignedJob, call: CallRef) -> Self {
        Self {
            collective: calls::collective(job, call),
            step: job.step(call),
            ..self
        }
    }

    /// A fault that would make replicas part is an error once they are seen to have.
    pub fn error_if_replicas_parted(mut self, job: &AlignedJob) -> Self {
        if self
            .step
            .is_some_and(|step| drift::drifted_after(job, step))
        {
            self.severity = Severity::Error;
        }
        self
    }
}
