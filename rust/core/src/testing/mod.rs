//! Small jobs for tests. Each is written to real files, and read back through the whole pipeline.
//!
//! ```ignore
//! Scenario::new(&["all_reduce blocked", "all_reduce blocked", "3>4 barrier blocked"])
//!     .blames(&PAGE, &[2])
//!     .at_line(4);
//! ```
//!
//! A rank is a script. `script.rs` lists its words.

mod dumps;
mod numbers;
mod script;
mod stacks;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::journal::Writer;
use crate::model::Rank;
use crate::read::{self, Depth, Progress};
use crate::report::{Finding, Report, Severity, Status};
use crate::wording::{Page, Remedy};
use crate::{Analysis, Options, find_runs, pick, with_threads};

#[derive(Clone, Default)]
pub struct Scenario {
    /// An empty script leaves no file.
    scripts: Vec<String>,
    as_dumps: bool,
    as_stacks: bool,
    /// The first is the world.
    groups: Vec<Vec<Rank>>,
    backend: &'static str,
    source: &'static str,
    setups: Vec<Value>,
    launcher_facts: Vec<Value>,
    files: Vec<(&'static str, String)>,
    launch: &'static str,
    max_bytes: u64,
    options: Options,
}

impl Scenario {
    /// Journals, one script a rank.
    pub fn new(scripts: &[impl AsRef<str>]) -> Self {
        Self {
            scripts: scripts
                .iter()
                .map(|script| script.as_ref().into())
                .collect(),
            groups: vec![(0..scripts.len() as Rank).collect()],
            backend: "gloo",
            setups: vec![json!({}); scripts.len()],
            launch: "test",
            max_bytes: 1 << 24,
            ..Self::default()
        }
    }

    /// Flight Recorder dumps. They hold only calls, and a call is finished unless it has the
    /// argument `pending`.
    pub fn of_dumps(scripts: &[&str]) -> Self {
        Self {
            as_dumps: true,
            ..Self::new(scripts)
        }
    }

    /// What `tracediff attach` saw. `stacks.rs` has the words.
    pub fn of_stacks(scripts: &[&str]) -> Self {
        Self {
            as_stacks: true,
            ..Self::new(scripts)
        }
    }

    pub fn of_log(text: &str) -> Self {
        Self::new(&[""; 0]).file("job.log", text)
    }

    /// Adds groups, which are numbered from 1.
    pub fn groups(mut self, groups: &[impl AsRef<[Rank]>]) -> Self {
        self.groups
            .extend(groups.iter().map(|ranks| ranks.as_ref().to_vec()));
        self
    }

    pub fn on_nccl(self) -> Self {
        Self {
            backend: "nccl",
            ..self
        }
    }

    /// The text of `train.py`, in which all the scripts' lines are.
    pub fn source(self, source: &'static str) -> Self {
        Self { source, ..self }
    }

    /// Fields of `Setup`, for each rank in turn.
    pub fn setups(self, setups: &[Value]) -> Self {
        Self {
            setups: setups.to_vec(),
            ..self
        }
    }

    /// Facts for the journal of `tracediff run`.
    pub fn launcher(self, facts: &[Value]) -> Self {
        Self {
            launcher_facts: facts.to_vec(),
            ..self
        }
    }

    /// The id of the `tracediff run` that started it.
    pub fn launched_by(self, launch: &'static str) -> Self {
        Self { launch, ..self }
    }

    pub fn file(mut self, name: &'static str, text: impl Into<String>) -> Self {
        self.files.push((name, text.into()));
        self
    }

    pub fn smallest_journals(self) -> Self {
        Self {
            max_bytes: 0,
            ..self
        }
    }

    pub fn expect_ranks(mut self, count: u32) -> Self {
        self.options.expect_ranks = Some(count);
        self
    }

    pub fn write(&self, folder: &Path) -> Vec<PathBuf> {
        fs::create_dir_all(folder).unwrap();
        for rank in (0..self.scripts.len()).filter(|&rank| !self.scripts[rank].is_empty()) {
            if self.as_stacks {
                stacks::write(self, folder);
            } else if self.as_dumps {
                dumps::write(self, folder, rank);
            } else {
                script::write(self, folder, rank);
            }
        }
        if !self.launcher_facts.is_empty() {
            let mut writer = self.open_journal(folder, "launcher", 0);
            let opening = json!({"fact": "launch", "request": {}});
            for fact in [&opening].into_iter().chain(&self.launcher_facts) {
                writer.fact(&fact.to_string()).unwrap();
            }
        }
        for (name, text) in &self.files {
            fs::write(folder.join(name), text).unwrap();
        }
        read::discover(&[folder.into()]).unwrap()
    }

