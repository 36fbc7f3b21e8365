//! The help that follows from the kinds of link in a chain. Several kinds of finding share it, and
//! the page of `op-mismatch` lists it.

use super::Remedy;

pub const REMEDIES: &[Remedy] = &[
    NO_LINK,
    UNLIKE_COUNTERPARTS,
    SKIPPED_CALL,
    SKIPPED_IN_A_SUBGROUP,
    ADDED_CALL,
    OTHER_CALLS,
    SKIPPED_TRANSFER,
    CALL_OF_ONE_ROLE,
    LONE_DECISION,
    EARLIER_DECISION,
    UNEQUAL_LOOP,
    UNEQUAL_KEYS,
    UNEQUAL_MICRO_BATCHES,
    WITHIN_A_LINE,
    CAUGHT_EXCEPTION,
    HANDLED_BY_A_LIBRARY,
    CLEAN_UP,
    HOOK,
    FUNCTION_NOT_RUN,
    IN_A_LIBRARY,
    THREADS,
    EVALUATES_THROUGH_DDP,
];

pub const NO_LINK: Remedy = Remedy {
    heading: "No decision is on record",
    help: "every member of a group must make the same collectives in the same order, and these \
        files do not show why the ranks did not: compare how they got to these calls, or record \
        the job with `tracediff run` at its default detail",
    example: "",
};

pub const UNLIKE_COUNTERPARTS: Remedy = Remedy {
    heading: "A rank differs from those that do the same work",
    help: "find what made this rank go another way at these lines, such as a condition on its data \
        or an exception that it caught; these files do not show it, and only a recording at the \
        default detail has branches",
    example: "",
};

