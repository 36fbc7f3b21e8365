//! How a job was started, as its ranks and `tracediff run` saw it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One rank's surroundings. The recorder adds to it as it learns more.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[expect(
    clippy::struct_excessive_bools,
    reason = "any of them can hold with any other"
)]
pub struct Setup {
    pub script: String,
    /// Its version, such as `2.8.0+cu126`. Like all text here, it is empty if unknown.
    pub torch: String,
    pub python: String,
    /// Only variables from an allowlist.
    pub environment: BTreeMap<String, String>,
    pub data_parallel: bool,
    /// Only a block of the program was recorded, so the process may have gone on after its
    /// journal's end.
    pub scoped: bool,
    pub stall_after: f64,
    /// The signal that makes this process write its stacks without running Python.
    pub stack_signal: Option<i32>,
    pub visible_gpus: Option<u32>,
    /// The GPU that its collectives run on.
    pub gpu: Option<Gpu>,
    /// The devices that hold its parameters.
    pub parameter_devices: Vec<String>,
    pub find_unused_parameters: bool,
    /// DDP has a communication hook, which may skip a reduction on purpose.
    pub comm_hook: bool,
    /// What the recorder could not hook in this version of torch.
    pub missing_hooks: Vec<String>,
    /// The libraries that it has loaded which communicate without `torch.distributed`.
    pub other_libraries: Vec<String>,
    /// The pid of a recorded process that this one descends from.
    pub started_by: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub index: u32,
    pub uuid: String,
}

impl Setup {
    pub fn number(&self, variable: &str) -> Option<u32> {
        self.environment.get(variable)?.trim().parse().ok()
    }
}

/// A value that the user chose, and where: `num_processes: 4 in config.yaml`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setting {
    pub text: String,
    pub count: u32,
}

/// What the command of `tracediff run` asks for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// `torchrun`, `accelerate`, `deepspeed`, or empty.
    pub launcher: String,
    pub processes: Option<Setting>,
    /// A setting that limits the GPUs.
    pub gpus: Option<Setting>,
    /// A setting that turns distribution off.
    pub single_process: Option<String>,
    pub expect_ranks: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    pub seconds: f64,
    /// The recorded processes that still existed.
    pub live_pids: Vec<u32>,
    /// Those that NCCL's RAS service showed to be behind their peers.
    pub lagging_pids: Vec<u32>,
    pub at: i64,
    pub ended_at: Option<i64>,
}

/// The journal of `tracediff run` itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub id: String,
    pub request: Request,
    pub stalls: Vec<Stall>,
    pub killed_at: Option<i64>,
    /// When it was itself told to stop, unless the job went on regardless.
    pub interrupted_at: Option<i64>,
    /// When it was last told to stop, whatever came of it.
    pub signalled_at: Option<i64>,
    /// It was by Ctrl-C.
    pub by_keyboard: bool,
    pub job_status: Option<i32>,
    /// What it shares with the other nodes of its job. It is empty for a job of one node.
    pub job: String,
    /// What to add to its host's times, for those of the disk that the nodes share.
    pub clock_offset: i64,
    /// The launches that it saw fall silent, each with its host.
    pub lost_nodes: Vec<(String, String)>,
    /// The ranks whose failure the program that started them caught.
    pub caught_pids: Vec<u32>,
    pub kills: Vec<Kill>,
}

/// A launcher's word that a signal ended one of its children.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kill {
    pub host: String,
    pub pid: u32,
    pub signal: i32,
}

impl Launch {
    /// The latest stall, unless the job went on afterwards.
    pub fn current_stall(&self) -> Option<&Stall> {
        self.stalls.last().filter(|stall| stall.ended_at.is_none())
    }

    /// When the latest stall ended, if nothing has stopped the job since.
    pub fn running_again_since(&self) -> Option<i64> {
        let is_running = self.job_status.is_none() && self.interrupted_at.is_none();
        self.stalls.last()?.ended_at.filter(|_| is_running)
    }
}