    /// Folders are taken to be written one after the other, in the order of their names' last
    /// letters.
    fn open_journal(&self, folder: &Path, name: &str, pid: usize) -> Writer {
        let mut writer =
            Writer::create(&folder.join(format!("{name}.tdj")), self.max_bytes).unwrap();
        let token = token(folder, name);
        let identity = json!({"token": token, "host": "host", "pid": pid, "launch": self.launch});
        let hours = i64::from(*folder.as_os_str().as_encoded_bytes().last().unwrap());
        let started = hours * 3_600_000_000_000;
        let fact = json!({"fact": "process", "identity": identity, "started_ns": started});
        writer.fact(&fact.to_string()).unwrap();
        writer
    }

    pub fn analysis(&self) -> Analysis {
        let folder = tempfile::tempdir().unwrap();
        analyze_with(&self.write(folder.path()), &self.options, 1)
    }

    pub fn report(&self) -> Report {
        self.analysis().report
    }

    /// Asserts that the page's is the only error or warning, and that it accuses these ranks.
    #[track_caller]
    pub fn blames(&self, page: &Page, culprits: &[Rank]) -> Found {
        self.alarm(page, culprits, &[])
    }

    /// Asserts that the page's is the only error or warning, that it accuses no one, and that these
    /// are its suspects.
    #[track_caller]
    pub fn suspects(&self, page: &Page, suspects: &[Rank]) -> Found {
        self.alarm(page, &[], suspects)
    }

    #[track_caller]
    fn alarm(&self, page: &Page, culprits: &[Rank], suspects: &[Rank]) -> Found {
        let report = self.report();
        let alarms = report
            .findings
            .iter()
            .filter(|finding| finding.severity != Severity::Note);
        let alarms: Vec<_> = alarms
            .map(|finding| {
                (
                    finding.kind,
                    &finding.culprit_ranks[..],
                    &finding.suspect_ranks[..],
                )
            })
            .collect();
        assert_eq!(alarms, [(page.kind, culprits, suspects)], "{report:#?}");
        Found::of(&report, page)
    }

    /// Asserts that the page's finding is made, among any others.
    #[track_caller]
    pub fn finds(&self, page: &Page) -> Found {
        Found::of(&self.report(), page)
    }

    /// Asserts that the verdict is "ok", with no warning and no finding of this page.
    #[track_caller]
    pub fn is_ok_without(&self, page: &Page) {
        let report = self.report();
        let is_harmless =
            |finding: &Finding| finding.severity == Severity::Note && finding.kind != page.kind;
        assert!(
            report.status == Status::Ok && report.findings.iter().all(is_harmless),
            "{report:#?}"
        );
    }
}

fn token(folder: &Path, name: &str) -> String {
    format!(
        "{}{name}",
        folder
            .file_name()
            .unwrap()
            .to_string_lossy()
            .trim_start_matches('.')
    )
}

/// A finding, for further assertions.
pub struct Found {
    pub finding: Finding,
    status: Status,
}

impl Found {
    #[track_caller]
    pub fn of(report: &Report, page: &Page) -> Self {
        let finding = report
            .findings
            .iter()
            .find(|finding| finding.kind == page.kind);
        Self {
            finding: finding
                .unwrap_or_else(|| panic!("no {} in {report:#?}", page.kind))
                .clone(),
            status: report.status,
        }
    }

    #[track_caller]
    pub fn says(self, summary: &str) -> Self {
        assert_eq!(self.finding.summary, summary);
        self
    }

    #[track_caller]
    pub fn at_line(self, line: u32) -> Self {
        assert_eq!(
            self.finding.causes.first().map(|cause| cause.line),
            Some(line),
            "{:#?}",
            self.finding
        );
        self
    }

    #[track_caller]
    pub fn advises(self, remedy: &Remedy) -> Self {
        let line = regex::Regex::new(r"line \d+").unwrap();
        assert_eq!(line.replace(&self.finding.help, "that line"), remedy.help);
        self
    }

    #[track_caller]
    pub fn rated(self, severity: Severity, status: Status) -> Self {
        assert_eq!((self.finding.severity, self.status), (severity, status));
        self
    }
}

pub fn analyze(files: &[PathBuf], threads: usize) -> Analysis {
    analyze_with(files, &Options::default(), threads)
}

fn analyze_with(files: &[PathBuf], options: &Options, threads: usize) -> Analysis {
    let work = || {
        let found = read::read_files(".".as_ref(), files, Depth::Verdict, &Progress::default())?;
        pick(find_runs(found, options, "")?, None, options)
    };
    with_threads(Some(threads), work).unwrap()
}

/// The report on jobs that ran one after the other, and whose files lie in one folder.
pub fn report_on_all(scenarios: &[Scenario]) -> Report {
    let folder = tempfile::tempdir().unwrap();
    let files = scenarios
        .iter()
        .enumerate()
        .flat_map(|(index, scenario)| scenario.write(&folder.path().join(index.to_string())));
    analyze(&files.collect::<Vec<_>>(), 1).report
}

pub fn errors(report: &Report) -> Vec<&Finding> {
    report
        .findings
        .iter()
        .filter(|finding| finding.severity == Severity::Error)
        .collect()
}