pub const SKIPPED_CALL: Remedy = Remedy {
    heading: "A branch skips a collective",
    help: "the condition at that line must be equal on all ranks that run it. Have them agree \
        first, with `dist.all_reduce(flag, op=dist.ReduceOp.MAX)`, or make the collective in \
        both cases",
    example: "
         for epoch in range(6):
             stop = torch.tensor(int(1 / (1 + epoch * (1 + rank // 2)) < 0.15))
        +    dist.all_reduce(stop, op=dist.ReduceOp.MAX)
             if stop:
                 break
             dist.all_reduce(x)
         dist.barrier()
    ",
};

pub const SKIPPED_IN_A_SUBGROUP: Remedy = Remedy {
    heading: "A branch skips a collective of a subgroup",
    help: "the condition at that line must be equal on all ranks that run it. Have them agree \
        first, with `dist.all_reduce(flag, op=dist.ReduceOp.MAX, group=...)` on a group of \
        just those ranks, or make the collective in both cases",
    example: "
         leaders = dist.new_group([0, 2])
         for step in range(6):
             if rank != 1:
                 skip = torch.tensor(int((rank, step) == (2, 4)))
        +        dist.all_reduce(skip, op=dist.ReduceOp.MAX, group=leaders)
                 if not skip:
                     dist.all_reduce(x, group=leaders)
             dist.barrier()
    ",
};

pub const ADDED_CALL: Remedy = Remedy {
    heading: "A branch adds a collective",
    help: "every rank must make this call, or none. Move it out of the branch at that line, or \
        make the condition equal on all ranks",
    example: "
         for step in range(4):
             dist.all_reduce(x)
        -    if step == 2 and rank == 0:
        +    if step == 2:
                 dist.barrier()
    ",
};

pub const OTHER_CALLS: Remedy = Remedy {
    heading: "Each way has collectives of its own",
    help: "both branches of that line must make the same collectives in the same order, or all \
        ranks must take the same branch",
    example: "
         if rank == 1:
        -    dist.barrier()
        +    dist.all_reduce(torch.zeros_like(x))
         else:
             dist.all_reduce(x)
    ",
};

pub const SKIPPED_TRANSFER: Remedy = Remedy {
    heading: "A branch skips a send or a receive",
    help: "the peer does not know the result of that line. Make the transfer in both cases, with \
        a placeholder if there is nothing to send",
    example: "
         for step in range(6):
             if rank > 0:
                 dist.recv(x, rank - 1)
             if (rank, step) == (1, 4):
        +        dist.send(torch.zeros_like(x), rank + 1)
                 pass
             elif rank < world - 1:
                 dist.send(x, rank + 1)
             dist.barrier()
    ",
};

pub const CALL_OF_ONE_ROLE: Remedy = Remedy {
    heading: "One stage calls the whole group",
    help: "only some members of the group get past that line to this call: give it a `group=` of \
        just those ranks, or have every member make it",
    example: "
         last = dist.new_group([world - 1])
         for step in range(6):
             if rank > 0:
                 dist.recv(x, rank - 1)
             if rank < world - 1:
                 dist.send(x, rank + 1)
             elif step == 4:
        -        dist.all_reduce(x)
        +        dist.all_reduce(x, group=last)
         dist.barrier()
    ",
};

pub const LONE_DECISION: Remedy = Remedy {
    heading: "One rank decides for itself",
    help: "the other ranks never test that line, so they must be told: put its outcome in a \
        tensor, `dist.broadcast` it, and let every rank act on it",
    example: "
         stop = torch.zeros(1)
         for epoch in range(6):
             dist.all_reduce(x)
             if rank == 0:
                 if epoch == 3:
        -            break
        +            stop += 1
        +    dist.broadcast(stop, 0)
        +    if stop:
        +        break
         dist.barrier()
    ",
};

pub const EARLIER_DECISION: Remedy = Remedy {
    heading: "An earlier decision changed the data",
    help: "the condition at that line must be equal on all ranks. Give it the same inputs, or \
        decide on one rank and broadcast. If it has to differ, make both branches leave the \
        same state",
    example: "
         first = 0
         if rank != 1:
             first = 2
        +shared = [first]
        +dist.broadcast_object_list(shared)
        +first = shared[0]
         for step in range(first, 6):
             dist.all_reduce(x)
         dist.barrier()
    ",
};

pub const UNEQUAL_LOOP: Remedy = Remedy {
    heading: "A loop runs more often on some ranks",
    help: "the loop at that line must run equally often on all ranks. Agree on the count first, \
        with `dist.all_reduce(count, op=dist.ReduceOp.MIN)`, or agree in each turn on whether \
        to go on",
    example: "
         count = torch.tensor(4 if rank == 1 else 3)
        +dist.all_reduce(count, op=dist.ReduceOp.MIN)
         for step in range(count):
             dist.all_reduce(x)
         dist.barrier()
    ",
};

pub const UNEQUAL_KEYS: Remedy = Remedy {
    heading: "A loop runs over other keys on some ranks",
    help: "the loop at that line must see the same keys on every rank, in the same order: give \
        each key a value on all of them, a zero if there is none",
    example: r#"
        -losses = dict.fromkeys(["text", "image"][: 2 - rank % 2], x)
        +losses = {"text": x, "image": x * (1 - rank % 2)}
         for name, loss in losses.items():
             dist.all_reduce(loss)
         dist.barrier()
    "#,
};

pub const WITHIN_A_LINE: Remedy = Remedy {
    heading: "The decision is within one line",
    help: "that line leaves its call out on some ranks: make the call first, on a line of its \
        own, and then use its result",
    example: "
         def vote():
             dist.all_reduce(x)
             return False
         tired = rank == 1
        -stop = tired or vote()
        +voted = vote()
        +stop = tired or voted
         dist.barrier()
    ",
};

pub const CAUGHT_EXCEPTION: Remedy = Remedy {
    heading: "One rank catches an exception",
    help: "a rank that catches an exception must not skip collectives alone: let the job fail, or \
        all-reduce a flag so that every rank skips the same ones",
    example: "
         for step in range(4):
             failed = torch.zeros(1)
             try:
                 1 / ((rank, step) != (1, 3))
        -        dist.all_reduce(x)
             except ZeroDivisionError:
                 failed += 1
        +    dist.all_reduce(failed)
        +    if not failed:
        +        dist.all_reduce(x)
         dist.barrier()
    ",
};

pub const HANDLED_BY_A_LIBRARY: Remedy = Remedy {
    heading: "A library handles one rank's exception",
    help: "the exception from that line was raised on only some ranks. Fix its cause, or have all \
        ranks agree on whether it was raised before any of them acts on it",
    example: r#"
         from unittest import FunctionTestCase
        -weights = {} if rank == 1 else {"loss": 1.0}
        +weights = {"loss": 1.0}
         def step():
             loss = x * weights["loss"]
             dist.all_reduce(loss)
         FunctionTestCase(step).run()
         dist.barrier()
    "#,
};

pub const CLEAN_UP: Remedy = Remedy {
    heading: "A clean-up holds an exception up",
    help: "fix the exception from that line. Keep collectives out of `finally` and out of the end \
        of a `with`: they hide errors",
    example: r#"
         weights = {} if rank == 1 else {"loss": 1.0}
         try:
        -    x *= weights["loss"]
        +    x *= weights.get("loss", 1.0)
             dist.all_reduce(x)
         finally:
             dist.barrier()
    "#,
};

pub const HOOK: Remedy = Remedy {
    heading: "A hook runs on some ranks only",
    help: "a function that communicates must run on every rank: have all of them run this one, \
        or take the collective at that line out of it",
    example: "
         def watch(module, inputs, output):
             dist.all_reduce(x)
         layer = nn.Identity()
        -hooks = [watch] * (rank == 0)
        +hooks = [watch]
         list(map(layer.register_forward_hook, hooks))
         layer(x)
         dist.barrier()
    ",
};

pub const FUNCTION_NOT_RUN: Remedy = Remedy {
    heading: "A call runs your function on some ranks only",
    help: "on some ranks only, the call at that line ran a function of yours that communicates, as \
        a cached function does: every rank must run it there, or none",
    example: "
         import functools
        -@functools.cache
         def tune(size):
             dist.barrier()
         for step in range(4):
             tune(8 + ((rank, step) == (1, 3)))
             dist.all_reduce(x)
    ",
};

pub const IN_A_LIBRARY: Remedy = Remedy {
    heading: "A library decides",
    help: "the library called at that line acted differently on these ranks, because of an \
        argument or of its own state. To see which, record again with `--user-package` and its \
        name",
    example: "",
};

pub const UNEQUAL_MICRO_BATCHES: Remedy = Remedy {
    heading: "A loop of transfers changes its length",
    help: "each turn of the loop at that line sends or receives, so the peers must expect the same \
        number. Work the count out from values that all stages share, or send it first",
    example: "",
};

pub const THREADS: Remedy = Remedy {
    heading: "Two threads share a group",
    help: "threads take turns by chance, so each needs a group of its own: make one with \
        `dist.new_group()` on every rank, and give it to the second thread's calls",
    example: "
         import threading
        -group = None
        +group = dist.new_group()
         def save():
             time.sleep(0 if rank == 1 else 2)
             dist.barrier(group)
         thread = threading.Thread(target=save)
         thread.start()
         time.sleep(1)
         dist.all_reduce(x)
         thread.join()
    ",
};

pub const EVALUATES_THROUGH_DDP: Remedy = Remedy {
    heading: "Some ranks evaluate through DDP",
    help: "to evaluate on some ranks only, call the model without its wrapper: `model.module`, or \
        `accelerator.unwrap_model(model)`; otherwise have all ranks take the same branch",
    example: "
         model = DDP(nn.BatchNorm1d(8))
         if rank == 0:
             with torch.no_grad():
        -        model(torch.ones(2, 8))
        +        model.module(torch.ones(2, 8))
         dist.barrier()
    ",
};
