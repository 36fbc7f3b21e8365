//! Two ranks use one GPU.

use std::collections::BTreeMap;

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::{AlignedJob, Outcome};
use crate::model::{DeviceError, Ending, Gpu, TraceId};
use crate::report::{Severity, Side};
use crate::wording::phrases::{plural, ranks};
use crate::wording::{Page, Remedy, sides};

pub const PAGE: Page = Page {
    kind: "shared-gpu",
    title: "Two ranks use one GPU",
    meaning: "An error under NCCL, which refuses it; otherwise a warning, where other GPUs are \
        idle.",
    remedies: &[FIX, TOO_FEW_ARE_VISIBLE, ONLY_NCCL_SAYS_SO],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "call `torch.cuda.set_device(int(os.environ[\"LOCAL_RANK\"]))` before anything else \
        uses CUDA",
    example: "",
};

const TOO_FEW_ARE_VISIBLE: Remedy = Remedy {
    heading: "Too few are visible",
    help: "make as many GPUs visible as there are ranks on the host (CUDA_VISIBLE_DEVICES, or \
        Accelerate's `gpu_ids`), or start fewer ranks",
    example: "",
};

const ONLY_NCCL_SAYS_SO: Remedy = Remedy {
    heading: "Only NCCL's error shows it",
    help: "give each rank of a host its own GPU: make as many visible as there are ranks, and \
        choose one by LOCAL_RANK",
    example: "",
};

const MOST_SIDES: usize = 8;

pub enum SharedGpu {
    Recorded(Sharers),
    /// Only NCCL's error shows it, since these ranks never learnt which GPU they are on.
    RefusedByNccl(Vec<TraceId>),
}

pub struct Sharers {
    traces: Vec<TraceId>,
    broke_the_job: bool,
    host_has_idle_gpus: bool,
}

pub fn check(job: &AlignedJob) -> Option<SharedGpu> {
    let mut users: BTreeMap<(&str, &str), Vec<TraceId>> = BTreeMap::new();
    for trace in job.trace_ids() {
        // Without a UUID an index names a GPU only among processes that see the same ones.
        if let Some(gpu) = gpu_of(job, trace).filter(|gpu| !gpu.uuid.is_empty()) {
            users
                .entry((&job.trace(trace).identity.host, &gpu.uuid))
                .or_default()
                .push(trace);
        }
    }
    let Some((&(host, _), traces)) = users.iter().find(|(_, traces)| traces.len() > 1) else {
        let refused: Vec<TraceId> = job
            .trace_ids()
            .filter(|&trace| was_refused(job, trace))
            .collect();
        return (!refused.is_empty()).then_some(SharedGpu::RefusedByNccl(refused));
    };
    let under_nccl = traces.iter().all(|&trace| uses_nccl(job, trace))
        || traces.iter().any(|&trace| was_refused(job, trace));
    let broke_the_job = under_nccl
        && traces
            .iter()
            .any(|&trace| job.outcome(trace) != Outcome::Finished);
    let in_use = users.keys().filter(|(other, _)| *other == host).count() as u32;
    let host_has_idle_gpus = job.setup(traces[0])?.visible_gpus > Some(in_use);
    (broke_the_job || host_has_idle_gpus).then(|| {
        SharedGpu::Recorded(Sharers {
            traces: traces.clone(),
            broke_the_job,
            host_has_idle_gpus,
        })
    })
}

fn gpu_of(job: &AlignedJob, trace: TraceId) -> Option<&Gpu> {
    job.setup(trace)?.gpu.as_ref()
}

fn uses_nccl(job: &AlignedJob, id: TraceId) -> bool {
    let trace = job.trace(id);
    let declared = trace.groups.iter().map(|group| &group.backend);
    declared
        .chain(
            trace
                .stream
                .signatures
                .iter()
                .map(|signature| &signature.backend),
        )
        .any(|backend| backend.contains("nccl"))
}

fn was_refused(job: &AlignedJob, trace: TraceId) -> bool {
    job.trace(trace)
        .ending
        .as_ref()
        .and_then(Ending::device_error)
        == Some(DeviceError::SharedGpu)
}

impl Describe for SharedGpu {
    fn describe(self, job: &AlignedJob) -> Draft {
        match self {
            Self::Recorded(sharers) => sharers.describe(job),
            Self::RefusedByNccl(traces) => Draft {
                suspects: job.ranks(&traces),
                sides: sides::by_ending(job, &traces),
                causes: causes::of_innermost(job, &traces),
                accounts_for: traces,
                ..Draft::error("NCCL found two ranks on the same GPU", &ONLY_NCCL_SAYS_SO)
            },
        }
    }
}

impl Describe for Sharers {
    fn describe(self, job: &AlignedJob) -> Draft {
        let severity = if self.broke_the_job {
            Severity::Error
        } else {
            Severity::Warning
        };
        let remedy = if self.host_has_idle_gpus {
            &FIX
        } else {
            &TOO_FEW_ARE_VISIBLE
        };
        let summary = format!("{} use the same GPU", ranks(job, &self.traces));
        let limit = job
            .launches
            .iter()
            .find_map(|launch| launch.request.gpus.as_ref());
        let refused = self.traces.iter().find(|&&trace| was_refused(job, trace));
        let details = [
            limit.map(|gpus| format!("{} leaves {}", gpus.text, plural(gpus.count, "GPU"))),
            refused.map(|trace| format!("rank {} {}", job.rank(trace), sides::ending(job, trace))),
        ];
        Draft {
            suspects: job.ranks(&self.traces),
            sides: self
                .traces
                .iter()
                .take(MOST_SIDES)
                .filter_map(|&trace| gpu_side(job, trace))
                .collect(),
            details: details.into_iter().flatten().collect(),
            accounts_for: if self.broke_the_job {
                self.traces
            } else {
                Vec::new()
            },
            ..Draft::new(severity, summary, remedy)
        }
    }
}

fn gpu_side(job: &AlignedJob, trace: TraceId) -> Option<Side> {
    let setup = job.setup(trace)?;
    let mask = setup
        .environment
        .get("CUDA_VISIBLE_DEVICES")
        .map_or(String::new(), |mask| {
            format!(" (CUDA_VISIBLE_DEVICES={mask})")
        });
    let text = format!(
        "uses cuda:{} and sees {}{mask}",
        gpu_of(job, trace)?.index,
        plural(setup.visible_gpus.unwrap_or(0), "GPU")
    );
    Some(sides::without_location(vec![job.rank(trace)], text))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::report::Status;
    use crate::testing::Scenario;

    #[test]
    fn it_is_an_error_under_nccl_and_a_warning_otherwise() {
        let on_gpus = |uuids: [&str; 2], script| {
            let setups =
                uuids.map(|uuid| json!({"gpu": {"index": 0, "uuid": uuid}, "visible_gpus": 2}));
            Scenario::new(&[script; 2]).setups(&setups)
        };
        on_gpus(["a", "a"], "all_reduce lost_peers")
            .on_nccl()
            .suspects(&PAGE, &[0, 1])
            .rated(Severity::Error, Status::Faulty);
        on_gpus(["a", "a"], "all_reduce finished")
            .suspects(&PAGE, &[0, 1])
            .rated(Severity::Warning, Status::Ok);
        on_gpus(["a", "b"], "all_reduce finished")
            .on_nccl()
            .is_ok_without(&PAGE);
    }

    #[test]
    fn the_error_of_nccl_is_enough() {
        Scenario::new(&["raised(Duplicate_GPU_detected)"; 2])
            .suspects(&PAGE, &[0, 1])
            .advises(&ONLY_NCCL_SAYS_SO);
    }
}
