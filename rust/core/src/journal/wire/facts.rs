//! The records that are written as JSON, so that they can gain keys without a new format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{mirror, numbers, version2};
use crate::model;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "fact", rename_all = "snake_case")]
pub enum Fact {
    Process {
        identity: Identity,
        started_ns: i64,
    },
    Joined {
        rank: i64,
        world_size: i64,
        rendezvous: String,
    },
    /// Keys of [`Setup`]; a later value replaces an earlier one.
    Setup {
        values: serde_json::Map<String, serde_json::Value>,
    },
    Checksums(version2::Checksums),
    Fingerprints(version2::Round),
    DeclaredEqual(version2::Declaration),
    Check(numbers::Check),
    NotFinite(numbers::NotFinite),
    Loss {
        step: u32,
        backward: u32,
        size: f64,
    },
    Replicated(numbers::Declaration),
    /// The line that made a pass's loader.
    Loader {
        pass_id: u32,
        at: numbers::Place,
    },
    Layout(numbers::Layout),
    Shuffle(numbers::Shuffle),
    /// The fingerprint of a pass's next batch.
    Batch {
        pass_id: u32,
        hash: u64,
    },
    Exited {
        failed: bool,
    },
    /// The backend of a group has given up on a call.
    TimedOut {
        group: u32,
        seconds: f64,
        /// Since it was last seen not to have.
        seconds_ago: f64,
    },
    GraphReplays(GraphReplays),
    /// In the next snapshot, the rank waits for its GPU.
    WaitsForDevice,
    Launch {
        request: Request,
    },
    Stall {
        #[serde(default)]
        seconds: f64,
        #[serde(default)]
        live_pids: Vec<u32>,
        #[serde(default)]
        lagging_pids: Vec<u32>,
    },
    Resumed {
        seconds: f64,
    },
    Killing,
    Interrupted {
        #[serde(default)]
        signal: i32,
    },
    /// It is one of several `tracediff run` of a job.
    Node {
        job: String,
        clock_offset_ns: i64,
    },
    NodeLost {
        launch: String,
        host: String,
    },
    ProcessKilled {
        host: String,
        pid: u32,
        signal: i32,
    },
    /// The program that started this rank caught its failure, and ended with no error of its own.
    FailureCaught {
        pid: u32,
    },
    Memory {
        resident_bytes: u64,
    },
    /// The job went on after it was told to stop.
    Survived,
    JobEnded {
        status: i32,
    },
    #[serde(other)]
    Unknown,
}

impl Fact {
    /// For writing. A reader passes over what it does not know, so a misspelt name would be lost.
    pub fn parse_strictly(json: &str) -> Result<Self, String> {
        let written: Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
        let fact = Self::deserialize(&written).map_err(|error| format!("{error} in {json}"))?;
        let mut understood = serde_json::to_value(&fact).map_err(|error| error.to_string())?;
        if let Self::Setup { values } = &fact {
            let setup = Setup::deserialize(values).and_then(serde_json::to_value);
            understood["values"] = setup.map_err(|error| error.to_string())?;
        }
        match unknown_key(&written, &understood) {
            _ if matches!(fact, Self::Unknown) => Err(format!("no such fact: {}", written["fact"])),
            Some(key) => Err(format!("the fact {} has no key {key:?}", written["fact"])),
            None => Ok(fact),
        }
    }

    /// It describes a moment, and so is not repeated when the journal wraps.
    pub fn is_passing(&self) -> bool {
        matches!(
            self,
            Self::Check(_)
                | Self::NotFinite(_)
                | Self::Loss { .. }
                | Self::Replicated(_)
                | Self::Loader { .. }
                | Self::Shuffle(_)
                | Self::Batch { .. }
                | Self::TimedOut { .. }
                | Self::GraphReplays(_)
                | Self::WaitsForDevice
                | Self::Memory { .. }
        )
    }
}

fn unknown_key<'a>(written: &'a Value, understood: &Value) -> Option<&'a str> {
    let mut entries = written.as_object()?.iter();
    entries.find_map(|(key, value)| {
        understood
            .get(key)
            .map_or(Some(key.as_str()), |known| unknown_key(value, known))
    })
}

/// How far the replays of CUDA graphs have got. A collective is given by its group and its `seq`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GraphReplays {
    /// For each group, its last collective in a replay that has finished.
    pub finished: Vec<(u32, u32)>,
    /// The collective that ends each replay that has not.
    pub unfinished: Vec<(u32, u32)>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    launcher: String,
    processes: Option<Setting>,
    gpus: Option<Setting>,
    single_process: Option<String>,
    expect_ranks: Option<u32>,
}

impl From<Request> for model::Request {
    fn from(request: Request) -> Self {
        Self {
            launcher: request.launcher,
            processes: request.processes.map(Into::into),
            gpus: request.gpus.map(Into::into),
            single_process: request.single_process,
            expect_ranks: request.expect_ranks,
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[expect(
    clippy::struct_excessive_bools,
    reason = "any of them can hold with any other"
)]
pub struct Setup {
    script: String,
    torch: String,
    python: String,
    environment: BTreeMap<String, String>,
    data_parallel: bool,
    scoped: bool,
    stall_after: f64,
    stack_signal: Option<i32>,
    visible_gpus: Option<u32>,
    gpu: Option<Gpu>,
    parameter_devices: Vec<String>,
    find_unused_parameters: bool,
    comm_hook: bool,
    missing_hooks: Vec<String>,
    other_libraries: Vec<String>,
    started_by: Option<u32>,
}

impl From<Setup> for model::Setup {
    fn from(setup: Setup) -> Self {
        Self {
            script: setup.script,
            torch: setup.torch,
            python: setup.python,
            environment: setup.environment,
            data_parallel: setup.data_parallel,
            scoped: setup.scoped,
            started_by: setup.started_by,
            stall_after: setup.stall_after,
            stack_signal: setup.stack_signal,
            visible_gpus: setup.visible_gpus,
            gpu: setup.gpu.map(Into::into),
            parameter_devices: setup.parameter_devices,
            find_unused_parameters: setup.find_unused_parameters,
            comm_hook: setup.comm_hook,
            missing_hooks: setup.missing_hooks,
            other_libraries: setup.other_libraries,
        }
    }
}

mirror!(
    struct Setting {
        text: String,
        count: u32,
    }
);
mirror!(
    #[serde(default)]
    struct Gpu {
        index: u32,
        uuid: String,
    }
);
mirror!(
    #[serde(default)]
    struct Identity {
        token: String,
        launch: String,
        run_id: String,
        attempt: u32,
        host: String,
        pid: u32,
        rendezvous: String,
    } without job
);

#[cfg(test)]
mod tests {
    use super::Fact;

    #[test]
    fn a_misspelt_fact_or_key_is_refused() {
        assert!(Fact::parse_strictly(r#"{"fact": "setup", "values": {"script": "a.py"}}"#).is_ok());
        for json in [
            r#"{"fact": "exitted", "failed": true}"#,
            r#"{"fact": "stall", "secunds": 3}"#,
            r#"{"fact": "setup", "values": {"scrypt": "a.py"}}"#,
            r#"{"fact": "setup", "values": {"script": 3}}"#,
        ] {
            assert!(Fact::parse_strictly(json).is_err(), "{json}");
        }
    }
}
