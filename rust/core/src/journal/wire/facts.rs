//! The records that are written as JSON, so that they can gain keys without a new format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{mirror, numbers};
use crate::model;

#[derive(Debug, Deserialize)]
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
    Checksums(numbers::Checksums),
    Fingerprints(numbers::Round),
    NotFinite(numbers::NotFinite),
    DeclaredEqual(numbers::Declaration),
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

/// How far the replays of CUDA graphs have got. A collective is given by its group and its `seq`.
#[derive(Clone, Debug, Deserialize)]
pub struct GraphReplays {
    /// For each group, its last collective in a replay that has finished.
    pub finished: Vec<(u32, u32)>,
    /// The collective that ends each replay that has not.
    pub unfinished: Vec<(u32, u32)>,
}

#[derive(Debug, Default, Deserialize)]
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

#[derive(Debug, Default, Deserialize)]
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
