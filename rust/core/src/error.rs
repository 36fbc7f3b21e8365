use std::path::PathBuf;

/// Why no report could be made. A problem with one file of many is no error: it becomes a gap in the report.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {source}; looked there for {LOOKED_FOR}")]
    Unreadable { path: PathBuf, source: std::io::Error },
    #[error("no traces in {paths}: looked for {LOOKED_FOR}{problems}")]
    NoTraces { paths: String, problems: String },
    #[error(
        "cannot tell the rank of {files}: pass --rank-pattern with a regular expression whose first group is the \
         rank, such as '_(\\d+)$'"
    )]
    AmbiguousRanks { files: String },
    #[error("--rank-pattern needs a regular expression with one group: {0}")]
    RankPattern(String),
    #[error("no run called {wanted:?}; there is {found}")]
    NoSuchRun { wanted: String, found: String },
    #[error("a worker's answer could not be read; do all workers have this version of tracediff?")]
    Wire,
    #[error("cannot start threads: {0}")]
    Threads(#[from] rayon::ThreadPoolBuildError),
    #[error("interrupted")]
    Cancelled,
}

const LOOKED_FOR: &str = "tracediff journals, torch profiler traces, Flight Recorder dumps and NCCL logs";
