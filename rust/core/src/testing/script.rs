//! Writes one rank's journal from a script. Words are separated by spaces, and may have arguments:
//! `name(a,key=b)`.
//!
//! - `all_reduce`, `barrier`, `send`, `new_group` and so on make a call. Its arguments are `group`,
//!   `size`, `dtype`, `root` (also the peer of a transfer), `op`, `sends` and `expects` (splits, as
//!   `1+2`), `bucket`, `unit`, `node` and `key`. With `name`, this rank knows the group by another
//!   number. With `pending`, the making of a group does not return. With `rejected`, torch refuses
//!   the call. With `async`, the caller does not wait for it, until a `wait`.
//! - `3>5` moves from line 3 to line 5. Later words are at that line, and the first are at line 1.
//! - `in(file,function)` puts later words within a function of a library, until a bare `in`.
//! - `throw(Name)` is an exception that does not end the rank.
//! - `batch`, `forward`, `forward_end(nodes)`, `backward_end`, `step` and `destroy` are marks. A
//!   step updates 100 elements.
//! - `backward(a,b)` begins a backward pass, with a node and a replicated parameter of each name.
//! - `pass(length=4,0,1)` is a whole pass over a data loader, which reads these samples. With
//!   `trains`, an optimizer steps meanwhile.
//! - `checksum(step=1,7)` gives the checksum of the only parameter.
//! - `weights`, `nan`, `buffers`, `declare`, `shuffle` and `read` are the facts of `numbers`.
//! - `sleep(5)` lets that many milliseconds pass.
//! - `finished`, `exited_with_error`, `raised(a_message)`, `terminated` and `aborted` end the rank.
//!   After `killed`, the journal just stops.
//! - `lost_peers` raises a connection error after a minute. `timed_out` says that the backend has
//!   given up on a call.
//! - `blocked` and `stuck` say that after a minute, or `(seconds)`, it is still in its last call,
//!   or outside any.

use std::io;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Scenario, token};
use crate::journal::{EncodedGraph, EncodedSite, Flow, MarkKind, Purpose, Site, Writer};
use crate::model::{Op, SIGTERM, Signature, Tensor};

pub struct Word<'a> {
    pub name: &'a str,
    pub arguments: Vec<&'a str>,
}

impl<'a> Word<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (name, arguments) = text
            .trim_end_matches(')')
            .split_once('(')
            .unwrap_or((text, ""));
        Self {
            name,
            arguments: arguments.split_terminator(',').collect(),
        }
    }

    pub fn get<T: FromStr>(&self, key: &str) -> Option<T> {
        self.arguments
            .iter()
            .find_map(|argument| argument.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
    }

    pub fn has(&self, flag: &str) -> bool {
        self.arguments.contains(&flag)
    }

    fn numbers(&self) -> Vec<u64> {
        self.arguments
            .iter()
            .filter_map(|argument| argument.parse().ok())
            .collect()
    }

    fn splits(&self, key: &str) -> Vec<u64> {
        self.get::<String>(key).map_or(Vec::new(), |text| {
            text.split('+')
                .map(|count| count.parse().unwrap())
                .collect()
        })
    }

    pub fn signature(&self, backend: &str) -> Signature {
        let op = Op::parse(self.name);
        assert_ne!(op, Op::Other, "a script has no word {:?}", self.name);
        let dtype = self.get("dtype").unwrap_or_else(|| "float32".to_owned());
        let has_tensor = op != Op::Barrier && !op.is_creation();
        Signature {
            op,
            backend: backend.into(),
            device: "cpu".into(),
            inputs: Vec::from_iter(
                has_tensor.then(|| Tensor::new(&dtype, vec![self.get("size").unwrap_or(1)])),
            ),
            reduce_op: self
                .get("op")
                .unwrap_or_else(|| if op == Op::AllReduce { "SUM" } else { "" }.to_owned()),
            root: self.get("root"),
            send_splits: self.splits("sends"),
            recv_splits: self.splits("expects"),
            exact: true,
            ..Signature::default()
        }
    }
}

struct Recorder<'a> {
    scenario: &'a Scenario,
    writer: Writer,
    flow: Flow,
    file: u32,
    line: u32,
    library: Option<(u32, u32, &'a str)>,
    passes: u32,
}

pub fn write(scenario: &Scenario, folder: &Path, rank: usize) {
    let mut writer = scenario.open_journal(folder, &rank.to_string(), rank + 1);
    let file = writer.define_file("train.py", true, scenario.source);
    let words: Vec<Word> = scenario.scripts[rank]
        .split_whitespace()
        .map(Word::parse)
        .collect();
    for (group, members) in scenario.groups.iter().enumerate() {
        let name = words
            .iter()
            .filter(|word| word.get("group") == Some(group))
            .find_map(|word| word.get("name"));
        writer.define_group(
            &name.unwrap_or(group).to_string(),
            "",
            scenario.backend,
            0,
            members,
            0,
        );
    }
    let mut recorder = Recorder {
        scenario,
        writer,
        flow: Flow::default(),
        file,
        line: 1,
        library: None,
        passes: 0,
    };
    let size = scenario.scripts.len();
    let joined = json!({"fact": "joined", "rank": rank, "world_size": size, "rendezvous": ""});
    recorder.fact(&joined).unwrap();
    for values in [
        &json!({"stall_after": 10.0, "script": "train.py"}),
        &scenario.setups[rank],
    ] {
        recorder
            .fact(&json!({"fact": "setup", "values": values}))
            .unwrap();
    }
    for word in &words {
        if word.name == "aborted" {
            let stacks = format!(
                "tracediff stacks {}\nFatal Python error: Aborted\n",
                token(folder, &rank.to_string())
            );
            std::fs::write(folder.join(format!("{rank}.stacks")), stacks).unwrap();
        }
        recorder.perform(word).unwrap();
    }
    recorder.writer.flush().unwrap();
}

