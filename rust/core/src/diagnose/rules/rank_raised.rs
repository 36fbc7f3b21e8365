//! A rank raised an exception.

use crate::diagnose::symptoms::Symptom;
use crate::diagnose::symptoms::failure::FailedRanks;
use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::model::{
    DeviceError, Ending, Role, Site, TorchError, Unranked, device_error, line_naming_parameters,
    torch_error,
};
use crate::wording::{Page, Remedy, sides};

pub const PAGE: Page = Page {
    kind: "rank-raised",
    title: "A rank raised an exception",
    meaning: "The timeouts and connection errors of its peers only follow from it. If all ranks \
        fail in the same way, none is blamed.",
    remedies: &[
        FIX,
        MODELS_DIFFER,
        UNUSED_PARAMETERS,
        MARKED_READY_TWICE,
        OUT_OF_MEMORY,
        KERNEL_FAILED,
        HARDWARE_FAILED,
        NO_SHARED_MEMORY,
        PORT_IN_USE,
    ],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "fix this error; any timeout or connection error on other ranks only follows from it",
    example: "
         for step in range(4):
        -    scale = 1 / (step - rank - 1 if rank == 2 else 1)
        +    scale = 1 / max(step - rank - 1, 1)
             dist.all_reduce(x * scale)
    ",
};

const MODELS_DIFFER: Remedy = Remedy {
    heading: "DDP finds that the models differ",
    help: "build the same model on every rank: size it from settings or from data that all ranks \
        share",
    example: "
         classes = torch.tensor(3 if rank == 0 else 4)
        +dist.all_reduce(classes, op=dist.ReduceOp.MAX)
         model = DDP(nn.Linear(8, int(classes)))
    ",
};

const UNUSED_PARAMETERS: Remedy = Remedy {
    heading: "DDP expected to have finished its reduction",
    help: "some parameters get no gradient: freeze them with `requires_grad_(False)` before \
        wrapping the model, or turn on `find_unused_parameters`",
    example: "
         net = Net()
        +net.image.requires_grad_(False)
         model = DDP(net)
         for step in range(4):
             sum(model(x, images=False)).backward()
    ",
};

const MARKED_READY_TWICE: Remedy = Remedy {
    heading: "DDP finds a gradient ready twice",
    help: "DDP got two gradients for one parameter in one pass. With activation checkpointing, pass \
        `use_reentrant=False`. Otherwise use each parameter only inside the model's `forward`",
    example: "",
};

const OUT_OF_MEMORY: Remedy = Remedy {
    heading: "The GPU is out of memory",
    help: "this rank's GPU ran out of memory: lower what it holds, and look with `nvidia-smi` for \
        other processes on that GPU; NCCL needs memory of its own, outside torch's cache",
    example: "",
};

const KERNEL_FAILED: Remedy = Remedy {
    heading: "A device-side assert or an illegal access",
    help: "a kernel failed on this rank's GPU, perhaps well before the line that reported it: \
        rerun with CUDA_LAUNCH_BLOCKING=1 to get its line, and read this rank's output for the \
        failed assertion",
    example: "",
};

const HARDWARE_FAILED: Remedy = Remedy {
    heading: "An ECC or NVLink error",
    help: "this rank's GPU reported a hardware error: look for Xid messages in its host's \
        `dmesg`, and take that GPU out of use",
    example: "",
};

const NO_SHARED_MEMORY: Remedy = Remedy {
    heading: "No room in /dev/shm",
    help: "NCCL could not get shared memory on this rank's host: enlarge /dev/shm, as Docker's \
        `--shm-size` does",
    example: "",
};

const PORT_IN_USE: Remedy = Remedy {
    heading: "The port is in use",
    help: "another process listens on the job's port, perhaps one of an earlier run: end it, or \
        choose another `--master-port`",
    example: "",
};

