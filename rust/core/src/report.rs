//! The verdict, in the types that become the JSON report. A change inside the crate must not change these.

use serde::Serialize;

use crate::model::Rank;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Faulty,
    Inconclusive,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    #[default]
    Error,
    Warning,
    Note,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Report {
    pub status: Status,
    pub run_id: String,
    pub attempt: u32,
    pub world_size: Option<u32>,
    pub missing_ranks: Vec<Rank>,
    /// Root cause first.
    pub findings: Vec<Finding>,
    pub source: Option<&'static str>,
    pub ranks_seen: usize,
    /// Calls on all ranks together.
    pub calls: usize,
    pub wrappers: Vec<&'static str>,
    /// The ranks' last known stacks, equal ones together.
    pub stacks: Vec<Stack>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub severity: Severity,
    pub summary: String,
    pub culprit_ranks: Vec<Rank>,
    pub suspect_ranks: Vec<Rank>,
    pub blocked_ranks: Vec<Rank>,
    pub collective: Option<Collective>,
    pub causes: Vec<Cause>,
    /// Optimizer steps that had finished.
    pub step: Option<u32>,
    /// What each set of ranks did.
    pub sides: Vec<Side>,
    pub details: Vec<String>,
    pub backward: Option<BackwardDifference>,
    /// Selects among the pieces of help for this kind.
    pub variant: &'static str,
    /// There may be a fault, and the evidence cannot tell.
    #[serde(skip)]
    pub undecided: bool,
}

impl Finding {
    pub fn new(kind: &'static str, severity: Severity, summary: String) -> Self {
        Self { kind, severity, summary, ..Self::default() }
    }

    pub fn undecided(kind: &'static str, summary: String) -> Self {
        Self { undecided: true, ..Self::new(kind, Severity::Warning, summary) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Collective {
    pub group: String,
    pub title: String,
    pub ranks: Vec<Rank>,
    pub seq: Option<u32>,
    pub backend_seq: Option<u32>,
    pub op: &'static str,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Side {
    pub ranks: Vec<Rank>,
    pub text: String,
    /// `train.py:31`
    pub location: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Branch,
    Loop,
    Exception,
    /// Where a call was made.
    Call,
    /// Where a rank stopped.
    Stop,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cause {
    pub file: String,
    pub line: u32,
    pub role: Role,
    pub ways: Vec<Way>,
    /// For a branch whose ways met again: the lines that only one of them ran.
    pub detour: Vec<u32>,
}

/// What some ranks did at a line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Way {
    pub ranks: Vec<Rank>,
    pub text: String,
    pub line: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct BackwardDifference {
    pub parameters_without_gradient: Vec<String>,
    pub modules: Vec<String>,
    pub nodes: Vec<NodeCount>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct NodeCount {
    pub name: String,
    pub culprit: u32,
    pub others: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Stack {
    pub ranks: Vec<Rank>,
    /// Innermost first.
    pub frames: Vec<StackFrame>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct StackFrame {
    pub file: String,
    pub line: u32,
    pub function: String,
    pub user: bool,
}