impl<'a> Recorder<'a> {
    fn site(&self) -> Site<'a> {
        Site {
            stack: self
                .library
                .into_iter()
                .chain([(self.file, self.line, "main")])
                .collect(),
            ..Site::default()
        }
    }

    fn fact(&mut self, fact: &Value) -> io::Result<()> {
        self.writer.fact(&fact.to_string())
    }

    fn perform(&mut self, word: &Word<'a>) -> io::Result<()> {
        let (site, number) = (
            EncodedSite::from(&self.site()),
            word.numbers().first().copied(),
        );
        if let Some((from, to)) = word.name.split_once('>') {
            self.line = to.parse().unwrap();
            return self
                .flow
                .moved(
                    &mut self.writer,
                    self.file,
                    from.parse().unwrap(),
                    self.line,
                )
                .map(drop);
        }
        match word.name {
            "in" => {
                self.library = word
                    .arguments
                    .split_first()
                    .map(|(file, rest)| (self.writer.define_file(file, false, ""), 1, rest[0]));
                Ok(())
            }
            "throw" => self
                .writer
                .exception(self.file, self.line, word.arguments[0], false),
            "backward" => {
                let names = word.arguments.iter().map(|&name| name.to_owned());
                let graph = EncodedGraph::new(
                    names.clone().collect(),
                    names.map(|name| (name, 1)).collect(),
                    word.get("ddp").unwrap_or(true),
                );
                self.writer.backward(&site, &graph)
            }
            "step" => self.writer.mark(MarkKind::Step, &site, 100),
            "pass" => self.pass(word, &site),
            "weights" | "loss" | "nan" | "buffers" | "declare" | "shuffle" | "read" => {
                self.fact(&super::numbers::fact(word))
            }
            "sleep" => {
                self.writer
                    .skip(Duration::from_millis(word.arguments[0].parse().unwrap()));
                Ok(())
            }
            "checksum" => self.fact(&json!({
                "fact": "checksums", "step": word.get::<u32>("step"), "group": "0",
                "parameters": [["weight", number]],
            })),
            "finished" | "exited_with_error" => {
                self.fact(&json!({"fact": "exited", "failed": word.name != "finished"}))
            }
            "raised" => self.writer.raised(
                &site,
                "RuntimeError",
                &word.arguments.concat().replace('_', " "),
            ),
            "terminated" => self.writer.signal(SIGTERM),
            "lost_peers" => {
                self.writer.skip(Duration::from_secs(61));
                self.writer
                    .raised(&site, "RuntimeError", "Connection closed by peer")
            }
            "blocked" | "stuck" => {
                self.writer.skip(Duration::from_secs(number.unwrap_or(60)));
                self.writer.snapshot(&site, word.name == "blocked")
            }
            "timed_out" => {
                self.fact(
                    &json!({"fact": "timed_out", "group": 0, "seconds": 60, "seconds_ago": 0}),
                )?;
                self.writer.skip(Duration::from_secs(1));
                Ok(())
            }
            "wait" => self.writer.waited(Duration::ZERO, None),
            "aborted" | "killed" => self.writer.alive(),
            name => match name.parse() {
                Ok(mark) => self.writer.mark(mark, &site, number.unwrap_or(0)),
                Err(_) => self.call(word),
            },
        }
    }

    fn pass(&mut self, word: &Word, site: &EncodedSite) -> io::Result<()> {
        let id = self.passes;
        self.passes += 1;
        self.writer
            .begin_pass(id, site, id, word.get("length"), "Sampler")?;
        self.writer.samples(id, word.numbers())?;
        if word.has("trains") {
            self.writer.mark(MarkKind::Step, site, 0)?;
        }
        self.writer.end_pass(id)
    }

    fn call(&mut self, word: &Word) -> io::Result<()> {
        let bucket = word
            .get::<u32>("bucket")
            .map(|index| Purpose::DdpBucket { index, model: 1 });
        let purpose = bucket.or(word.get("unit").map(|name| Purpose::FsdpUnit { name }));
        let (node, key) = (word.get::<String>("node"), word.get::<String>("key"));
        let site = Site {
            purpose,
            asynchronous: Some(word.has("async")),
            autograd_node: node.as_deref().unwrap_or(""),
            key: key
                .as_deref()
                .map(|value| (self.file, self.line, "key", value)),
            ..self.site()
        };
        let (group, signature) = (
            word.get("group").unwrap_or(0),
            word.signature(self.scenario.backend),
        );
        self.writer
            .call(group, &(&signature).into(), &EncodedSite::from(&site), None)?;
        if word.has("rejected") {
            self.writer
                .reject(group, "No backend type associated with device type cpu")?;
        } else if signature.op.is_creation() && !word.has("pending") {
            self.writer.created(group)?;
        }
        Ok(())
    }
}