pub enum RankRaised<'a> {
    Ranked(FailedRanks<'a>),
    Unranked(&'a Unranked),
}

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<RankRaised<'a>> {
    let raised =
        |ending: &Ending| matches!(ending, Ending::Raised { .. }) && ending.is_own_failure();
    let ranked = symptom.failure_with(|ending| ending.is_some_and(raised));
    ranked
        .map(RankRaised::Ranked)
        .or_else(|| symptom.unranked_with(raised).map(RankRaised::Unranked))
}

impl Describe for RankRaised<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let ending = match &self {
            Self::Ranked(failed) => failed.ending,
            Self::Unranked(process) => Some(&process.ending),
        };
        let (name, message) = match ending {
            Some(Ending::Raised { name, message, .. }) => (name.as_str(), message.as_str()),
            _ => ("an exception", ""),
        };
        let (what, remedy) = (format!("raised {name}"), remedy(message));
        let has_failed = |ending: &Ending| ending.device_error() == Some(DeviceError::Hardware);
        let ranked = job
            .traces
            .iter()
            .filter(|trace| trace.ending.as_ref().is_some_and(has_failed));
        let unranked = job
            .facts
            .unranked
            .iter()
            .filter(|process| has_failed(&process.ending));
        let hosts = ranked
            .map(|trace| &trace.identity.host)
            .chain(unranked.map(|process| &process.host));
        let mut draft = match self {
            Self::Ranked(failed) => failed.draft(job, &what, remedy),
            Self::Unranked(process) => process.draft(job, &what, remedy),
        };
        draft.hosts_to_drain = hosts.cloned().collect();
        draft
            .details
            .extend(line_naming_parameters(message).map(sides::reason));
        // The pass that raised is innocent: it is how DDP was set up that does not fit the model.
        if torch_error(message) == Some(TorchError::MarkedReadyTwice) {
            let mut sites = job
                .traces
                .iter()
                .take(1)
                .flat_map(|trace| &trace.stream.sites);
            let wrapping = sites.find(|site| site.is_within(Role::DdpConstructor));
            draft
                .causes
                .splice(..0, causes::of_frame(wrapping.and_then(Site::user_frame)));
        }
        draft
    }
}

fn remedy(message: &str) -> &'static Remedy {
    match (
        device_error(message).map(|(error, _)| error),
        torch_error(message),
    ) {
        (Some(DeviceError::OutOfMemory), _) => &OUT_OF_MEMORY,
        (Some(DeviceError::Kernel), _) => &KERNEL_FAILED,
        (Some(DeviceError::Hardware), _) => &HARDWARE_FAILED,
        (Some(DeviceError::SharedMemory), _) => &NO_SHARED_MEMORY,
        (_, Some(TorchError::ModelsDiffer | TorchError::ModelUnlikeRankZeros)) => &MODELS_DIFFER,
        (_, Some(TorchError::UnusedParameters)) => &UNUSED_PARAMETERS,
        (_, Some(TorchError::MarkedReadyTwice)) => &MARKED_READY_TWICE,
        (_, Some(TorchError::PortInUse)) => &PORT_IN_USE,
        _ => &FIX,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn ranks_that_all_fail_alike_are_not_blamed() {
        Scenario::new(&["barrier raised"; 2]).suspects(&PAGE, &[0, 1]);
        Scenario::new(&["barrier raised", "barrier terminated", "barrier terminated"])
            .suspects(&PAGE, &[0, 1, 2]);
    }

    #[test]
    fn a_slow_rank_is_not_blamed_for_the_death_of_another() {
        Scenario::new(&[
            "barrier barrier lost_peers",
            "barrier 1>7 raised",
            "barrier terminated",
        ])
        .blames(&PAGE, &[1])
        .at_line(7);
    }

    #[test]
    fn an_error_of_its_own_gpu_singles_a_rank_out() {
        Scenario::new(&["raised(CUDA_out_of_memory)", "terminated"])
            .blames(&PAGE, &[0])
            .advises(&OUT_OF_MEMORY);
    }
}
